"""Boards as made-up trees of files: what they are, their sensors, and setting one up."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from cameras import save_video
from programs import until
from shapes import finder_bundle, frame
from tiny_models import save_colour_bundle
from typer.testing import CliRunner

from edgenet.agent import sensors
from edgenet.cli import setup
from edgenet.cli.commands import app
from edgenet.fabric.topology.load import load_topology, read_topology
from edgenet.fabric.transport.brokers.local import free_port
from edgenet.fabric.transport.brokers.mosquitto import Members
from edgenet.fabric.transport.security.setup import Setup
from edgenet.fabric.wire.experiments import Feed
from edgenet.fabric.wire.messages import State, Vitals
from edgenet.fabric.wire.results import Result
from edgenet.ops import board
from edgenet.ops.installation import Installation
from edgenet.ops.machine_checks import check_machine
from edgenet.release import AGENT_UNIT
from edgenet.research.lab.feeds.schedule import schedule_at
from edgenet.research.lab.reports.recorder import Recorder
from edgenet.research.lab.reports.summary import headline

I2C = "sys/bus/i2c/drivers"


def jetson(model, release, revision, gpu):
    files = {"proc/device-tree/model": f"{model}\0", f"sys/class/devfreq/{gpu}/device/load": "425\n"}
    files["sys/class/devfreq/15480000.nvdec/device/load"] = "999"
    return files | {"etc/nv_tegra_release": f"# R{release} (release), REVISION: {revision}, GCID: 1, BOARD: generic"}


def hwmon(chip, *rails):
    values = [
        (f"in{at}_label", name, f"in{at}_input", 5000, f"curr{at}_input", ma) for at, (name, ma) in enumerate(rails, 1)
    ]
    files = {name: value for row in values for name, value in zip(row[::2], row[1::2], strict=True)}
    return {f"{I2C}/ina3221/{chip}/hwmon/hwmon3/{name}": f"{value}\n" for name, value in files.items()}


NANO_RAILS = {
    "rail_name_0": "POM_5V_IN",
    "in_power0_input": "3100",
    "rail_name_1": "POM_5V_GPU",
    "in_power1_input": "900",
}
ORIN = jetson("Orin Nano", 36, "4.3", "17000000.gpu") | hwmon("1-0040", ("VDD_IN", 1500), ("VDD_SOC", 300))
# Each with its JetPack, the Python that its GPU needs, its load and its power.
BOARDS = {
    "Nano": (
        jetson("Nano", 32, "7.1", "57000000.gpu")
        | {f"{I2C}/ina3221x/6-0040/iio:device0/{name}": one for name, one in NANO_RAILS.items()},
        ("4.6", "3.6", 42.5, 3.1),
    ),
    "Xavier NX": (
        jetson("Xavier NX", 35, "4.1", "17000000.gv11b") | hwmon("7-0040", ("VDD_IN", 1000)),
        ("5", "3.8", 42.5, 5),
    ),
    "AGX Orin": (
        jetson("AGX Orin", 36, "3.0", "17000000.ga10b")
        | hwmon("1-0040", ("VDD_GPU_SOC", 1000), ("VDD_CPU_CV", 400), ("VIN_SYS_5V0", 600))
        | hwmon("1-0041", ("NC", 0), ("VDDQ_VDD2_1V8AO", 100)),
        ("6.0", "", 42.5, 10),
    ),
    "Orin Nano": (ORIN, ("6.1 or 6.2", "", 42.5, 7.5)),
    "Thor": (
        jetson("Thor", 38, "2.1", "nothing")
        | hwmon("2-0040", ("VDD_GPU", 900))
        | {f"{I2C}/ina238/2-0044/hwmon/hwmon5/power1_input": "24000000"},
        ("7", "", None, 24),
    ),
    "Raspberry Pi 5": ({"proc/device-tree/model": "Raspberry Pi 5\0"}, (None, None, None, None)),
}


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    def write(files):
        for name, text in files.items():
            (path := tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return tmp_path / "root"

    monkeypatch.setattr(sensors, "ROOT", tmp_path / "root")
    return write


@pytest.mark.parametrize("name", BOARDS)
def test_each_board_and_its_sensors(lay_out, name):
    lay_out(BOARDS[name][0])
    found = board.this_board()
    assert (found.model, *(found.jetpack or (None, None))[:2], sensors.gpu_percent(), sensors.power_w()) == (
        name,
        *BOARDS[name][1],
    )


def test_a_sensor_that_fails_gives_no_figure(lay_out):
    lay_out(ORIN | {"sys/class/devfreq/17000000.gpu/device/load": ""} | {name: "" for name in ORIN if "curr" in name})
    assert (sensors.gpu_percent(), sensors.power_w()) == (None, None)


def test_the_doctor_checks_a_jetsons_groups_and_power_mode(lay_out, monkeypatch):
    modes = "< POWER_MODEL ID=0 NAME=15W >\n< POWER_MODEL ID=1 NAME=7W >\n< POWER_MODEL ID=2 NAME=MAXN_SUPER >"
    root = lay_out(
        ORIN
        | {"etc/nvpmodel.conf": modes, "var/lib/nvpmodel/status": "pmode:0001 fmode:quiet", "dev/dri/renderD128": ""}
    )
    monkeypatch.setattr(board.os, "access", lambda *_: False)
    closed, mode = check_machine(load_topology("single")[0], None)
    assert ("/dev/dri/renderD128" in closed.problem, f"--groups {root.group()}" in closed.remedy) == (True, True)
    assert (mode.problem, "nvpmodel -m 2" in mode.remedy) == ("Its power mode is 7W, and MAXN_SUPER is quicker.", True)
    lay_out({"var/lib/nvpmodel/status": "pmode:0002"})
    assert board.quicker_power_mode() is None


def test_joules_for_each_answer_count_each_board_once():
    topology, bundle = load_topology("mesh3")
    recorder = Recorder(topology, bundle, schedule_at(None, topology, bundle, Feed(count=21)), None)
    for at_s, extra_w in ((-1, 100), (0, -1), (1, 1)):
        for node, place, watts in (("cam1", "a", 5), ("nano2", "a", 5), ("nano3", "b", 16)):
            vitals = Vitals(power_w=watts + extra_w, board=place)
            recorder.add_state(
                node, State(boot="", sequence=0, model="", stages=(0,), stage_ms=(1,) * 4, vitals=vitals), at_s
            )
    for number in range(21):
        recorder.add_result(Result(id="", input="", status="ok", exit=0, node="cam1", arrival_s=number / 10))
    summary = recorder.finish()
    assert (summary.power_w, summary.joules_per_answer) == ({"cam1": 5, "nano2": 5, "nano3": 16}, 2)
    assert headline(summary)["Energy"].startswith("2 J")


# What each does to the tree, as far as setup looks at it.
COMMANDS = {
    "useradd": 'echo "edgenet:x:$(id -u):1::/:/bin/false" >> $ROOT/etc/passwd',
    "usermod": 'sed -i "/^video\\|^render/s/$/,edgenet/" $ROOT/etc/group',
    "systemctl": 'cd $ROOT/etc/systemd/system; W=multi-user.target.wants; [ $1 != enable ] || ln -s x "$W/$2"',
    "runuser": "",
}


def test_setup_shows_its_steps_takes_them_and_then_has_none(lay_out, tmp_path, monkeypatch):
    root = lay_out(
        BOARDS["Nano"][0] | {"etc/passwd": "root:x:0:0::/:/bin/sh\n", "etc/group": "video:x:44:a\nrender:x:9:a\n"}
    )
    (root / "etc/systemd/system/multi-user.target.wants").mkdir(parents=True)
    for name, body in COMMANDS.items():
        (
            script := lay_out({f"bin/{name}": f'#!/bin/sh\necho {name} "$@" >> $ROOT/ran\n{body}\n'}) / "bin" / name
        ).chmod(0o755)
    monkeypatch.setenv("PATH", f"{script.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("ROOT", str(root))
    monkeypatch.setenv("EDGENET_CREDENTIALS", str(tmp_path / "keys"))
    monkeypatch.setattr("edgenet.ops.installation.SYSTEM_PYTHON", sys.executable)
    monkeypatch.setattr(setup.os, "geteuid", int)
    save_colour_bundle(tmp_path / "mine")
    broker = f"mqtts://127.0.0.1:{free_port()}"
    (file := tmp_path / "yard 100%.toml").write_text(
        f'model = "mine"\nbrokers = "{broker}"\nnodes.cam1.role = "source"'
    )
    Setup(tmp_path / "keys").write("yard", Members(["cam1"], [broker]), [])

    def run(*more):
        done = CliRunner().invoke(app, ["setup", str(file), "--node", "cam1", *more], catch_exceptions=False)
        assert done.exit_code == 0
        return done.output, {path: path.stat().st_mtime_ns for path in (root / "etc").rglob("*") if path.is_file()}

    shown, before = run("--dry-run")
    assert all(words in shown for words in ("Nano, JetPack 4.6", "Jetson Zoo", "--groups video,render edgenet"))
    assert (len(before), (root / "ran").exists()) == (3, False)
    _, after = run()
    ran = [line.split()[:2] for line in (root / "ran").read_text().splitlines()]
    assert [one[0] for one in ran] == ["useradd", "usermod", "systemctl", "systemctl", "systemctl", "runuser"]
    assert (root / "etc/edgenet/identity/identity.key").stat().st_mode & 0o077 == 0
    assert sorted(os.listdir(root / "etc/edgenet")) == ["identity", "mine", file.name]
    unit = root / "etc/systemd/system/edgenet-agent@cam1.service"
    assert all(words in unit.read_text() for words in ("yard 100%%.toml", "nodes.cam1.python=", "CUDA_CACHE_PATH"))
    again, unchanged = run()
    assert ("Nothing needs to change" in again, unchanged) == (True, after)
    if shutil.which("systemd-analyze"):
        subprocess.run(["systemd-analyze", "verify", unit], check=True)


def test_the_service_writes_relative_outputs_in_its_state_folder(programs, tmp_path):
    """The unit's own variables, with its folders moved under a made-up root."""
    unit, home = AGENT_UNIT.read_text(), tmp_path / "etc/edgenet"
    variables = dict(re.findall(r"(\w+)=/(var\S+)", unit))
    home.mkdir(parents=True)
    finder_bundle(home / "finder")
    save_video(home / "gate.mp4", [frame({"red": (20, 20, 90, 90)})] * 12)
    (home / "yard.toml").write_text(
        'model = "finder"\n[nodes.cam1]\nrole = "source"\nresults_log = "logs/results.jsonl"\n'
        "[nodes.cam1.streams.gate]\n"
        'url = "gate.mp4"\nlive = false\nevents = { snapshot_folder = "snapshots", min_stay_s = 0 }'
    )
    before = sorted(home.rglob("*"))
    environment = {name: str(tmp_path / folder) for name, folder in variables.items()}
    agent = programs.start("agent", home / "yard.toml", "--node", "cam1", env=environment)
    state = tmp_path / "var/lib" / re.search(r"StateDirectory=(.*)", unit)[1]
    until(lambda: list(tmp_path.rglob("snapshots/gate/*.jpg")))
    assert ((state / "logs/results.jsonl").exists(), (state / "snapshots/gate").exists()) == (True, True), agent.said()
    assert sorted(home.rglob("*")) == before


