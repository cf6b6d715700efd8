"""`broker init`, on a real Mosquitto: who gets in, and what each may do there."""

import json
import shutil
import signal
import subprocess

import pytest
from cryptography.hazmat.primitives import serialization as pem
from programs import Listener, Programs, demo_pictures, is_listening, summary_in, until

import edgenet
from edgenet.cli.change import set_policy
from edgenet.errors import EdgenetError, InputError
from edgenet.fabric.topology.brokers import BrokerAddress
from edgenet.fabric.topology.load import read_topology
from edgenet.fabric.transport.brokers.local import find_mosquitto, free_port
from edgenet.fabric.transport.brokers.mosquitto import Members
from edgenet.fabric.transport.client.connection import connect
from edgenet.fabric.transport.security.credentials import find_credentials
from edgenet.fabric.transport.security.setup import Setup
from edgenet.ops.doctor import diagnose

NODES = ["cam1", "nano2", "nano3"]
PICTURE = next(iter(demo_pictures(1).values()))
ROOT = "edgenet/v1/yard"

pytestmark = pytest.mark.skipif(not find_mosquitto(), reason="Mosquitto is not installed")

FLEET = """
model = "demo"
policy = {threshold = 1, adapt = "none", deadline_ms = 0}
outputs.home_assistant = true
nodes.cam1 = {role = "source", stages = [0], streams.gate.topic = "frigate/+/snapshot"}
nodes.nano2 = {}
nodes.nano3 = {}
"""


class Yard:
    def __init__(self, folder, programs, text=FLEET):
        self.folder, self.programs, self.keys = folder, programs, folder / "keys"
        self.address, self.topology = BrokerAddress("127.0.0.1", free_port(), tls=True), folder / "yard.toml"
        self.topology.write_text(f'brokers = "{self.address}"\n{text}')
        programs.run(
            "broker", "init", self.topology, "--out", self.keys, "--pictures", "client", "--topic", "client=zigbee/#"
        )
        self.start()

    def start(self):
        self.broker = self.programs.start("-c", self.keys / "mosquitto.conf", program=[find_mosquitto()])
        until(lambda: self.broker.poll() or is_listening(self.address))

    def login(self, name):
        return find_credentials(self.keys / "identities" / name, [self.address], None)

    def listener(self, name, *filters):
        return Listener(self.address, *filters, credentials=self.login(name))


@pytest.fixture(scope="module")
def yard(tmp_path_factory):
    with Programs(folder := tmp_path_factory.mktemp("yard")) as programs:
        yield Yard(folder, programs)


@pytest.mark.slow
def test_a_secured_fleet_answers_a_client_and_obeys_only_an_operator(yard, programs, tmp_path):
    agents = [
        programs.start("agent", yard.topology, "--node", "cam1", "--credentials", yard.keys),
        programs.start("agent", yard.topology, "--node", "nano2", "--credentials", yard.keys / "identities" / "nano2"),
    ]
    until(lambda: "nano2 is online" in agents[0].said())
    client, change = ["--credentials", yard.keys / "identities" / "client"], ["--set", "policy.threshold=0"]
    programs.run("replay", yard.topology, "--count", 10, *client, "--out", "client")
    assert summary_in(tmp_path / "client")["exits"] == [0, 0, 0, 10]
    assert "only an operator" in programs.run("replay", yard.topology, *client, *change, status=2).stderr
    programs.run("replay", yard.topology, "--count", 10, "--credentials", yard.keys, *change, "--out", "operator")
    assert summary_in(tmp_path / "operator")["exits"] == [10, 0, 0, 0]
    said = [agent.said() for agent in agents] + [path.read_text() for path in (tmp_path / "client").iterdir()]
    assert not any("PRIVATE KEY" in text or "ACL" in text for text in said)


def test_run_takes_the_whole_set_up(yard, programs):
    done = programs.run("run", yard.topology, "--count", 10, "--credentials", yard.keys, "--json")
    assert json.loads(done.stdout)["ok"] == 10


