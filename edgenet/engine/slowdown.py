"""How long each piece of work takes on an emulated device."""

from edgenet.engine.stages import Engine, least_ms


class Slowdown:
    """One factor for stages and codecs, applied to their times at warm-up.

    Applying it to each live time would multiply every pause of this machine by the factor too.
    """

    def __init__(self, engine: Engine, model_ms: float, codec: str) -> None:
        self.factor = model_ms / sum(engine.stage_ms)
        self.stage_ms = [ms * self.factor for ms in engine.stage_ms]
        self.pack_ms, self.unpack_ms = [0.0], [0.0]
        for stage, tensors in list(enumerate(engine.examples))[1:]:
            packed = engine.pack(stage, tensors, codec)
            self.pack_ms.append(self.factor * least_ms(engine.pack, stage, tensors, codec))
            self.unpack_ms.append(self.factor * least_ms(engine.unpack, stage, packed))
