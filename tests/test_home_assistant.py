"""The manual's page, against the real Home Assistant. HASS_PYTHON names a Python that has `homeassistant` and paho."""

import json
import os
from pathlib import Path

import pytest
from cameras import Camera
from manual import Reader, blocks
from PIL import Image
from programs import until
from shapes import frame, save_finder, with_metadata

pytestmark = pytest.mark.skipif("HASS_PYTHON" not in os.environ, reason="HASS_PYTHON is not set")


def test_a_person_entered_the_gate_zone(programs, monkeypatch, mosquitto, tmp_path):
    reader, home = Reader(programs, monkeypatch), tmp_path / "home"
    with_metadata(save_finder(tmp_path / "yolo11n.onnx"), ("person", "car", "dog"))
    home.mkdir()
    (home / "configuration.yaml").touch()
    (home / "automation.yaml").write_text(blocks("home-assistant", "yaml")[0])

    def start():
        (home / "states.json").write_text("{}")
        words = (Path(__file__).with_name("home_assistant_server.py"), home, reader.port, "keys/identities/home")
        return programs.start(*words, program=[os.environ["HASS_PYTHON"]])

    def shows(**wanted):
        def is_so():
            assert server.poll() is None, server.said()
            states = json.loads((home / "states.json").read_text())
            own = {name.partition("yard_cam1_drive")[2][1:] or "label": state for name, state in states.items()}
            return all(own.get(name, "").startswith(state) for name, state in wanted.items())

        until(is_so)

    with Camera(5, frame({})) as camera:
        reader.save("yard.toml", blocks("home-assistant", "toml")[0].replace("/main", f":{camera.port}/main"))
        reader.follow("home-assistant")
        server = start()
        shows(label="nothing", gate_person_occupancy="off", count="0")
        camera.colour = frame({"red": (150, 60, 200, 150)})
        shows(label="person", gate_person_occupancy="on", gate_person_count="1", event="20", snapshot="20")
        until((picture := home / "A person entered the gate zone.jpg").exists)
        assert Image.open(picture).getpixel((175, 100))[0] > 200
        assert not any(word in server.said() for word in ("Error", "Invalid")), server.said()
        until((home / ".storage" / "core.config_entries").exists)
        server.kill()
        server.wait()
        server = start()
        shows(label="person", gate_person_occupancy="on", snapshot="20")
        camera.mode = "off"
        shows(label="unknown", gate_person_occupancy="unavailable")
        shows(label="unavailable")
