"""`edgenet profile`: has each node of a fleet time a model and its link, or predicts the times from a calibration."""

import contextlib
import logging
import os
import re
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import astuple, replace

from edgenet.agent.control.sender import OrderSender
from edgenet.agent.node import Node
from edgenet.bundle.manifest import Bundle
from edgenet.errors import EdgenetError, InputError, names, needing
from edgenet.fabric.topology.fleet import Topology
from edgenet.fabric.topology.load import load_topology
from edgenet.fabric.wire.measuring import Measure, Measured
from edgenet.fabric.wire.messages import CHUNK_BYTES
from edgenet.fabric.wire.order_envelope import Order
from edgenet.formats.files import expanded
from edgenet.formats.tomlfile import key_of
from edgenet.model.engine.runtimes import default_threads
from edgenet.release import DEMO_BUNDLE
from edgenet.research.lab.fleets.local import with_broker
from edgenet.research.plan.profile import BROKER, Calibration, Link, MadeFrom, Profile, read_profile
from edgenet.research.plan.profiling.blocks import Sample, sample

PATIENCE_MS = 1_800_000.0
CALIBRATION_S, LAYERS, LAYERS_AT_ONCE = 60, 2000, 25

log = logging.getLogger("edgenet")


@dataclass(frozen=True)
class Profiling:
    topology: str
    settings: Sequence[str]
    node: str | None
    inputs: Path | None
    # The folder in which the profile will be written. The profile's paths start from there.
    folder: Path

    def measure(self, calibrates: bool, broker: str = "auto") -> Profile:
        topology, bundle, source, blocks = self._open()
        hosts = [node for node in topology.nodes if node == source or node not in topology.sources]
        replies, calibration = {}, {}
        with with_broker(topology, broker) as fleet, OrderSender(fleet) as sender:
            online = sender.find_nodes() if topology.brokers else {}
            if topology.brokers and (absent := [node for node in hosts if node not in online]):
                here = "To measure on this machine instead, pass --set brokers=[]"
                raise EdgenetError(f"No agent is running for {names(absent)}. Start each one. {here}.")
            for node in hosts:  # Measure one node at a time, because nodes may share cores or a radio.
                with contextlib.nullcontext() if topology.brokers else _running(fleet, bundle, node):
                    log.info("Measuring %s.", node)
                    _require_model(sender, node, bundle.model_id)
                    replies[node] = _measure(sender, node, Measure(codec=topology.codec, picture=blocks.picture))  # type: ignore[arg-type]
                    if calibrates and (calibrated := _calibrate(sender, node)):
                        calibration[node] = calibrated
            is_emulated = any(state.emulated for state in sender.states.values())

        def each(key: str, stage: int) -> dict[str, float]:
            return {node: round(getattr(reply, key)[stage], 4) for node, reply in replies.items()}

        timed = [
            replace(block, **{key: each(key, stage) for key in ("ms", "pack_ms", "unpack_ms")})
            for stage, block in enumerate(blocks.blocks)
        ]
        links = [
            Link(a=node, b=BROKER, mbit=round(one.mbit, 3), delay_ms=round(one.delay_ms, 3))
            for node, one in replies.items()
        ]
        profile = self._profile(topology, bundle, source, blocks, "emulated" if is_emulated else "real")
        return replace(profile, blocks=timed, links=links, calibration=calibration)

    def predict(self, calibrated: Path) -> Profile:
        """Predicts the times from an earlier profile's calibration, and keeps its links. Nothing runs on the nodes."""
        with needing("plan"):
            from edgenet.research.plan.profiling.forest import predict_stages
        earlier = read_profile(calibrated)
        if not earlier.calibration:
            raise InputError(f"{calibrated}: has no calibration. Make it with `edgenet profile --calibrate`.")
        topology, bundle, source, blocks = self._open()
        if strangers := [node for node in earlier.calibration if node not in topology.nodes]:
            raise InputError(f"{calibrated}: is of another fleet; {self.topology} has no {names(strangers)}.")
        if source != earlier.source:
            raise InputError(f"{calibrated}: was made for the source {earlier.source}, not {source}. Calibrate again.")
        if lacking := [node for node in earlier.hosts if node not in earlier.calibration]:
            log.warning("%s has no calibration for %s, so the profile leaves that out.", calibrated, ", ".join(lacking))
        times = predict_stages(earlier.calibration, bundle, blocks.examples)
        timed = [replace(block, ms=ms) for block, ms in zip(blocks.blocks, times, strict=True)]
        return replace(self._profile(topology, bundle, source, blocks, "predicted"), blocks=timed, links=earlier.links)

    def _open(self) -> tuple[Topology, Bundle, str, Sample]:
        topology, bundle = load_topology(self.topology, self.settings)
        topology.require_source(source := self.node or topology.only_source())
        if bundle.manifest.labels and self.inputs is None and bundle.folder != DEMO_BUNDLE:
            log.warning("How often each stage is reached comes from the demo's pictures. Give your own with --inputs.")
        return topology, bundle, source, sample(topology, bundle, self.inputs)

    def _profile(self, topology: Topology, bundle: Bundle, source: str, blocks: Sample, mode: str) -> Profile:
        def from_folder(path: Path) -> str:
            return os.path.relpath(expanded(path).resolve(), self.folder.resolve())

        file = expanded(self.topology)
        made_from = MadeFrom(
            model="demo" if bundle.folder == DEMO_BUNDLE else from_folder(bundle.folder),
            model_id=bundle.model_id,
            topology=from_folder(file) if file.is_file() else self.topology,
            # Leave out the streams' settings, because a stream's address may hold a login.
            settings=[one for one in self.settings if not re.match(r"model$|nodes\..*\.streams", key_of(one))],
            inputs=from_folder(self.inputs) if self.inputs else None,
            codec=topology.codec,
            mode=mode,
        )
        return Profile(
            format=1,
            source=source,
            input_bytes=blocks.input_bytes,
            blocks=blocks.blocks,
            share_inputs=topology.policy.share_inputs,
            chunk_bytes=CHUNK_BYTES,
            made_from=made_from,
        )


