"""One model as a node serves it. A node has one of these, and more only while it changes models."""

import math
from dataclasses import dataclass, field

from edgenet.agent.workers.inference import Inference
from edgenet.bundle.manifest import Bundle
from edgenet.clock import Alarms
from edgenet.core.state_machine import Core
from edgenet.topology.fleet import Topology


@dataclass(eq=False)
class Service:
    # Without the settings of an operator's run.
    own: Topology
    bundle: Bundle
    inference: Inference
    core: Core
    timer: Alarms = field(default_factory=Alarms)
    follows: tuple[str, ...] = ()
    # When it was given notice, and when it last had work since.
    dismissed_ms: float = math.inf
    busy_ms: float = -math.inf
    is_draining: bool = False

    def stop(self) -> None:
        self.inference.stop()
        self.timer.stop()
