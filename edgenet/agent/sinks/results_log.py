"""A node's `results_log`: a line of JSON for each result, appended to a file."""

import logging
from pathlib import Path

from edgenet.errors import InputError
from edgenet.files import expanded
from edgenet.topology.fleet import Topology
from edgenet.wire.results import Result, to_json

log = logging.getLogger("edgenet")


class ResultsLog:
    def __init__(self, node: str, path: Path) -> None:
        self._node, self._path = node, path
        self.problem = ""
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._append(b"")
        except OSError as error:
            raise InputError(f"results_log: {path} cannot be written: {error.strerror}.") from None

    def __call__(self, result: Result) -> None:
        """A full disk must not stop the node."""
        try:
            # After a failure, half a line may be in the file.
            self._append(b"\n" * bool(self.problem) + to_json(result) + b"\n")
            self.problem = ""
        except OSError as error:
            before, self.problem = self.problem, f"{self._path} cannot be written: {error.strerror}."
            if not before:
                log.warning("%s: %s Results are missing from it until it can.", self._node, self.problem)

    def _append(self, line: bytes) -> None:
        """Opened each time, so that the file can be rotated or removed at any moment."""
        with self._path.open("ab") as file:
            file.write(line)


def open_results_log(topology: Topology, node: str) -> ResultsLog | None:
    name = topology.file.nodes[node].results_log
    return ResultsLog(node, topology.folder / expanded(name)) if name else None
