"""What commands print. Reports go to standard output; progress, warnings and errors to standard error."""

import logging
import sys
from collections.abc import Mapping

import msgspec

# A name in a file or a message from the network must not be able to steer the terminal.
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if code != 10}


def plain(text: str) -> str:
    return text.translate(_CONTROLS).encode(errors="backslashreplace").decode()


def complain(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value)).decode(), flush=True)


def print_facts(title: str, facts: Mapping[str, str]) -> None:
    width = max(map(len, facts), default=0)
    print(plain("\n".join([title, *(f"  {key:<{width}}  {value}" for key, value in facts.items())])), flush=True)


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain(("Warning: " if record.levelno == logging.WARNING else "") + self.format(record))


def log_to_terminal() -> None:
    log = logging.getLogger("edgenet")
    log.handlers = [_Terminal()]
    log.propagate = False
    log.setLevel(logging.INFO)
