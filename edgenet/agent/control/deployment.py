"""Changes a running node's models and policy: loads models beside its current ones, switches, and retires the rest."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from edgenet.agent.control.own_scheduler import own_scheduler
from edgenet.agent.loop import EventLoop
from edgenet.agent.runner import Runners
from edgenet.agent.workers.engines import ModelEngines, processor_of
from edgenet.bundle.manifest import Bundle
from edgenet.errors import EdgenetError
from edgenet.fabric.core import events as ev
from edgenet.fabric.topology.fleet import Topology
from edgenet.fabric.topology.load import with_policy
from edgenet.fabric.topology.stream_models import Fitted

log = logging.getLogger("edgenet")


@dataclass(frozen=True)
class Lineup:
    """All that a node runs: the fleet's model, and the streams' models by name."""

    fleet: Fitted
    named: Mapping[str, Fitted] = field(default_factory=dict)

    @property
    def by_id(self) -> dict[str, Fitted]:
        """The models by id. If a stream's model is also the fleet's model, it runs under the fleet's policy."""
        return {one.bundle.model_id: one for one in (*self.named.values(), self.fleet)}


class Deployment:
    """Once the node has started, only the control thread may change a deployment."""

    def __init__(
        self, core: EventLoop, models: dict[str, ModelEngines], runners: Runners, first: ModelEngines, cores: int
    ) -> None:
        self._core, self._models, self._runners, self._cores = core, models, runners, cores
        self.current = self._models[first.bundle.model_id] = first
        self.lineup = Lineup(Fitted(first.topology, first.bundle))
        self.wants_float = processor_of(first.topology, core.node).wants_float
        self._run_settings: Sequence[str] = ()
        # Called with the new topology before each switch of models with False, and after the switch with True.
        self.on_switch: Callable[[Topology, bool], None] = lambda *_: None

    def prepare(self, lineup: Lineup, is_online: bool = True) -> None:
        """Loads the models as spares, which serve peers until they are adopted or dismissed. Raises if a load fails."""
        before = set(self._models)
        try:
            for one in lineup.by_id.values():
                self._prepare(one.topology, one.bundle, is_online)
        except EdgenetError:
            for id in set(self._models) - before:
                self._core.handle(ev.ModelRetired(id))
            raise

    def _prepare(self, own: Topology, bundle: Bundle, is_online: bool) -> None:
        core, scheduler = self._core, own_scheduler(own)
        with core.lock:  # The lock keeps the core from unloading the model meanwhile.
            if held := self._models.get(bundle.model_id):
                core.handle(ev.ModelAdded(held.loaded, held.topology))
        if held:
            held.time_codecs(own)
            return
        fresh = ModelEngines(own, bundle, core.node, self._cores, self.current.group, is_online)
        for text in fresh.warnings:
            log.warning("%s: %s: %s", core.node, bundle.manifest.name, text)
        with core.lock:
            if not core.stopping.is_set():
                self._models[bundle.model_id] = fresh
                core.handle(ev.ModelAdded(fresh.loaded, own, scheduler))
                return
        raise EdgenetError("it is stopping.")

    def adopt(self, lineup: Lineup) -> None:
        """Sends all new inputs to these prepared models. Inputs that are under way finish on their old model."""
        self.on_switch(lineup.fleet.topology, False)
        for id, one in lineup.by_id.items():
            model, settings = self._models[id], self._run_settings if one is lineup.fleet else ()
            model.topology, model.bundle = one.topology, one.bundle
            try:
                self._tune(
                    model, with_policy(one.topology, one.bundle.manifest, settings) if settings else one.topology
                )
            except EdgenetError:  # The run's settings do not suit this model.
                self._tune(model, one.topology)
        self.current, self.lineup = self._models[lineup.fleet.bundle.model_id], lineup
        named = {name: one.bundle.model_id for name, one in lineup.named.items()}
        self._core.handle(ev.ModelSwitched(self.current.bundle.model_id, named))
        self.on_switch(lineup.fleet.topology, True)
        self.dismiss_spares()

    @property
    def fall_back(self) -> str:
        """Why a model does not run on the wanted provider. Empty if all models do."""
        held = filter(None, map(self._models.get, self.lineup.by_id))
        return " ".join(dict.fromkeys(one.fall_back for one in held if one.fall_back))

    def dismiss_spares(self) -> None:
        for id in list(self._models):
            self._core.handle(ev.ModelRetired(id))

    def retune(self, settings: Sequence[str]) -> None:
        """Applies the settings of an operator's run on top of the node's own."""
        model = self.current
        self._tune(model, with_policy(model.topology, model.bundle.manifest, settings))
        self._run_settings = settings

    def _tune(self, model: ModelEngines, topology: Topology) -> None:
        scheduler = own_scheduler(topology)
        model.tune(topology)
        self._runners.in_order = topology.file.outputs.in_order
        self._core.handle(ev.PolicyChanged(model.loaded, topology, scheduler))
