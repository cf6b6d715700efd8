"""What a board's own cameras and brokers do otherwise than a PC's."""

import json
import ssl
import threading

import av
import pytest
from cameras import Camera, save_video
from programs import Listener, until

import edgenet
from edgenet.agent.streams import video
from edgenet.transport.brokers import local
from edgenet.transport.client.paho_client import Client
from edgenet.transport.security.authority import Authority

SOURCE = 'policy.deadline_ms = 0\n[nodes.cam1]\nrole = "source"\nresults_log = "log"\n'


def answers(tmp_path):
    return [one for one in map(json.loads, (tmp_path / "log").read_text().split("\n")[:-1]) if one["status"] == "ok"]


def test_a_v4l2_camera_s_frames_outlive_its_buffers_and_a_stall_is_reported(fleet, tmp_path, monkeypatch):
    with av.open(str(tmp_path / "raw.avi"), "w") as file:
        stream = file.add_stream("rawvideo", 10, width=64, height=48, pix_fmt="yuyv422")
        file.mux(stream.encode(av.VideoFrame(64, 48, "yuyv422")))
    unplugged, buffers, frames = threading.Event(), [], []

    class Device:
        """It gives one frame, and then blocks as VIDIOC_DQBUF does."""

        duration = None

        def __init__(self, *_, **__):
            self.file = av.open(str(tmp_path / "raw.avi"))
            self.streams = self.file.streams

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self.file.close()

        def demux(self, stream):
            buffers.append(next(self.file.demux(stream)))
            yield buffers[-1]
            unplugged.wait()

    monkeypatch.setattr(video, "_open", Device)
    monkeypatch.setattr(video, "SILENCE_S", 0.5)
    monkeypatch.setattr(video, "VideoFrame", lambda frame, real=video.VideoFrame: frames.append(frame) or real(frame))
    fleet.write(f'{SOURCE}streams.usb.url = "/dev/video0"')
    with edgenet.Agent(fleet.file):
        until(lambda: answers(tmp_path))
        assert frames[0].planes[0].buffer_ptr != buffers[0].buffer_ptr
        assert fleet.state("cam1", lambda state: "silent" in state["streams"]["usb"]["problem"])
    unplugged.set()


@pytest.mark.parametrize("is_trusted", [True, False])
def test_an_https_camera_is_checked_against_the_systems_roots(fleet, tmp_path, monkeypatch, is_trusted):
    authority, context = Authority(tmp_path / "authority"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue("camera", tmp_path / "crt", tmp_path / "key", ["localhost"])
    context.load_cert_chain(tmp_path / "crt", tmp_path / "key")
    (tmp_path / "roots").write_bytes((authority if is_trusted else Authority(tmp_path / "other")).pem)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "roots"))

    class Secure(Camera):
        def get_request(self):
            plain, address = super().get_request()
            return context.wrap_socket(plain, server_side=True), address

    with Secure(5) as camera:
        fleet.write(f'{SOURCE}streams.a.url = "https://localhost:{camera.port}/"')
        with edgenet.Agent(fleet.file):
            state = fleet.state("cam1", lambda state: "yet" not in state["streams"]["a"]["problem"])
    assert bool(state["streams"]["a"]["problem"]) != is_trusted


@pytest.mark.parametrize(
    ("options", "is_software"),
    [("codec = 'h264'", False), ("codec = 'nothing'", True), ("codec = 'hevc'", True), ("hwaccel = 'nothing'", True)],
)
def test_a_decoder_is_chosen_by_ffmpegs_options_or_else_software_with_a_warning(
    fleet, tmp_path, caplog, options, is_software
):
    save_video(tmp_path / "clip.mp4", ["red"] * 5)
    fleet.write(f"{SOURCE}streams.a = {{url = 'clip.mp4', live = false, options = {{{options}}}}}")
    with edgenet.Agent(fleet.file):
        until(lambda: len(answers(tmp_path)) == 5)
    assert caplog.text.count("decoded in software") == is_software


def test_at_most_eight_filters_go_in_one_packet(broker, monkeypatch):
    sizes, real = [], Client.subscribe
    monkeypatch.setattr(Client, "subscribe", lambda self, filters: sizes.append(len(filters)) or real(self, filters))
    with Listener(broker, *(f"eight/{number}" for number in range(17))) as listener:
        listener.publish("eight/16", b"last")
        assert (listener.next(), sizes) == (b"last", [8, 8, 1])


def test_amqtt_stands_in_for_a_mosquitto_that_may_not_read_its_configuration(tmp_path, monkeypatch, caplog):
    (confined := tmp_path / "mosquitto").write_text("#!/bin/sh\necho Unable to open config file >&2\nexit 3\n")
    confined.chmod(0o755)
    monkeypatch.setattr(local, "find_mosquitto", lambda: str(confined))
    with local.LocalBroker() as broker, Listener(broker.address):
        assert (broker.name, "Mosquitto did not start" in caplog.text) == ("amqtt", True)
