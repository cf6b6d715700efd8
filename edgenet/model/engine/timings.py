"""How long each piece of work takes here, and on an emulated device."""

import fcntl
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from msgspec import Struct, json

from edgenet.bundle.manifest import Bundle
from edgenet.bundle.pictures import COPY_FORMATS
from edgenet.fabric.topology.schema import CODECS, Emulate
from edgenet.fabric.wire.tensors import CodecCost, WireTensor, packed_bytes
from edgenet.model.engine.pictures import smooth_noise
from edgenet.model.engine.runtimes import Processor, cache_folder
from edgenet.model.engine.stages import WARM_UP_RUNS, Engine, least_ms

RECORDING_S = 1.0


class Timings(Struct, frozen=True):
    stage_ms: list[float]
    # The cost of each codec for each stage's input.
    codecs: list[dict[str, CodecCost]]

    @classmethod
    def of(cls, engine: Engine, codecs: Sequence[str], runs: int = WARM_UP_RUNS) -> "Timings":
        """Times `codecs` for each later stage that supports them. Stage 0 is always timed with the input codecs."""

        def cost(stage: int, pack: Callable[[], tuple[WireTensor, ...]]) -> CodecCost:
            packed = pack()
            size = packed_bytes(packed)
            return CodecCost(size, least_ms(pack, runs=runs), least_ms(engine.unpack, stage, packed, runs=runs))

        timed = []
        for stage in range(len(engine.examples)):
            usable = engine.manifest.stages[stage].distinct(codecs)
            timed.append({one: cost(stage, partial(engine.pack_example, stage, one)) for one in usable if stage})
        timed[0]["raw"] = cost(0, partial(engine.pack_example, 0, "raw"))
        if engine.manifest.preprocess:
            picture = smooth_noise(engine.manifest.preprocess)
            timed[0] |= {codec: cost(0, partial(engine.pack_input, picture, codec)) for codec in COPY_FORMATS}
        return cls(list(engine.stage_ms), timed)

    def fits(self, stage_count: int) -> bool:
        is_whole = len(self.stage_ms) == len(self.codecs) == stage_count and all("raw" in own for own in self.codecs)
        return is_whole and all(0 < ms < 1e9 for ms in self.stage_ms)

    def only(self, codecs: Sequence[str]) -> "Timings":
        """Returns the timings as if only these codecs had been measured."""
        kept = [
            {name: own[name] for name in codecs if name in own} or {codecs[0]: self.codec(stage, codecs[0])}
            for stage, own in enumerate(self.codecs)
        ]
        return Timings(self.stage_ms, [self.codecs[0], *kept[1:]])

    def emulated(self, keys: Emulate) -> "Timings":
        """Returns the timings on an emulated board. A codec with no stated time is slowed by the stages' factor.

        Input codecs are not slowed. The times are fixed, because scaling live times would also scale this machine's
        pauses.
        """
        if not keys.whole_ms:
            return self
        factor = keys.whole_ms / sum(self.stage_ms)
        shares = keys.stage_ms if len(keys.stage_ms) == len(self.stage_ms) else self.stage_ms
        # `model_ms` beside `stage_ms` describes a quicker or slower board of the same kind.
        scale = keys.whole_ms / sum(keys.stage_ms) if keys.stage_ms else 1.0

        def cost(name: str, own: CodecCost) -> CodecCost:
            pack_ms = scale * keys.pack_ms[name] if name in keys.pack_ms else factor * own.pack_ms
            unpack_ms = scale * keys.unpack_ms[name] if name in keys.unpack_ms else factor * own.unpack_ms
            return CodecCost(own.size, pack_ms, unpack_ms)

        codecs = [{name: cost(name, one) for name, one in own.items()} for own in self.codecs[1:]]
        return Timings([keys.whole_ms / sum(shares) * ms for ms in shares], [self.codecs[0], *codecs])

    def codec(self, stage: int, codec: str) -> CodecCost:
        """Returns the codec's cost, or its fallback's cost if the stage lacks that bottleneck."""
        own = self.codecs[stage]
        return own.get(codec) or own.get(codec.removesuffix("_small")) or own.get("uint8") or next(iter(own.values()))


def recording_folder(bundle: Bundle) -> Path:
    folder = cache_folder() / "recordings-2" / bundle.model_id
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def recorded_timings(bundle: Bundle) -> Timings:
    """Returns timings that are measured once and cached, so that all emulated and simulated nodes are alike."""
    with (recording_folder(bundle) / "timings.json").open("ab+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not file.seek(0, 2):
            engine = Engine(bundle, Processor(["cpu"], threads=1))
            file.write(json.encode(Timings(_in_turn_ms(engine), Timings.of(engine, CODECS).codecs)))
        file.seek(0)
        return json.decode(file.read(), type=Timings)


def _in_turn_ms(engine: Engine) -> list[float]:
    """The stages take turns, so that a slow moment of the machine does not change their shares."""
    least, until = list(engine.stage_ms), time.perf_counter() + RECORDING_S
    for _ in range(WARM_UP_RUNS):
        for stage, tensors in enumerate(engine.examples):
            started = time.perf_counter()
            engine.run(stage, tensors)
            least[stage] = min(least[stage], 1000 * (time.perf_counter() - started))
        if time.perf_counter() > until:
            break
    return least