@contextlib.contextmanager
def _running(topology: Topology, bundle: Bundle, node: str) -> Iterator[None]:
    with contextlib.closing(Node.stand_in(topology, bundle, node, default_threads(len(topology.nodes)))) as running:
        running.start()
        yield


def _require_model(sender: OrderSender, node: str, model: str) -> None:
    with sender.changed:
        if not sender.changed.wait_for(lambda: node in sender.states, 30):
            raise EdgenetError(f"{node} did not come online.")
    if (theirs := sender.states[node].model) != model:
        raise EdgenetError(f"{node} runs model {theirs}, not {model}. Run `edgenet model push` first.")


def _measure(sender: OrderSender, node: str, measure: Measure) -> Measured:
    order = Order(id=secrets.token_hex(4), node=node, body=measure)
    reply = sender.ask(order, [node], lambda _, why: EdgenetError(f"{node} could not be measured: {why}"), PATIENCE_MS)
    sender.end(order, [node])
    return reply[node].measured or Measured()


def _calibrate(sender: OrderSender, node: str) -> Calibration | None:
    with needing("plan"):
        from edgenet.research.plan.profiling.calibration_layers import made_up_layers, specimen_of
    if (provider := sender.states[node].provider) != "cpu":
        log.warning("%s runs on %s, where single layers cannot be timed. It is not calibrated.", node, provider)
        return None
    log.info("Calibrating %s, for at most %d s.", node, CALIBRATION_S)
    layers, rows, stop = made_up_layers(LAYERS), [], time.monotonic() + CALIBRATION_S
    for first in range(0, len(layers), LAYERS_AT_ONCE):
        some = layers[first : first + LAYERS_AT_ONCE]
        reply = _measure(sender, node, Measure(specimens=tuple(map(specimen_of, some))))
        rows += [[*layer, *astuple(reply.conditions), round(ms, 4)] for layer, ms in zip(some, reply.ms, strict=True)]
        if time.monotonic() > stop:
            break
    return Calibration(rows=rows, now=reply.conditions)
