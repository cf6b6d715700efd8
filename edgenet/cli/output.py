"""What commands print. Reports go to standard output; progress, warnings and errors to standard error."""

import contextlib
import json
import logging
import sys
from collections.abc import Mapping
from datetime import datetime, timezone

from edgenet.formats.files import json_text

# Escapes for control characters, so that text from a file or from the network cannot control the terminal.
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if code != 10}


def plain(text: str) -> str:
    return text.translate(_CONTROLS).encode(errors="backslashreplace").decode()


def complain(text: str) -> None:
    with contextlib.suppress(OSError):  # An agent may outlive the terminal that started it.
        print(plain(text), file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json_text(value), end="", flush=True)


def print_facts(title: str, facts: Mapping[str, str]) -> None:
    width = max(map(len, facts), default=0)
    print(plain("\n".join([title, *(f"  {key:<{width}}  {value}" for key, value in facts.items())])), flush=True)


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain(("Warning: " if record.levelno == logging.WARNING else "") + self.format(record))


class _JsonLines(logging.Handler):
    def __init__(self, node: str) -> None:
        super().__init__()
        self._node = node

    def emit(self, record: logging.LogRecord) -> None:
        line = {
            "time": datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "node": self._node,
            "part": record.module,
            "message": self.format(record).removeprefix(f"{self._node}: "),
        }
        complain(json.dumps(line))


def log_as_json(node: str) -> None:
    logging.getLogger("edgenet").handlers = [_JsonLines(node)]


def log_to_terminal() -> None:
    log = logging.getLogger("edgenet")
    log.handlers = [_Terminal()]
    log.propagate = False
    log.setLevel(logging.INFO)
