"""The `edgenet` command. This file imports little, so that Ctrl-C is handled from the very start."""

import gc
import io
import os
import sys

from edgenet.cli.signals import Interrupts
from edgenet.errors import OUT_OF_THREADS, EdgenetError, is_out_of_threads

INTERRUPTED = 130


def main() -> None:
    interrupts = Interrupts()
    try:
        try:
            _run()
        finally:
            interrupts.close()
            # Finalise the command's garbage now. Freezing saves Python three more walks over all objects at exit.
            gc.collect()
            gc.freeze()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except Exception as error:
        if interrupts.has_caused(error):
            sys.exit(INTERRUPTED)
        if not (text := _in_words(error)):
            raise
        import logging

        logging.getLogger("edgenet").error("%s", text)
        sys.exit(error.exit_status if isinstance(error, EdgenetError) else EdgenetError.exit_status)


def _run() -> None:
    # NumPy would start an idle thread, with buffers of its own, for every core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # Under a service manager, the locale may be plain ASCII.
        sys.stdout.reconfigure(encoding="utf-8")
    from edgenet.cli.commands import app
    from edgenet.cli.output import log_to_terminal

    log_to_terminal()
    app(prog_name="edgenet")


def _in_words(error: Exception) -> str | None:
    """Returns the message for an expected error, or None for an error that must be a bug."""
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}."
    if isinstance(error, MemoryError):
        return "Out of memory."
    if is_out_of_threads(error):
        return OUT_OF_THREADS
    return str(error) if isinstance(error, EdgenetError) else None
