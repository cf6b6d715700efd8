"""Loads a user's own scheduler. Its name comes only from this node's file or command line, never from the network."""

import importlib
import sys
from typing import Any

from edgenet.core.scheduling.choices import Scheduler
from edgenet.errors import InputError
from edgenet.topology.fleet import Topology


def own_scheduler(topology: Topology) -> Scheduler | None:
    """None for one of edgenet's. The module may also lie beside the topology file."""
    module, colon, name = topology.policy.scheduler.partition(":")
    if not colon:
        return None
    if (folder := str(topology.folder)) not in sys.path:
        sys.path.append(folder)
    try:
        scheduler: Any = getattr(importlib.import_module(module), name)()
    except (Exception, SystemExit) as error:
        raise InputError(
            f"policy.scheduler: {module}:{name} cannot be made: {type(error).__name__}: {error}."
        ) from None
    if not callable(getattr(scheduler, "choose", None)):
        raise InputError(f"policy.scheduler: {module}:{name} has no method choose(step, choices).")
    return scheduler  # type: ignore[no-any-return]
