"""The files that `graph run` writes: a JSON line for each output, and a summary of each node."""

from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from edgenet.fabric.wire.results import to_json
from edgenet.formats.files import make_results_folder, write_json
from edgenet.research.dataflow.nodes import Output, Report


class GraphResults:
    """An earlier run's files in `out` are kept until this run has its first output."""

    def __init__(self, name: str, out: Path | None) -> None:
        self._name, self._out, self._count = name, out, 0
        self._file: BinaryIO | None = None
        if out:
            make_results_folder(out)

    def add(self, output: Output) -> bytes:
        line = to_json(output)
        self._count += 1
        if self._out:
            self._file = self._file or (self._out / "outputs.jsonl").open("wb", buffering=0)
            self._file.write(line + b"\n")
        return line

    def finish(self, reports: Mapping[str, Report], failures: Mapping[str, str]) -> str:
        """Writes summary.json, and returns the summary as text."""
        if self._out and (self._file or any(any(report.firings.values()) for report in reports.values())):
            (self._file or (self._out / "outputs.jsonl").open("wb")).close()
            summary = {"format": 1, "name": self._name, "outputs": self._count, "nodes": reports, "failures": failures}
            write_json(self._out / "summary.json", summary)
        lines = [f"{self._name}: {self._count} outputs"]
        for node, report in sorted(reports.items()):
            counts = "".join(f", {name} {count}" for name, count in list(report.counts.items())[:12])
            lines.append(f"  {node}: {max(report.firings.values())} iterations in {report.duration_s:.2f} s{counts}")
        return "\n".join(lines)
