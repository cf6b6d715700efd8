"""Times this node's stages, its link and single layers, when an operator asks."""

import contextlib
import io
import math
import queue
import secrets
import threading
from collections.abc import Callable

import numpy as np
import psutil
from msgspec.structs import replace
from PIL import Image

from edgenet.agent.workers.engines import ModelEngines
from edgenet.clock import now_ms
from edgenet.errors import EdgenetError, refusing
from edgenet.fabric.edge.writer import CHUNK_BYTES
from edgenet.fabric.transport.client.network import Network
from edgenet.fabric.wire.envelopes import Publish
from edgenet.fabric.wire.measuring import Conditions, Measure, Measured
from edgenet.fabric.wire.messages import pack, unpack_json
from edgenet.fabric.wire.topics import OPERATOR
from edgenet.model.engine.stages import Engine, least_ms
from edgenet.model.engine.timings import Timings, recorded_timings

# The level after a node's own name under `edge`, for what it sends itself through the broker.
ECHO = "/echo"
ECHO_ROUNDS, ECHO_PATIENCE_S, LONG_ECHO_MS = 7, 10, 100
MAX_SPECIMEN_VALUES = 1 << 24
SPECIMEN_RUNS = 7
_MARK_BYTES = 8


class Measuring:
    def __init__(self, node: str, network: Network, model: Callable[[], ModelEngines]) -> None:
        self._node, self._network, self._model = node, network, model
        self._busy = threading.Lock()
        self._last: Measured | None = None
        self._echoes: queue.Queue[tuple[bytes, float]] = queue.Queue(16)

    def hear(self, payload: bytes, broker: int) -> None:
        order, last = unpack_json(payload, Measure), self._last
        if last and last.id == order.id:
            self._network.publish(Publish("control", OPERATOR, pack(last), broker))
        elif order.node == self._node and self._busy.acquire(blocking=False):
            threading.Thread(target=self._follow, args=(order, broker), name="measuring", daemon=True).start()

    def echoed(self, payload: bytes) -> None:
        with contextlib.suppress(queue.Full):
            self._echoes.put_nowait((payload[:_MARK_BYTES], now_ms()))

    def _follow(self, order: Measure, broker: int) -> None:
        try:
            with refusing():  # Without a reply, the operator would repeat the order for half an hour.
                watch = _Watch()
                measured = self._specimens(order) if order.specimens else self._link(self._stages(order), broker)
                self._last = replace(measured, conditions=watch.conditions())
        except EdgenetError as error:
            self._last = Measured(id=order.id, refused=str(error)[:2000])
        finally:
            self._busy.release()
        self._network.publish(Publish("control", OPERATOR, pack(self._last), broker))

    def _stages(self, order: Measure) -> Measured:
        """Those that it does not hold too: one at a time, so that a small board can."""
        model = self._model()
        if model.model_ms:
            timings = recorded_timings(model.bundle).emulated(model.topology.emulation(self._node))
        else:
            timings = self._time_all(model, order.codec)
        prepare_ms = least_ms(model.engines[0].prepare, _photograph(order.picture)) if order.picture else 0.0
        codecs = [timings.codec(stage, order.codec) for stage in range(len(timings.stage_ms))]
        return Measured(
            id=order.id,
            ms=(timings.stage_ms[0] + prepare_ms, *timings.stage_ms[1:]),
            pack_ms=(0.0, *(one.pack_ms for one in codecs[1:])),  # An input travels as its file.
            unpack_ms=tuple(one.unpack_ms for one in codecs),
        )

    def _time_all(self, model: ModelEngines, codec: str) -> Timings:
        """The node is online, so as for a pushed model, the load must not hold this process's GIL."""
        group = None if model.topology.file.nodes[self._node].worker_type == "thread" else model.group
        with contextlib.closing(Engine(model.bundle, model.processor, (), time_all=True, group=group)) as engine:
            return Timings.of(engine, [codec])

    def _link(self, measured: Measured, broker: int) -> Measured:
        """An echo crosses the link twice. On a slow link, a small one tells enough."""
        bare_ms = self._echo_ms(0, broker)
        for size in (CHUNK_BYTES // 100, CHUNK_BYTES // 10, CHUNK_BYTES):
            if (extra_ms := self._echo_ms(size, broker) - bare_ms) > LONG_ECHO_MS:
                break
        return replace(measured, mbit=2 * size * 8e-3 / max(extra_ms, 0.01), delay_ms=bare_ms / 2)

    def _echo_ms(self, size: int, broker: int) -> float:
        """The quickest, because waiting only ever adds to it."""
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
        return Measured(id=order.id, ms=tuple(times))


class _Watch:
    """The board's state from now until `conditions`."""

    def __init__(self) -> None:
        self._me = psutil.Process()
        self._me.cpu_percent()
        psutil.cpu_percent()

    def conditions(self) -> Conditions:
        others = psutil.cpu_percent() - self._me.cpu_percent() / (psutil.cpu_count() or 1)
        return Conditions(
            mhz=round(getattr(psutil.cpu_freq(), "current", 0)),
            free_mb=psutil.virtual_memory().available >> 20,
            load=round(max(0.0, others) / 100, 2),
        )


def _photograph(size: tuple[int, int]) -> bytes:
    """Blurred noise, which takes about as long to decode as a camera's picture."""
    noise = np.random.default_rng(0).integers(0, 256, (size[1] // 8 + 1, size[0] // 8 + 1, 3), np.uint8)
    Image.fromarray(noise).resize(size).save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()