# Each topic's one writer, and its readers.
RIGHTS = {
    "cam1/input/1": ({"client", "operator"}, {"cam1"}),
    "cam1/offer/a/b": ({"client", "operator"}, {"cam1"}),
    "cam1/results": ({"cam1"}, {"client", "operator"}),
    "cam1/events": ({"cam1"}, {"client", "operator"}),
    "cam1/counts/gate": ({"cam1"}, {"client", "operator"}),
    "cam1/snapshots/gate/1": ({"cam1"}, {"client"}),
    "cam1/preview/gate": ({"cam1"}, {"client"}),
    "cam1/state": ({"cam1"}, {"cam1", "nano2", "nano3", "operator"}),
    "cam1/status": ({"cam1"}, {"cam1", "nano2", "nano3", "operator", "client"}),
    "cam1/latest/gate": ({"cam1"}, {"client", "operator"}),
    "cam1/work/nano2": ({"cam1"}, {"nano2"}),
    "cam1/edge/nano2/x": ({"cam1"}, {"nano2"}),
    "nano2/answer/cam1": ({"nano2"}, {"cam1"}),
    "nano2/control/cam1": ({"nano2"}, {"cam1"}),
    "nano2/control/_control": ({"nano2"}, {"operator"}),
    "_control/proposal": ({"operator"}, {"cam1", "nano2", "nano3", "operator"}),
    "_control/standing": ({"operator"}, {"cam1", "nano2", "nano3", "operator"}),
    "nano2/control/cam1/files": ({"nano2"}, {"cam1"}),
    "_control/input/1": (set(), set()),
}
RIGHTS = {f"{ROOT}/{topic}": rights for topic, rights in RIGHTS.items()} | {
    "frigate/gate/snapshot": ({"client", "operator"}, {"cam1"}),
    "frigate/gate/events": (set(), set()),
    "homeassistant/sensor/edgenet_yard_cam1/gate/config": ({"cam1"}, {"client", "operator"}),
    "homeassistant/event/edgenet_yard_cam1/gate/config": ({"cam1"}, {"client", "operator"}),
    "homeassistant/status": ({"client", "operator"}, {"cam1", "nano2", "nano3", "client", "operator"}),
    "zigbee/lamp": ({"client"}, {"client"}),
    "homeassistant/lock/door/config": (set(), set()),
}


def test_each_topic_has_its_writers_and_readers_and_no_others(yard):
    names = ("cam1", "nano2", "nano3", "client", "operator")
    parties = {name: yard.listener(name, "#") for name in names}
    for name, party in parties.items():
        for topic in RIGHTS:
            party.publish(topic, f"from {name}".encode())
        party.publish(f"{ROOT}/{'cam1/input/end' if name in names[3:] else f'{name}/state'}", b"sent")
    heard = {name: [] for name in names}

    def hear(name, mark, count):
        for _ in range(count):
            parties[name].next(lambda topic, payload: heard[name].append((topic, payload)) or payload == mark)

    # Once cam1 has heard each party's last message, the broker has dealt with all before it.
    hear("cam1", b"sent", len(names))
    for topic in ("results", "state"):
        parties["cam1"].publish(f"{ROOT}/cam1/{topic}", b"end")
    for name, party in parties.items():
        hear(name, b"end", 1)
        party.__exit__()
    seen = {(topic, data, name) for name in names for topic, data in heard[name] if data.startswith(b"from")}
    assert seen == {
        (topic, f"from {writer}".encode(), reader)
        for topic, (writers, readers) in RIGHTS.items()
        for writer in writers
        for reader in readers
    }


def test_a_camera_and_home_assistant_work_as_clients(yard, caplog):
    caplog.set_level("INFO", "edgenet")
    with (
        yard.listener("client", "homeassistant/#", f"{ROOT}/+/latest/+") as client,
        edgenet.Agent(yard.topology, "cam1", credentials=yard.keys),
    ):
        config = json.loads(client.next(lambda topic, _: topic.endswith("/gate/config")))
        until(lambda: "the stream gate is up" in caplog.text and "connected to" in caplog.text)
        client.publish("frigate/door/snapshot", PICTURE)
        result = json.loads(client.next(lambda topic, _: topic == config["state_topic"]))
    assert (result["input"], result["exit"]) == ("frigate/door/snapshot", 0)


