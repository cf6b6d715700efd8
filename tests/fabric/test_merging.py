"""Operators who do not know of each other's changes: nodes that are away, brokers that forget, and stalls."""

import contextlib
import json
import random
from collections import defaultdict

import msgspec
import pytest
from manual import ROOT
from programs import Fleet, until
from test_rollout import DEMO, MESH
from tiny_models import save_colour_bundle

import edgenet
from edgenet.agent.control.store import Store
from edgenet.errors import EdgenetError, InputError
from edgenet.fabric.topology.load import read_topology
from edgenet.fabric.topology.schema import Policy
from edgenet.fabric.transport.brokers.local import LocalBroker
from edgenet.fabric.wire.merging import MODEL, amended, includes, merged, overridden
from edgenet.fabric.wire.messages import MAX_SMALL_BYTES
from edgenet.fabric.wire.orders import DesiredState, Pushed
from edgenet.fabric.wire.stored_orders import converted, unpack_orders
from edgenet.ops.changes import keys_to_reset, rolled_back, with_model, with_settings, without
from edgenet.ops.rollout import Refused, Rollout

KEYS = ("policy.threshold", "policy.give_up_s", "policy.gossip_ms")


def pushed(number):
    return Pushed(digest=f"{number:064x}", model=f"m{number}.", size=1)


def setting(base, text, id, revision, witness="cam1"):
    key = text.partition("=")[0]
    return amended(base, with_settings(base, {key: text}), [key], id, revision, witness)


def after_many(base, count, witnesses=("cam1",)):
    """Every version of the orders, as one operator after another sets the threshold."""
    versions = [base]
    for number in range(count):
        revision, witness = versions[-1].revision + 2, witnesses[number % len(witnesses)]
        versions.append(setting(versions[-1], f"policy.threshold={number}", f"{revision:08x}", revision, witness))
    return versions


def push(base, number, id, revision):
    return amended(base, with_model(base, pushed(number), []), [MODEL], id, revision)


class World:
    """The steps of `Rollout` and `Reconciler`, in any order. Each copy of the orders goes with its true past."""

    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.nodes = dict.fromkeys("abc", (DesiredState(), frozenset()))
        self.broker, self.online = (DesiredState(), frozenset()), set(self.nodes)
        self.stalled, self.count = [], 0
        # By id: each confirmed command's key, the orders that it made, and the commands that its operator knew of.
        self.confirmed = {}

    @staticmethod
    def join(one, other):
        assert merged(one[0], other[0]) == merged(other[0], one[0])
        return msgspec.json.decode(msgspec.json.encode(merged(one[0], other[0])), type=DesiredState), one[1] | other[1]

    def propose(self):
        chance, view = self.chance, self.broker
        for name in sorted(self.online):
            view = self.join(view, self.nodes[name])
        (base, known), self.count = view, self.count + 1
        key, id = chance.choice([*KEYS, MODEL]), f"{chance.getrandbits(32):08x}"
        try:
            if chance.random() < 0.2:
                wanted = without(base, keys_to_reset(base, [key]))
            elif key != MODEL:
                wanted = with_settings(base, {key: f"{key}={self.count}"})
            else:
                wanted = rolled_back(base) if chance.random() < 0.2 else with_model(base, pushed(self.count), [])
        except InputError:
            return
        clock = self.count + chance.choice([0, 0, 0, 50, -50])
        made = amended(base, wanted, [key], id, max(base.revision + 1, clock), min(self.online, default=""))
        assert (set(made.settings), made.models, made.previous) == (
            set(wanted.settings),
            wanted.models,
            wanted.previous,
        )
        assert all(includes(made, self.nodes[name][0]) for name in self.online)
        self.stalled.append((id, key, made, known, set(self.online)))

    def commit(self):
        if self.stalled:
            id, key, made, known, nodes = self.stalled.pop(self.chance.randrange(len(self.stalled)))
            self.broker = made, known | {id}
            for name in nodes & self.online:
                self.nodes[name] = self.join(self.nodes[name], self.broker)
                self.confirmed[id] = key, made, known

    def sync(self):
        for name in self.chance.sample(sorted(self.online), len(self.online)):
            self.broker = self.nodes[name] = self.join(self.nodes[name], self.broker)

    def come_or_go(self):
        self.online ^= {self.chance.choice("abc")}

    def forget(self):
        self.broker = DesiredState(), frozenset()


