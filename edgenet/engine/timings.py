"""How long each piece of work takes here, and on an emulated device."""

import fcntl
import time
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct, json

from edgenet.bundle.manifest import Bundle
from edgenet.engine.sessions import Processor, cache_folder
from edgenet.engine.stages import WARM_UP_RUNS, Engine, least_ms
from edgenet.wire.tensors import CodecCost

ALL_CODECS = ("raw", "uint8", "bottleneck")
RECORDING_S = 1.0


class Timings(Struct, frozen=True):
    stage_ms: list[float]
    # For each stage's input, by codec.
    codecs: list[dict[str, CodecCost]]

    @classmethod
    def of(cls, engine: Engine, codecs: Sequence[str]) -> "Timings":
        """A picture is never encoded with loss, and a bottleneck serves only the stage that has it."""
        timed = []
        for stage, tensors in enumerate(engine.examples):
            own = {}
            for codec in codecs if stage else ["raw"]:
                if codec != "bottleneck" or engine.has_bottleneck(stage) or len(codecs) == 1:
                    packed = engine.pack(stage, tensors, codec)
                    times = least_ms(engine.pack, stage, tensors, codec), least_ms(engine.unpack, stage, packed)
                    own[codec] = CodecCost(sum(len(tensor.data) for tensor in packed), *times)
            timed.append(own)
        return cls(list(engine.stage_ms), timed)

    def only(self, codecs: Sequence[str]) -> "Timings":
        """As if measured for these alone. Where a stage has no bottleneck, that codec is uint8."""
        kept = [
            {name: own[name] for name in codecs if name in own} or {codecs[0]: own.get("uint8", own["raw"])}
            for own in self.codecs[1:]
        ]
        return Timings(self.stage_ms, [self.codecs[0], *kept])

    def slowed(self, model_ms: float) -> "Timings":
        """One factor for stages and codecs, applied to their times at warm-up.

        Applying it to each live time would multiply every pause of this machine by the factor too.
        """
        factor = model_ms / sum(self.stage_ms)
        codecs = [
            {name: CodecCost(one.size, factor * one.pack_ms, factor * one.unpack_ms) for name, one in own.items()}
            for own in self.codecs
        ]
        return Timings([factor * ms for ms in self.stage_ms], codecs)

    def codec(self, stage: int, codec: str) -> CodecCost:
        own = self.codecs[stage]
        return own.get(codec) or own.get("uint8") or next(iter(own.values()))


def recording_folder(bundle: Bundle) -> Path:
    folder = cache_folder() / "recordings" / bundle.model_id
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def recorded_timings(bundle: Bundle) -> Timings:
    """Measured once on this machine, so that every emulated and simulated node of every run is the same device."""
    with (recording_folder(bundle) / "timings.json").open("ab+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not file.seek(0, 2):
            engine = Engine(bundle, Processor(["cpu"], threads=1))
            file.write(json.encode(Timings(_in_turn_ms(engine), Timings.of(engine, ALL_CODECS).codecs)))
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
