"""Records the real model's answers for each input, and its times on this machine, once, for the simulator."""

import fcntl
import hashlib
import time
from collections.abc import Callable, Iterable
from functools import cached_property

import msgspec
from msgspec import Struct

from edgenet.build.progress import track
from edgenet.bundle.arrays import is_picture
from edgenet.bundle.manifest import Bundle
from edgenet.bundle.pictures import COPY_FORMATS
from edgenet.errors import InputError
from edgenet.fabric.wire.messages import Verdict
from edgenet.fabric.wire.tensors import packed_bytes
from edgenet.formats.files import replacing
from edgenet.model.engine.process import RunFailed
from edgenet.model.engine.runtimes import Processor
from edgenet.model.engine.stages import Engine
from edgenet.model.engine.timings import Timings, recorded_timings, recording_folder


class Record(Struct, frozen=True, array_like=True):
    digest: str
    size: int
    # Each exit's verdict, by codec: "raw", and each lossy codec that was needed. uint8 is treated as lossless.
    verdicts: dict[str, list[Verdict | None]] = {}
    # The size of each stage's token in the uint8 codec, which depends on the picture.
    uint8_bytes: list[int] = []
    # By codec, the bytes of the picture resized for the model. `decode_ms` is the time from file to input tensor.
    copy_bytes: dict[str, int] = {}
    decode_ms: float = 0.0
    error: str | None = None


def _no_input(name: str) -> bytes:
    raise InputError(f"there is no input {name}")


class Recording:
    def __init__(self, bundle: Bundle, read: Callable[[str], bytes] = _no_input) -> None:
        """`read` gives an input by its name."""
        self.bundle, self._read, self._path = bundle, read, recording_folder(bundle) / "records.json"
        self._has_unsaved = False
        self._adopted: dict[str, Record] = {}
        self._has_decoded = False

    @cached_property
    def _known(self) -> dict[str, Record]:
        return {one.digest: one for one in self._stored()}

    def _stored(self) -> list[Record]:
        return msgspec.json.decode(self._path.read_bytes(), type=list[Record]) if self._path.exists() else []

    @cached_property
    def engine(self) -> Engine:
        return Engine(self.bundle, Processor(["cpu"], threads=1))

    @cached_property
    def timings(self) -> Timings:
        return recorded_timings(self.bundle)

    def adopt(self, records: Iterable[Record]) -> None:
        """Adopts an earlier run's records. They take precedence over this machine's, and are not saved to its cache."""
        self._adopted = {one.digest: one for one in records}

    def records(self, names: Iterable[str]) -> dict[str, Record]:
        try:
            return {
                name: self.record(name) for name in track(list(dict.fromkeys(names)), "Recording the model's answers")
            }
        finally:
            self.save()

    def record(self, name: str) -> Record:
        try:
            digest = hashlib.sha256(data := self._read(name)).hexdigest()[:24]
            if digest in self._adopted:
                return self._adopted[digest]
            self._known[digest] = self._known.get(digest) or self._record(digest, data)
        except (InputError, RunFailed) as error:
            return Record("", 0, error=str(error))
        return self._known[digest]

    def verdicts(self, name: str, record: Record, codec: str) -> list[Verdict | None]:
        """Returns each exit's verdict after the picture, or its first token, has gone through `codec`."""
        if codec not in record.verdicts:
            engine, data = self.engine, self._read(name)
            is_copy = codec in COPY_FORMATS
            tensors = engine.unpack(0, engine.pack_input(data, codec)) if is_copy else engine.prepare(data)
            walked = engine.walk(data, tensors, "raw" if is_copy else codec)
            record.verdicts[codec] = [verdict for _, verdict in walked]
            self._has_unsaved = True
        return record.verdicts[codec]

    def save(self) -> None:
        """Saves the records, merged with any that other simulations have saved in the meantime."""
        if not self._has_unsaved:
            return
        with self._path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            merged = {one.digest: one for one in self._stored()}
            for digest, record in self._known.items():
                merged.setdefault(digest, record).verdicts.update(record.verdicts)
            with replacing(self._path) as draft:
                draft.write_bytes(msgspec.json.encode(list(merged.values())))
        self._has_unsaved = False

    def _record(self, digest: str, data: bytes) -> Record:
        engine, preprocess = self.engine, self.bundle.manifest.preprocess
        if not self._has_decoded:
            # Warm up, so that the first picture's time does not include loading the decoder.
            engine.prepare(data)
            self._has_decoded = True
        # Use the thread's CPU time, which other processes do not affect.
        started_s = time.thread_time()
        tensors = engine.prepare(data)
        decode_ms = round(1000 * (time.thread_time() - started_s), 2)
        tokens, verdicts = zip(*engine.walk(data, tensors), strict=True)
        packed = [engine.pack(stage, token, "uint8") for stage, token in enumerate(tokens[:-1], 1)]
        sizes = [0, *(packed_bytes(one) for one in packed)]
        copies = {
            one: len(engine.pack_input(data, one)[0].data) for one in COPY_FORMATS if preprocess and is_picture(data)
        }
        self._has_unsaved = True
        return Record(digest, len(data), {"raw": list(verdicts)}, sizes, copies, decode_ms)
