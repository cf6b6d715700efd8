"""What an operator sends to `_control/experiment`, as JSON: settings that hold for one run, and perhaps its feed."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from edgenet.fabric.wire.messages import Count, Name, unpack_json


class Feed(Struct, frozen=True, kw_only=True):
    inputs: str | None = None
    rate: float | None = None
    arrivals: str = "poisson"
    trace: str | None = None
    count: Count | None = None
    seed: int = 0
    # The inputs' truth, where it does not lie with them. Only whoever scores the run reads it.
    annotations: str | None = None


class OwnFeed(Struct, frozen=True, kw_only=True):
    """A feed that sources read from their own disks."""

    # The same feed under each spelling of its paths. A source takes the first that it has.
    spellings: Annotated[list[Feed], Meta(min_length=1, max_length=4)]
    # The one source that plays it, or None for all.
    node: Name | None = None
    # Of the pictures' names and the number of inputs, so that the operator's truth is the source's.
    digest: Name


class Experiment(Struct, frozen=True, kw_only=True):
    """It is repeated while the run lasts. A node that hears none for `lease_ms` goes back to its own settings."""

    id: Name
    phase: Literal["prepare", "play", "end"]
    lease_ms: Annotated[float, Meta(ge=0, le=600_000)] = 5000
    settings: list[str] = []
    feed: OwnFeed | None = None


def unpack_experiment(payload: bytes) -> Experiment:
    return unpack_json(payload, Experiment)
