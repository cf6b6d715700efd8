"""Changes a running node's model and policy: loads a model beside the current one, switches to it, retires the rest."""

import logging
import threading
from collections.abc import Sequence

from edgenet.agent.control.own_scheduler import own_scheduler
from edgenet.agent.loop import EventLoop
from edgenet.agent.workers.engines import ModelEngines
from edgenet.bundle.manifest import Bundle
from edgenet.core import events as ev
from edgenet.errors import EdgenetError
from edgenet.topology.fleet import Topology
from edgenet.topology.load import with_policy

log = logging.getLogger("edgenet")


class Deployment:
    def __init__(self, loop: EventLoop, first: ModelEngines, cores: int) -> None:
        self._loop, self._models, self._cores = loop, loop.workers.models, cores
        self.current = self._models[first.bundle.model_id] = first
        self._run_settings: Sequence[str] = ()
        # An operator's run and an operator's orders come on different threads.
        self._tuning = threading.Lock()

    def prepare(self, own: Topology, bundle: Bundle) -> None:
        """Has the model serve peers as a spare, until it is adopted or dismissed. Raises if it cannot be run."""
        loop, scheduler = self._loop, own_scheduler(own)
        with loop.lock:
            if held := self._models.get(bundle.model_id):
                loop.handle(ev.ModelAdded(held.loaded, held.topology))
        if held:
            held.time_codecs(own)
            return
        fresh = ModelEngines(own, bundle, loop.node, self._cores, self.current.group, is_online=True)
        for text in fresh.warnings:
            log.warning("%s: %s", loop.node, text)
        with loop.lock:
            if not loop.stopping.is_set():
                self._models[bundle.model_id] = fresh
                loop.handle(ev.ModelAdded(fresh.loaded, own, scheduler))
                return
        raise EdgenetError("it is stopping.")

    def adopt(self, own: Topology, bundle: Bundle) -> None:
        """From now on, inputs go to this prepared model. Those under way finish on the one that they started on."""
        with self._tuning:
            model = self._models[bundle.model_id]
            model.topology, model.bundle = own, bundle
            try:
                self._tune(model, with_policy(own, bundle.manifest, self._run_settings))
            except EdgenetError:  # The run's settings do not suit this model.
                self._tune(model, own)
            self.current = model
            self._loop.handle(ev.ModelSwitched(bundle.model_id))
        self.dismiss_spares()

    def dismiss_spares(self) -> None:
        for id in list(self._models):
            self._loop.handle(ev.ModelRetired(id))

    def retune(self, settings: Sequence[str]) -> None:
        """With the settings of an operator's run, on top of the node's own."""
        with self._tuning:
            model = self.current
            self._tune(model, with_policy(model.topology, model.bundle.manifest, settings))
            self._run_settings = settings

    def _tune(self, model: ModelEngines, topology: Topology) -> None:
        scheduler = own_scheduler(topology)
        model.tune(topology)
        self._loop.delivery.in_order = topology.file.outputs.in_order
        self._loop.handle(ev.PolicyChanged(model.loaded, topology, scheduler))
