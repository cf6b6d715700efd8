"""Gives each idle worker its next piece of work: an input to decode, a token to pack, an audit or a stage."""

from collections.abc import Callable, Sequence

from edgenet.fabric.core import events as ev
from edgenet.fabric.core.context import Context
from edgenet.fabric.core.execution.pipeline import Pipeline
from edgenet.fabric.core.execution.queues import Job
from edgenet.fabric.core.models import Models
from edgenet.fabric.core.peers.outbox import Outbox
from edgenet.fabric.core.scheduling.audits import Audits
from edgenet.fabric.wire.results import Reason


class Assignment:
    def __init__(self, context: Context, models: Models, pipeline: Pipeline, outbox: Outbox) -> None:
        self._me, self._workers, self._emit = context.me, context.workers, context.emit
        self._inputs, self._outputs = context.inputs, context.outputs
        self._models, self._pipeline, self._outbox = models, pipeline, outbox
        # The audits for which a worker is running a stage now. They may belong to an earlier policy.
        self._auditing: Audits | None = None

    def assign(self, now_ms: float) -> None:
        workers = self._workers
        if not (self._inputs or self._outputs or self._models.current.audits):
            return
        while workers.idle_decoders and (self._pack_input(workers.idle_decoders[-1], now_ms) or self._decode(now_ms)):
            pass
        while workers.idle and ((self._outputs and self._pack(now_ms)) or self._run(now_ms)):
            pass

    def end_audit(self, outcome: ev.Outcome | None) -> None:
        audits, self._auditing = self._auditing, None
        assert audits is not None, "work with no job is an audit"
        for instruction in audits.end(outcome, is_idle=not self._inputs):
            self._emit(instruction)

    def _pack_input(self, worker: int, now_ms: float) -> bool:
        """Starts packing an input. No model is needed, so a decoder or a worker whose process is down can do this."""
        if job := next((job for job in self._outputs if not (job.size or job.is_busy or job.stage)), None):
            self._start(worker, "pack", [job], now_ms)
        return job is not None

    def _pack(self, now_ms: float) -> bool:
        for job in self._outputs:
            if not (job.size or job.is_busy) and (job.stage or not self._me.decoders):
                idle = self._workers.idle_for(job.model) if job.stage else self._workers.idle
                if idle:
                    self._start(idle[-1], "pack", [job], now_ms)
                    return True
        return False

    def _decode(self, now_ms: float) -> bool:
        """Decodes no more than the workers can use, because a tensor takes memory and its request may expire."""
        costs = self._models.current.costs
        most = costs.workers * (1 + max(costs.batches[0], default=1))
        if sum(job.prepared is not None and not job.is_busy for job in self._inputs) >= most:
            return False
        if job := self._next("prepare", lambda job: not job.is_busy and self._needs_decoder(job), now_ms):
            self._start(self._workers.idle_decoders[-1], "prepare", [job], now_ms)
        return job is not None

    def _needs_decoder(self, job: Job) -> bool:
        return job.is_for_decoder and job.prepared is None and self._me.decoders > 0

    def _run(self, now_ms: float) -> bool:
        # Rather than stand idle, take back a token that no peer has room for.
        if self._outputs and all(job.is_busy for job in self._inputs):
            for waiting in self._outputs:
                if waiting.size and waiting.stage in self._models[waiting.model].stages and self._has_worker(waiting):
                    self._outbox.take_back(waiting)
                    self.assign(now_ms)
                    return False
        if self._audit(now_ms):
            return True
        if not (job := self._next("run", self._is_ready, now_ms)):
            return False
        idle, batch = self._workers.idle_for(job.model), [job]
        # Batch only if one worker is idle, because two workers in parallel finish sooner than one batch.
        if len(idle) == 1 and len(self._inputs) > 1:
            batch = self._models[job.model].dispatcher.batch(job, filter(self._is_ready, self._inputs), now_ms)
        self._start(idle[-1], "run", batch, now_ms)
        return True

    def _has_worker(self, job: Job) -> bool:
        return bool(self._workers.idle_for(job.token.model))

    def _is_ready(self, job: Job) -> bool:
        """Whether the job can start. If the next stage is held elsewhere, the output queue must have room."""
        if job.is_busy or self._needs_decoder(job) or not self._has_worker(job):
            return False
        model, following = self._models[job.token.model], job.token.stage + 1
        # A peer answers the origin at the end of a cascade's first model.
        goes_home = following in model.topology.model_starts and job.token.origin != self._me.node
        is_last = following == model.stage_count or goes_home
        return is_last or following in model.stages or self._outputs.has_room_for(model.id, following)

    def _audit(self, now_ms: float) -> bool:
        model = self._models.current
        if not model.audits or self._auditing or not (idle := self._workers.idle_for(model.id)):
            return False
        if step := model.audits.start(is_idle=not self._inputs):
            (stage, handle), self._auditing = step, model.audits
            self._workers.start(idle[-1], model.id, "run", stage, (handle,), (), model.costs.stage_ms[stage], now_ms)
        return step is not None

    def _next(self, operation: ev.Operation, can_start: Callable[[Job], bool], now_ms: float) -> Job | None:
        """Returns the next job to start, and drops the stale or late jobs that come before it."""
        while job := self._models.current.dispatcher.next_of(filter(can_start, self._inputs), operation):
            if self._pipeline.discard_if_stale(job, now_ms):
                continue
            if not self._models[job.model].dispatcher.is_too_late(job, now_ms):
                return job
            self._pipeline.give_up(job, Reason.DEADLINE, now_ms)
        return None

    def _start(self, worker: int, operation: ev.Operation, jobs: Sequence[Job], now_ms: float) -> None:
        model, stage = jobs[0].token.model, jobs[0].token.stage
        codec = jobs[0].codec if operation == "pack" else ""
        handles, usual_ms = tuple([job.handle for job in jobs]), len(jobs) * self._models[model].costs.stage_ms[stage]
        self._workers.start(worker, model, operation, stage, handles, jobs, usual_ms, now_ms, codec)