@pytest.mark.slow
def test_standing_orders_outlive_a_killed_broker_and_come_back_to_one_that_lost_them(programs, tmp_path, monkeypatch):
    yard = Yard(tmp_path, programs, 'nodes.cam1.role = "source"')
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("EDGENET_CREDENTIALS", str(yard.keys))

    def wait_for_gossip():
        with yard.listener("operator", f"{ROOT}/cam1/state") as operator:
            operator.next()

    def restart(*lost):
        yard.broker.kill()
        yard.broker.wait()
        for name in lost:
            (yard.keys / "broker" / name).unlink()
        yard.start()

    def retained():
        with yard.listener("cam1", f"{ROOT}/_control/standing") as node:
            return json.loads(node.next())["settings"]

    with edgenet.Agent(yard.topology):
        wait_for_gossip()
        set_policy(str(yard.topology), ["threshold=0.7"])
        saved = yard.keys / "broker" / "mosquitto.db"
        until(lambda: saved.exists() and b"policy.threshold=0.7" in saved.read_bytes())
        restart()
        assert retained() == ["policy.threshold=0.7"]
        restart("mosquitto.db")
        wait_for_gossip()
        assert "orders_lost" in {one.kind for one in diagnose(read_topology(yard.topology), None).findings}
        set_policy(str(yard.topology))
        assert retained() == ["policy.threshold=0.7"]


def complaint(address, credentials):
    with pytest.raises(EdgenetError) as caught:
        connect([address], ["#"], lambda *_: None, credentials)
    assert ("Check the scheme" if "closed the connection" in str(caught.value) else "--credentials") in str(
        caught.value
    )
    return str(caught.value)


def test_a_broker_that_is_away_is_no_refusal_whatever_its_name(monkeypatch):
    monkeypatch.setattr(BrokerAddress, "__str__", lambda _: "mqtts://login.example:8883")
    with pytest.raises(EdgenetError, match="Start it"):
        connect([BrokerAddress("127.0.0.1", free_port(), tls=True)], [], print)


def test_strangers_are_kept_out_and_told_why(yard, tmp_path):
    assert "its certificate is not trusted" in complaint(yard.address, None)
    assert "mqtts://" in complaint(BrokerAddress("127.0.0.1", yard.address.port), None)
    assert "not trusted" in complaint(BrokerAddress("localhost", yard.address.port, True), yard.login("client"))
    Setup(tmp_path / "other").write("yard", Members(NODES, [str(yard.address)]), [])
    forged, bare = tmp_path / "other" / "identities" / "cam1", tmp_path / "bare"
    bare.mkdir()
    for folder in (forged, bare):
        shutil.copy(yard.keys / "broker" / "ca.crt", folder)
        assert "it refused the login" in complaint(yard.address, find_credentials(folder, [yard.address], None))


def test_an_acl_that_denies_an_agent_is_named(yard, caplog):
    with edgenet.Agent(yard.topology, "cam1", credentials=yard.keys / "identities" / "nano2") as agent:
        until(lambda: "its ACL denies it" in caplog.text)
        assert agent.infer(PICTURE).exit == 0


@pytest.mark.slow
def test_running_it_again_keeps_adds_revokes_and_renews(programs, tmp_path):
    yard = Yard(tmp_path, programs)
    init = ["broker", "init", yard.topology, "--out", yard.keys, "--json"]
    before = {path: path.read_bytes() for path in yard.keys.rglob("*") if path.suffix in (".crt", ".key")}
    assert not any(path.stat().st_mode & 0o077 for path in before)
    stolen = yard.login("nano3")
    running = programs.start("agent", yard.topology, "--node", "nano3", "--credentials", yard.keys)
    until(lambda: "connected to" in running.said())
    assert "Did you mean cam1" in programs.run(*init, "--revoke", "cam2", status=2).stderr
    assert "cam1 is none" in programs.run(*init, "--pictures", "cam1", status=2).stderr
    assert "outside the fleets" in programs.run(*init, "--topic", "client=#", status=2).stderr
    pictures = ["--pictures", "phone", "--no-pictures", "client"]
    outcome = json.loads(programs.run(*init, "--client", "phone", "--revoke", "nano3", *pictures).stdout)
    assert outcome["pictures"] == ["phone"]
    assert (outcome["added"], outcome["revoked"]) == (["phone"], ["nano3"])
    assert all(path.read_bytes() == data for path, data in before.items() if path.parent.name != "nano3")
    assert json.loads(programs.run(*init).stdout)["revoked"] == ["nano3"]
    assert json.loads(programs.run(*init, "--renew", "nano3").stdout)["added"] == ["nano3"]
    yard.broker.send_signal(signal.SIGTERM)
    yard.broker.wait()
    yard.start()
    assert "revoked" in complaint(yard.address, stolen)
    until(lambda: "refused the login" in running.said())
    for name in ("phone", "nano3", "cam1"):
        yard.listener(name, "#").__exit__()


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"members": Members(NODES, ["mqtt://a:1883"])}, "mqtts://"),
        ({"members": Members(["operator"], ["mqtts://a:8883"])}, "cannot be both"),
        ({"parties": [("a\nuser b", "client")]}, "must be 1 to 64"),
        ({"parties": [("../up", "client")]}, "must be 1 to 64"),
        ({"revoke": ["cam1"]}, "holds no set-up"),
        ({"at": "/a\nallow_anonymous true"}, "on one line"),
    ],
)
def test_a_wrong_request_writes_nothing(tmp_path, change, text):
    with pytest.raises(InputError, match=text):
        Setup(tmp_path).write(
            **{"fleet": "yard", "members": Members(NODES, ["mqtts://a:8883"]), "parties": []} | change
        )
    assert not list(tmp_path.iterdir())