@pytest.mark.parametrize("first", range(0, 600, 100))
def test_no_confirmed_change_is_lost_in_silence(first):
    disputes = 0
    for seed in range(first, first + 100):
        world = World(seed)
        steps = [world.propose, world.commit, world.come_or_go] * 2 + [world.sync, world.forget]
        for _ in range(60):
            world.chance.choice(steps)()
        world.online = set(world.nodes)
        for _ in range(3):
            world.sync()
        final, past = world.nodes["a"]
        assert all(standing == final for standing, _ in world.nodes.values()), seed
        knew = defaultdict(set)
        for change in final.changes:
            knew[change.key] |= set(change.replaces)
        for id, (key, made, _) in world.confirmed.items():
            is_replaced = any(other == key and id in known for other, _, known in world.confirmed.values())
            own = next(change for change in made.changes if change.id == id)
            in_force = next((text for text in final.settings if text.startswith(key)), None), final.models
            if is_replaced:
                assert own not in final.changes, seed
            elif id not in knew[key] or past <= world.confirmed.keys():
                assert own in final.changes, seed
                assert own.models.digests <= final.digests, seed
                if own.setting != in_force[0] or (key == MODEL and own.models != in_force[1]):
                    words = own.setting or (own.models.fleet.model if own.models.fleet else "")
                    assert any(words in text.partition(" overrides ")[2] for text in overridden(final)), seed
                    disputes += 1
    assert disputes > 20


def test_of_two_pushes_that_did_not_know_of_each_other_the_earlier_is_the_roll_back():
    both = merged(push(DesiredState(), 1, "a", 10), push(DesiredState(), 2, "b", 11))
    assert (both.models.fleet, rolled_back(both).models.fleet) == (pushed(2), pushed(1))
    assert len(list(overridden(both))) == 1
    assert not list(overridden(merged(both, push(both, 2, "c", 20))))


@pytest.mark.parametrize("witnesses", [1, 3, 100])
def test_a_copy_of_any_age_is_no_conflict(witnesses):
    *copies, last = after_many(DesiredState(), 2000, [f"node{number}" for number in range(witnesses)])
    last = unpack_orders(msgspec.json.encode(last))
    assert all(merged(copy, last) == last for copy in copies)


@pytest.mark.parametrize("missed", [1, 32, 33, 2000])
def test_a_change_that_only_an_absent_node_held_is_reported_however_late_it_returns(missed):
    shared = after_many(DesiredState(), 40, ["cam1", "nano2"])[-1]
    apart = setting(shared, "policy.threshold=0.5", "apart", shared.revision + 1, "nano2")
    both = merged(apart, after_many(shared, missed)[-1])
    (conflict,) = overridden(both)
    assert "overrides `policy.threshold=0.5`" in conflict
    settled = after_many(both, 40)[-1]
    assert merged(apart, settled) == settled


def test_a_stalled_operators_change_is_reported_though_its_witness_has_seen_later_ones():
    shared = after_many(DesiredState(), 40)[-1]
    stalled = setting(shared, "policy.threshold=0.5", "stalled", shared.revision + 1)
    assert len(list(overridden(merged(stalled, after_many(shared, 31)[-1])))) == 1


def test_orders_fit_their_message_after_any_history():
    keys, standing = [f"policy.{name}" for name in Policy.__struct_fields__], DesiredState(revision=2_000_000_000)
    for number in range(100):
        wanted = with_settings(standing, {key: f"{key}={number}" for key in keys})
        standing = amended(standing, wanted, keys, f"{number:08x}", standing.revision + 1, f"{number:032}")
    assert len(msgspec.json.encode(standing)) < 0.75 * MAX_SMALL_BYTES


def stored_by(release):
    return (ROOT / "tests" / "released" / release / "standing.json").read_bytes()


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_orders_that_a_release_stored_open_and_can_be_changed(release):
    store, then = Store(f"stored-{release}", "cam1"), json.loads(stored_by(release))
    store.folder.mkdir(parents=True)
    (store.folder / "standing.json").write_bytes(stored_by(release))
    stored = store.standing()
    assert (list(stored.settings), stored.models.fleet.digest) == (then["settings"], then["models"]["fleet"]["digest"])
    assert stored == unpack_orders(stored_by(release)) == unpack_orders(msgspec.json.encode(stored))
    later = stored
    for number in range(40):
        later = setting(later, f"{stored.settings[0]}{number}", f"{number}", later.revision + 1)
    assert (merged(stored, later), later.models, later.previous) == (later, stored.models, stored.previous)


def test_of_two_stored_orders_that_list_no_changes_the_later_holds_whole():
    old = converted(DesiredState(revision=5, settings=("policy.threshold=0.5", "policy.gossip_ms=100")))
    newer = converted(DesiredState(revision=6, settings=("policy.threshold=0.6",)))
    for later in (newer, push(newer, 1, "a", 7), converted(DesiredState(revision=6))):
        assert merged(old, later) == merged(later, old) == later
    (conflict,) = overridden(merged(old, setting(DesiredState(), "policy.threshold=1", "b", 9)))
    assert "overrides `policy.threshold=0.5`" in conflict


# With real agents


