"""How long each piece of work takes here, and on an emulated device."""

from collections.abc import Sequence

from msgspec import Struct

from edgenet.engine.stages import Engine, least_ms

ALL_CODECS = ("raw", "uint8", "bottleneck")


class CodecTimes(Struct, frozen=True):
    size: int
    pack_ms: float
    unpack_ms: float


class Timings(Struct, frozen=True):
    stage_ms: list[float]
    # For each stage's input, by codec.
    codecs: list[dict[str, CodecTimes]]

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
                    own[codec] = CodecTimes(sum(len(tensor.data) for tensor in packed), *times)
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
            {name: CodecTimes(one.size, factor * one.pack_ms, factor * one.unpack_ms) for name, one in own.items()}
            for own in self.codecs
        ]
        return Timings([factor * ms for ms in self.stage_ms], codecs)

    def codec(self, stage: int, codec: str) -> CodecTimes:
        own = self.codecs[stage]
        return own.get(codec) or own.get("uint8") or next(iter(own.values()))