def test_two_fleets_in_one_folder_keep_their_own_brokers_and_nodes(tmp_path):
    def write(fleet, host, node):
        (path,) = Setup(tmp_path).write(fleet, Members([node], [f"mqtts://{host}:8883"]), []).brokers.values()
        return path.rpartition("/")[2]

    assert write("yard", "a", "cam1") == "mosquitto.conf"
    assert write("barn", "b", "cam2") == "mosquitto2.conf"
    assert write("yard", "moved", "cam1") == "mosquitto.conf"
    rights = {part.split()[0]: part for part in (tmp_path / "broker" / "acl").read_text().split("\nuser ")}
    fleets = {name: [one for one in ("yard", "barn") if f"/{one}/" in rights[name]] for name in ("cam1", "client")}
    assert fleets == {"cam1": ["yard"], "client": ["yard", "barn"]}


@pytest.mark.parametrize(
    ("files", "text"),
    [
        ({"identity.key": None}, "holds identity.crt, but no identity.key"),
        ({"identity.crt": None}, "holds identity.key, but no identity.crt"),
        ({"password": "x"}, "holds password, but no username"),
        ({"username": "a", "Password.txt": "x"}, "Password.txt: must be named password"),
        ({"username": "a\r\nb"}, "one line only"),
        ({"username": " \n"}, "is empty"),
        ({"identity.key": "locked"}, "has a passphrase"),
    ],
)
def test_a_mistake_in_a_credentials_folder_is_named(yard, tmp_path, files, text):
    folder = shutil.copytree(yard.keys / "identities" / "cam1", tmp_path / "cam1")
    for name, content in files.items():
        if content == "locked":
            key = pem.load_pem_private_key((folder / name).read_bytes(), None)
            lock = pem.BestAvailableEncryption(b"secret")
            content = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, lock).decode()
        (folder / name).write_text(content) if content else (folder / name).unlink()
    with pytest.raises(InputError, match=text):
        find_credentials(folder, [yard.address], None)


def test_a_password_comes_from_files_and_a_wrong_one_is_named(programs, tmp_path):
    address = BrokerAddress("127.0.0.1", free_port())
    subprocess.run(["mosquitto_passwd", "-b", "-c", tmp_path / "users", "yard", "right"], check=True)
    (tmp_path / "m.conf").write_text(f"user root\nlistener {address.port} 127.0.0.1\npassword_file {tmp_path}/users")
    broker = programs.start("-c", tmp_path / "m.conf", program=[find_mosquitto()])
    until(lambda: "running" in broker.said())
    (tmp_path / "username").write_text("yard\r\n", encoding="utf-8-sig")
    (tmp_path / "password").write_text("wrong\n")
    said = complaint(address, find_credentials(tmp_path, [address], None))
    assert "it refused the login" in said
    assert "wrong" not in said
    (tmp_path / "password").write_text("right\n")
    Listener(address, "#", credentials=find_credentials(tmp_path, [address], None)).__exit__()
