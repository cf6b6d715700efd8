"""An earlier run, read from its summary, so that the simulator can repeat it."""

import copy
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from edgenet.bundle.manifest import MANIFEST, Bundle, bundle_folder
from edgenet.errors import InputError
from edgenet.fabric.topology.fleet import Topology
from edgenet.fabric.topology.load import source_of
from edgenet.fabric.wire.experiments import Feed
from edgenet.formats.files import expanded, read_text, require_format
from edgenet.research.lab.reports.provenance import RECORDING, Provenance
from edgenet.research.lab.reports.summary import Summary
from edgenet.research.lab.simulator.recording import Record

MAX_SUMMARY_BYTES, MAX_RECORDING_BYTES = 64 << 20, 2 << 30

log = logging.getLogger("edgenet")


@dataclass(frozen=True)
class EarlierRun:
    path: Path
    summary: Summary
    provenance: Provenance
    feed: Feed

    @classmethod
    def read(cls, path: Path) -> "EarlierRun":
        try:
            table = msgspec.json.decode(read_text(path, MAX_SUMMARY_BYTES), type=dict[str, object])
            require_format(path, table.get("format"))
            summary = msgspec.convert(table, Summary, str_keys=True)
            feed = msgspec.convert(summary.feed, Feed)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(f"{path}: is not the summary.json of a run: {error}.") from None
        if not summary.provenance:
            raise InputError(f"{path}: is from a release that did not record all that a repeat needs.")
        return cls(path, summary, summary.provenance, feed)

    def records(self) -> list[Record]:
        """Returns the recorded answers beside the summary. Empty if that file is missing or is for another model."""
        if not (path := self.path.with_name(RECORDING)).exists():
            return []
        try:
            model, records = msgspec.json.decode(read_text(path, MAX_RECORDING_BYTES), type=tuple[str, list[Record]])
        except msgspec.DecodeError as error:
            raise InputError(f"{path}: is damaged: {error}. Remove it, and the model is run again.") from None
        return records if model == self.summary.model else []

    def load(self, name: str, settings: Sequence[str]) -> tuple[Topology, Bundle]:
        """Loads the run's topology and bundle. Paths start from the topology's folder, or else the current folder."""
        if Path(name) != self.path:
            raise InputError(f"--sweep topology: {self.path} has a topology of its own.")
        title, keys = self.provenance.topology, self.provenance.keys
        folder = expanded(title).parent
        is_there = (bundle_folder(str(keys.get("model", "demo")), folder) / MANIFEST).exists()
        source = source_of(copy.deepcopy(keys), title, folder if is_there else Path(), settings)
        try:
            bundle = source.open_model()
        except InputError as error:
            raise InputError(f"{error} Give the run's bundle with --set model=FOLDER.") from None
        if bundle.model_id != self.summary.model:
            raise InputError(f"{self.path}: is a run of model {self.summary.model}, but this is {bundle.model_id}.")
        if (timings := self.provenance.timings) and not timings.fits(bundle.stage_count):
            raise InputError(f"{self.path}: is damaged: its timings do not fit the model's stages.")
        return source.fitted(bundle.manifest), bundle

    def compare(self, summary: Summary) -> None:
        """Logs whether the repeat gave the same results, and the likely cause if it did not."""
        now = summary.provenance
        if not (now and self.provenance.results_sha256 and summary.complete):
            return
        if now.results_sha256 == self.provenance.results_sha256:
            log.info("The results are those of %s, line for line.", self.path)
        else:
            cause = next(self._differences(summary, now), "this CPU rounds the model's answers differently")
            log.warning("The results differ from those of %s: %s.", self.path, cause)

    def _differences(self, summary: Summary, now: Provenance) -> Iterator[str]:
        if now.keys | {"model": ""} != self.provenance.keys | {"model": ""} or summary.seed != self.summary.seed:
            yield "the settings or the seed are not the same"
        if now.inputs_sha256 != self.provenance.inputs_sha256:
            yield "the inputs or their times are not the same"
        for name in ("edgenet", "python"):
            if (before := self.summary.versions.get(name)) != summary.versions[name]:
                yield f"it ran on {name} {before}"
        if ":" in summary.settings["policy"]["scheduler"]:
            yield "the scheduler has changed, or it reads a clock"