@pytest.mark.slow
def test_orders_that_a_node_could_not_start_under_keep_their_bundle(programs, tmp_path):
    save_colour_bundle(tmp_path / "colours")
    with LocalBroker() as local:
        fleet = Fleet(programs, local.address)
        fleet.write(MESH)
        (cam1,) = fleet.start("cam1")
        fleet.ask("model push", "colours")
        cam1.kill()
        local.__exit__()
        local.__enter__()
        (stage,) = Store(fleet.name, "cam1").folder.glob("bundles/*/stage1.onnx")
        stage.unlink()
        fleet.start("cam1")
        until(lambda: fleet.ask("set")["standing"]["models"]["fleet"])
        assert stage.with_name("stage0.onnx").exists()


@pytest.mark.slow
def test_a_set_that_did_not_know_of_a_push_does_not_undo_it(programs, tmp_path):
    colours = save_colour_bundle(tmp_path / "colours")
    with LocalBroker() as local:
        fleet = Fleet(programs, local.address)
        fleet.write(MESH)
        (cam1,) = fleet.start("cam1")
        fleet.ask("model push", "colours")
        cam1.kill()
        local.__exit__()
        local.__enter__()
        fleet.start("nano2")
        assert fleet.ask("set", "give_up_s=40")["confirmed"] == {"nano2": DEMO}
        fleet.start("cam1")
        fleet.state("nano2", lambda state: state["model"] == colours.model_id)
        outcome = fleet.ask("set")
        assert (outcome["standing"]["settings"], outcome["warnings"]) == (["policy.give_up_s=40"], [])
        assert outcome["confirmed"] == dict.fromkeys(("cam1", "nano2"), colours.model_id)
        assert set(fleet.ask("model push", "--rollback")["confirmed"].values()) == {DEMO}


def operator_of(fleet):
    return Rollout(read_topology(str(fleet.file), []).without_model())


def test_a_node_that_missed_33_changes_brings_back_no_conflict(fleet, monkeypatch):
    monkeypatch.setattr("edgenet.agent.control.sender.REPEAT_MS", 50)
    fleet.write('[policy]\ngossip_ms = 50\n[nodes.cam1]\nrole = "source"\n')
    versions = []
    with edgenet.Agent(fleet.file):
        for number in range(34):
            with operator_of(fleet) as rollout:
                wanted = with_settings(rollout.standing, {KEYS[1]: f"{KEYS[1]}={40 + number}"})
                versions.append(rollout.change(wanted, KEYS[1:2]).standing)
    assert not list(overridden(merged(versions[0], versions[-1])))
    assert versions[-1].changes[0].witness == "cam1"


def test_a_change_that_was_based_on_older_orders_is_refused_with_the_cause(fleet):
    fleet.write(MESH)
    fleet.start("cam1", "nano2")
    with operator_of(fleet) as stalled:
        fleet.ask("set", "threshold=0.7")
        with pytest.raises(Refused, match="another operator has changed the orders meanwhile"):
            stalled.change(with_settings(stalled.standing, {KEYS[1]: f"{KEYS[1]}=40"}), KEYS[1:2])
    assert fleet.ask("set")["standing"]["settings"] == ["policy.threshold=0.7"]


@pytest.mark.slow
@pytest.mark.parametrize("key", ["policy.give_up_s", "policy.threshold"])
def test_an_operator_that_stalls_before_it_commits_undoes_nothing(fleet, monkeypatch, key):
    fleet.write(MESH)
    fleet.start("cam1", "nano2")
    publish = Rollout._publish

    def stall(rollout):
        monkeypatch.setattr(Rollout, "_publish", publish)
        until(lambda: fleet.programs.start("set", fleet.file, "threshold=0.7").wait() == 0)
        publish(rollout)

    monkeypatch.setattr(Rollout, "_publish", stall)
    is_same = key == "policy.threshold"
    with (
        operator_of(fleet) as rollout,
        pytest.raises(EdgenetError, match="same time") if is_same else contextlib.nullcontext(),
    ):
        rollout.change(with_settings(rollout.standing, {key: f"{key}=0.6"}), [key])
    outcome = fleet.ask("set")
    assert set(outcome["standing"]["settings"]) == {"policy.threshold=0.7", *[f"{key}=0.6"] * (not is_same)}
    assert (len(outcome["warnings"]), len(outcome["confirmed"])) == (is_same, 2)
    if is_same:
        assert "change_overridden" in {one["kind"] for one in fleet.ask("doctor", status=1)["findings"]}
        assert not fleet.ask("set", "threshold=0.7")["warnings"]


@pytest.mark.slow
def test_a_bystander_does_not_spoil_a_push(fleet, tmp_path):
    colours = save_colour_bundle(tmp_path / "colours", padding_bytes=600_000)
    fleet.write(MESH)
    fleet.start("cam1")
    with operator_of(fleet):
        assert fleet.ask("model push", "colours")["confirmed"] == {"cam1": colours.model_id}
