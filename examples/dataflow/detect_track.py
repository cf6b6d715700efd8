"""The last actor of detect_track.toml, which runs on the camera's own board."""

from typing import Any


def tell(answer: dict[str, Any]) -> list[str]:
    return [f"{one['label']} {one['track']}" for one in answer.get("objects", ()) if "track" in one]