def test_setup_opens_the_folders_of_outputs_that_have_a_full_path(lay_out, tmp_path):
    root = lay_out({"etc/passwd": f"edgenet:x:{os.getuid()}:1::/:/bin/false\n", "etc/group": ""})
    (file := tmp_path / "yard.toml").write_text(
        '[nodes.cam1]\nrole = "source"\nresults_log = "/mnt/my disk/results.jsonl"\n'
        'streams.gate = { url = "a.mp4", events.snapshot_folder = "/srv/snapshots" }\n'
        'streams.door = { url = "b.mp4", events.snapshot_folder = "snapshots" }'
    )
    for step in Installation(read_topology(file).without_model(), "cam1", [], None, board.this_board()).steps():
        if not step.words.startswith("systemctl"):
            step.take()
    unit = (root / "etc/systemd/system/edgenet-agent@cam1.service").read_text()
    assert re.findall("ReadWritePaths=(.*)", unit) == ['"-/mnt/my disk"', '"-/srv/snapshots"']
    assert ((root / "mnt/my disk").is_dir(), (root / "srv/snapshots").is_dir()) == (True, True)


def test_each_documented_install_of_pyav_prefers_a_wheel():
    """For JetPack 4.6's glibc, the newest PyAV has no wheel, and pip would try to compile it."""
    root = AGENT_UNIT.parents[1]
    texts = (path.read_text() for path in (root / "README.md", root / "broker/Dockerfile", *root.glob("docs/*.md")))
    installs = re.findall(r"pip install [^`\n]*video\]", "\n".join(texts))
    assert (bool(installs), [one for one in installs if "--prefer-binary" not in one]) == (True, [])


def test_the_image_names_its_runtime_and_the_broker_may_read_its_files():
    """Neither a container nor AppArmor can be had in a test."""
    folder = AGENT_UNIT.parent
    assert '"/src[video]" onnxruntime' in (folder / "Dockerfile").read_text()
    assert "/etc/edgenet/broker/** rwk" in (folder / "apparmor-local").read_text()
