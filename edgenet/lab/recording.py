"""What the real model says of each input, and how long it takes here: measured once, for the simulator."""

import hashlib
from collections.abc import Iterable
from functools import cached_property

import msgspec
from msgspec import Struct

from edgenet.build.progress import track
from edgenet.bundle.inputs import InputSet
from edgenet.bundle.manifest import Bundle
from edgenet.engine.sessions import Processor, RunFailed
from edgenet.engine.stages import Engine
from edgenet.engine.timings import Timings, recorded_timings, recording_folder
from edgenet.errors import InputError
from edgenet.files import replacing
from edgenet.wire.messages import Verdict
from edgenet.wire.tensors import Tensors


class Record(Struct, frozen=True, array_like=True):
    digest: str
    size: int
    # Each exit's; and the same after a first token that went through the bottleneck. uint8 is taken as exact.
    exact: list[Verdict | None] = []
    coded: list[Verdict | None] = []
    # Of each token in uint8, which depends on the picture.
    uint8_bytes: list[int] = []
    error: str | None = None


class Recording:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle, self._folder = bundle, recording_folder(bundle)

    @cached_property
    def _engine(self) -> Engine:
        return Engine(self._bundle, Processor(["cpu"], threads=1))

    def timings(self) -> Timings:
        return recorded_timings(self._bundle)

    def records(self, inputs: InputSet, names: Iterable[str]) -> dict[str, Record]:
        path = self._folder / "records.json"
        known = (
            {one.digest: one for one in msgspec.json.decode(path.read_bytes(), type=list[Record])}
            if path.exists()
            else {}
        )
        count, records = len(known), {}
        try:
            for name in track(list(dict.fromkeys(names)), "Recording the model's answers"):
                try:
                    data = inputs.read(name)
                    digest = hashlib.sha256(data).hexdigest()[:24]
                    records[name] = known[digest] = known.get(digest) or self._record(digest, data)
                except (InputError, RunFailed) as error:
                    records[name] = Record("", 0, error=str(error))
        finally:
            if len(known) > count:
                with replacing(path) as draft:
                    draft.write_bytes(msgspec.json.encode(list(known.values())))
        return records

    def _record(self, digest: str, data: bytes) -> Record:
        engine = self._engine
        first, verdict = engine.run(0, engine.prepare(data))
        exact, sizes = self._onward(first)
        coded = exact
        if self._bundle.stage_count > 1 and engine.has_bottleneck(1):
            coded, _ = self._onward(engine.unpack(1, engine.pack(1, first, "bottleneck")), measure=False)
        return Record(digest, len(data), [verdict, *exact], [verdict, *coded], [0, *sizes])

    def _onward(self, tensors: Tensors, measure: bool = True) -> tuple[list[Verdict | None], list[int]]:
        verdicts, sizes = [], []
        for stage in range(1, self._bundle.stage_count):
            sizes += [sum(len(one.data) for one in self._engine.pack(stage, tensors, "uint8"))] if measure else []
            tensors, verdict = self._engine.run(stage, tensors)
            verdicts.append(verdict)
        return verdicts, sizes
