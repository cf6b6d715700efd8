"""Times this node's stages, its link and single layers, when an operator asks."""

import contextlib
import io
import math
import queue
import secrets
from collections.abc import Callable

import numpy as np
import psutil
from msgspec.structs import replace
from PIL import Image

from edgenet.agent.control.leases import Lease, OrderHandler
from edgenet.agent.workers.engines import ModelEngines
from edgenet.clock import now_ms
from edgenet.errors import EdgenetError
from edgenet.fabric.transport.client.network import Network
from edgenet.fabric.wire.envelopes import Publish
from edgenet.fabric.wire.measuring import Conditions, Measure, Measured
from edgenet.fabric.wire.messages import CHUNK_BYTES
from edgenet.model.engine.stages import Engine, least_ms
from edgenet.model.engine.timings import Timings, recorded_timings

# The suffix of the `edge` topic on which a node sends messages to itself through the broker.
ECHO = "/echo"
ECHO_ROUNDS, ECHO_PATIENCE_S, LONG_ECHO_MS = 7, 10, 100
MAX_SPECIMEN_VALUES = 1 << 24
SPECIMEN_RUNS = 7
_MARK_BYTES = 8


class Measuring(OrderHandler[Measure]):
    busy = "another operator is measuring it. Wait until that has ended."

    def __init__(self, node: str, network: Network, model: Callable[[], ModelEngines]) -> None:
        self._node, self._network, self._model = node, network, model
        self._echoes: queue.Queue[tuple[bytes, float]] = queue.Queue(16)

    def echoed(self, payload: bytes) -> None:
        with contextlib.suppress(queue.Full):
            self._echoes.put_nowait((payload[:_MARK_BYTES], now_ms()))

    def follow(self, body: Measure, lease: Lease) -> Measured:
        me = psutil.Process()
        # Each call starts a measuring period. The same call below returns the CPU load over that period.
        me.cpu_percent()
        psutil.cpu_percent()
        measured = self._specimens(body) if body.specimens else self._link(self._stages(body), lease.broker)
        others = psutil.cpu_percent() - me.cpu_percent() / (psutil.cpu_count() or 1)
        conditions = Conditions(
            mhz=round(getattr(psutil.cpu_freq(), "current", 0)),
            free_mb=psutil.virtual_memory().available >> 20,
            load=round(max(0.0, others) / 100, 2),
        )
        return replace(measured, conditions=conditions)

    def _stages(self, order: Measure) -> Measured:
        """Times every stage, even those that this node does not hold. Loads one at a time, to fit a small board."""
        model = self._model()
        if model.model_ms:
            timings = recorded_timings(model.bundle).emulated(model.topology.emulation(self._node))
        else:
            timings = self._time_all(model, order.codec)
        prepare_ms = least_ms(model.engines[0].prepare, _photograph(order.picture)) if order.picture else 0.0
        codecs = [timings.codec(stage, order.codec) for stage in range(len(timings.stage_ms))]
        return Measured(
            ms=(timings.stage_ms[0] + prepare_ms, *timings.stage_ms[1:]),
            pack_ms=(0.0, *(one.pack_ms for one in codecs[1:])),  # An input travels as its file.
            unpack_ms=tuple(one.unpack_ms for one in codecs),
        )

    def _time_all(self, model: ModelEngines, codec: str) -> Timings:
        """Times the stages in a process where allowed, because loading holds the GIL and the node is online."""
        group = None if model.topology.file.nodes[self._node].worker_type == "thread" else model.group
        with contextlib.closing(Engine(model.bundle, model.processor, (), time_all=True, group=group)) as engine:
            return Timings.of(engine, [codec])

    def _link(self, measured: Measured, broker: int) -> Measured:
        """Adds the link's speed and delay. An echo crosses the link twice. On a slow link, a small echo is enough."""
        bare_ms = self._echo_ms(0, broker)
        for size in (CHUNK_BYTES // 100, CHUNK_BYTES // 10, CHUNK_BYTES):
            if (extra_ms := self._echo_ms(size, broker) - bare_ms) > LONG_ECHO_MS:
                break
        return replace(measured, mbit=2 * size * 8e-3 / max(extra_ms, 0.01), delay_ms=bare_ms / 2)

    def _echo_ms(self, size: int, broker: int) -> float:
        """Returns the quickest round trip, because waiting only ever adds time."""
        times = []
        for _ in range(ECHO_ROUNDS):
            mark, sent_ms = secrets.token_bytes(_MARK_BYTES), now_ms()
            self._network.publish(Publish("edge", self._node + ECHO, mark + bytes(size), broker))
            with contextlib.suppress(queue.Empty):
                while (echo := self._echoes.get(timeout=ECHO_PATIENCE_S))[0] != mark:
                    pass
                times.append(echo[1] - sent_ms)
        if not times:
            raise EdgenetError(f"{size:,} bytes that it sent itself through the broker never came back.")
        return min(times)

    def _specimens(self, order: Measure) -> Measured:
        model = self._model()
        if model.processor.python:
            raise EdgenetError("single layers cannot be timed on a node that has a `python` of its own.")
        from edgenet.model.engine.operators import operator_ms

        engine, threads = model.engines[0], model.processor.threads
        if engine.provider != "cpu":
            raise EdgenetError(f"single layers can be timed only on the CPU, and it runs on {engine.provider}.")
        slowdown, times = model.slowdown, []
        for specimen in order.specimens:
            if math.prod(specimen.shape) > MAX_SPECIMEN_VALUES:
                raise EdgenetError(f"a layer's input may have at most {MAX_SPECIMEN_VALUES:,} values.")
            values = np.full(specimen.shape, 0.5, np.float32)
            tensors = {"x": values, "y": values.copy()}
            times.append(slowdown * sum(operator_ms(specimen.model, tensors, threads, SPECIMEN_RUNS).values()))
        return Measured(ms=tuple(times))


def _photograph(size: tuple[int, int]) -> bytes:
    """Blurred noise, which takes about as long to decode as a camera's picture."""
    noise = np.random.default_rng(0).integers(0, 256, (size[1] // 8 + 1, size[0] // 8 + 1, 3), np.uint8)
    Image.fromarray(noise).resize(size).save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()
