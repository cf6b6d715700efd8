"""The core's one entry point, and the life of a token on this node: queue, stage, exit, and on to the next."""

import dataclasses
import math
import random
from collections import Counter

from msgspec.structs import replace

from edgenet.core import events as ev
from edgenet.core.execution.queues import Job, JobQueue, first_of
from edgenet.core.peers.circuit_breaker import CircuitBreaker
from edgenet.core.peers.exchange import Exchange, Identity, TokenRead
from edgenet.core.peers.outbox import Outbox
from edgenet.core.requests.answer_parts import MAX_OUTPUT_BYTES
from edgenet.core.requests.attempts import Attempts
from edgenet.core.requests.intake import MAX_HELD_BYTES, Intake
from edgenet.core.requests.table import Requests
from edgenet.core.scheduling.adaptation import Adaptation
from edgenet.core.scheduling.audits import Audits
from edgenet.core.scheduling.choices import Choice, Scheduler
from edgenet.core.scheduling.dispatcher import Dispatcher
from edgenet.core.scheduling.thesis import make_scheduler
from edgenet.topology.fleet import Topology
from edgenet.wire import messages
from edgenet.wire.envelopes import BrokerChanged, MessageArrived, Publish
from edgenet.wire.messages import State, Token, Vitals
from edgenet.wire.results import Reason
from edgenet.wire.tensors import WireTensor, as_file, decode

SWEEP_MS = 100.0
# A stage that has taken so long, and so many times its usual time, has hung.
HUNG_MS, HUNG_TIMES = 1000.0, 10
# Beyond the places in the two queues: requests whose tokens are with peers.
MAX_AWAY = 4096
# The weight of the newest stage time in its moving average.
SMOOTHING = 0.1


class Core:
    def __init__(
        self,
        topology: Topology,
        me: Identity,
        chance: random.Random,
        now_ms: float,
        scheduler: Scheduler | None = None,
        elder: "Core | None" = None,
    ) -> None:
        """`scheduler` is the user's own. An `elder` runs another model on this node, and its books are carried on."""
        self._me, self._chance = me, chance
        self._stages = topology.stages(me.node)
        self._stage_ms = list(me.stage_ms)
        self._out: list[ev.Instruction] = []
        self.counts: Counter[str] = elder.counts if elder else Counter()
        self.inputs, self.outputs = JobQueue(topology.stage_count), JobQueue(topology.stage_count)
        self.requests = Requests(me, self.counts, self._out.append)
        self._intake = Intake(self.requests, self._out.append)
        feedback = (self.counts, self._out.append, lambda name: self._attempts.on_peer_lost(name), self._backlog_ms)
        self.exchange: Exchange = Exchange(topology, me, self.inputs, *feedback, chance, now_ms)
        self._attempts: Attempts = Attempts(self.requests, self.exchange.peers, self.counts)
        if elder:
            self.requests.numbers = elder.requests.numbers
            self.exchange.duplicate_name.started_ms = elder.exchange.duplicate_name.started_ms
        self._tune(topology, scheduler)
        # The engine works either on a job or for these audits.
        self._auditing: Audits | None = None
        self._running: Job | None = None
        self._hung_ms, self._own_trust = math.inf, CircuitBreaker()
        self._sequence = 0
        self._told = ev.GossipDue(Vitals())
        self._sweep_ms = now_ms
        self._timer_ms = math.inf
        self._stopped = False

    def _tune(self, topology: Topology, scheduler: Scheduler | None) -> None:
        """Makes afresh all that follows from the policy. Tokens and requests stay where they are."""
        self._topology, rules, peers = topology, topology.policy.queue, self.exchange.peers
        self._max_open = rules.input_queue_size + rules.output_queue_size + MAX_AWAY
        self.inputs.size, self.outputs.size = rules.input_queue_size, rules.output_queue_size
        self.requests.tune(topology)
        self.exchange.tune(topology)
        self.adaptation = Adaptation(topology)
        self._scheduler = make_scheduler(topology.policy, self._chance)
        self._dispatcher: Dispatcher | None = None
        if topology.schedules_by_time:
            self._dispatcher = Dispatcher(topology, self._me, self._stage_ms, self.inputs, peers, scheduler)
        books = (self._stages, self.inputs, self.outputs, self.exchange, self.requests)
        self._outbox = Outbox(*books, self._scheduler, self._dispatcher, self.counts, self._abandon)
        agreement = self._dispatcher and self._dispatcher.agreement
        self._audits = Audits(agreement, topology.stage_count) if agreement else None

    def handle(self, event: ev.Event, now_ms: float) -> list[ev.Instruction]:
        # First, so that no answer counts as on time because the timer was late.
        self.requests.expire(now_ms)
        if isinstance(event, ev.InputArrived):
            if self._intake.admits(event, self._obstacle(now_ms), now_ms):
                self._admit(event, now_ms)
        elif not self._stopped:
            self._on_event(event, now_ms)
        if not self._stopped:
            self._advance(now_ms)
        instructions = self._out.copy()
        self._out.clear()
        return instructions

    def _on_event(self, event: ev.Event, now_ms: float) -> None:
        match event:
            case ev.StageFinished() | ev.WorkFailed() if self._auditing:
                self._out += self._auditing.end(event, is_idle=not self.inputs)
                self._auditing = None
            case ev.StageFinished():
                self._on_stage_finished(event, now_ms)
            case ev.TensorsPacked(tensors, decode_ms):
                job = self._take_running()
                job.hold_packed(tensors)
                if self._dispatcher:
                    self._dispatcher.packed(job, decode_ms, now_ms)
            case ev.WorkFailed():
                self._on_work_failed(event, now_ms)
            case MessageArrived():
                received = self.exchange.receive(event, now_ms)
                if isinstance(received, TokenRead):
                    self._on_token(received, event.broker, now_ms)
                elif received:
                    self._attempts.on_answer(received.answer, received.outputs, now_ms)
            case BrokerChanged(broker, connected):
                self.exchange.duplicate_name.broker_changed(broker, connected, now_ms)
                self._gossip(now_ms) if connected else self.exchange.broker_lost(broker)
            case ev.GossipDue():
                self._told = event
                self.counts |= Counter(event.counts)
                self._gossip(now_ms)
            case ev.PolicyChanged(topology, codecs, scheduler):
                self._me = dataclasses.replace(self._me, codecs=codecs)
                self._tune(topology, scheduler)
                self._gossip(now_ms)
            case ev.TimerFired():
                self._on_timer(now_ms)
            case ev.Draining():
                self._intake.is_closed = True
                self._gossip(now_ms)
            case ev.Stopping():
                self._stopped = True
                self._intake.stop(now_ms)

    @property
    def is_idle(self) -> bool:
        return not (self.inputs or self.outputs or self.requests or self._intake.first)

    # Inputs

    def _obstacle(self, now_ms: float) -> Reason | None:
        if now_ms < self.adaptation.next_input_ms:
            return Reason.PACED
        is_over_limit = len(self.requests) >= self._max_open or self.requests.held_bytes >= MAX_HELD_BYTES
        if (self.inputs.full and not self._dispatcher) or self._attempts.returned or is_over_limit:
            return Reason.QUEUE_FULL
        return None

    def _first_job(self, data: object, number: int, expires_ms: float) -> Job:
        me, floor = self._me, self._audits.agreement.floor if self._audits else 0.0
        token = Token(
            origin=me.node, boot=me.boot, request=number, attempt=0, model=me.model, stage=0, remaining_ms=0.0
        )
        return Job(replace(token, floor=floor), expires_ms, data)

    def _can_take_waiting(self, now_ms: float) -> bool:
        if not (first := self._intake.first) or self._obstacle(now_ms):
            return False
        is_live = bool(self._intake.frames)
        if not self._dispatcher:
            return not is_live or len(self.requests) < 2 * (1 + len(self.exchange.peers.hops(1)))
        job = self._first_job(first.data, 0, (first.scheduled_ms or now_ms) + self.requests.life_ms)
        # Estimates lag when thresholds move, so a request that is running late also holds frames back.
        may_press = is_live and self.requests.next_expiry_ms - now_ms > self.requests.life_ms / 5
        is_first = not len(self.requests) and not self.inputs.full
        return is_first or self._dispatcher.has_room(job, self.outputs, now_ms, may_press)

    def _admit(self, arrival: ev.InputArrived, now_ms: float) -> None:
        request = self.requests.open(arrival, now_ms)
        job = self._first_job(arrival.data, request.number, request.expires_ms)
        job.token = replace(job.token, is_scheduled=arrival.scheduled_ms is not None)
        if self._audits:
            self._audits.offer(arrival.data)
        if self._dispatcher:
            self._follow(job, self._dispatcher.place(job, None, self.outputs, now_ms), now_ms)
        else:
            self.inputs.add(job)
        self.adaptation.input_taken(now_ms)

    def _follow(self, job: Job, place: Choice | Reason | None, now_ms: float) -> None:
        """Does with a job as the dispatcher has decided."""
        if place is None:
            self._answer(job.token, None, now_ms)
        elif isinstance(place, Reason):
            self._abandon(job.token, place, now_ms)
        elif place.codec is None:
            self.inputs.add(job)
        else:
            job.target, job.codec = place.node, place.codec
            if job.stage == 0 and job.codec == "raw" and isinstance(job.data, bytes):
                job.hold_packed((as_file(job.data),))
            self.outputs.add(job)

    # Tokens

    def _on_token(self, read: TokenRead, broker: int, now_ms: float) -> None:
        token = read.token
        job = Job(token, now_ms + token.remaining_ms, sender=read.sender, held_bytes=read.size)
        refusal = None
        if token.model != self._me.model:
            refusal = "other_model"
        elif token.stage not in self._stages or (token.stage == 0 and not self._topology.policy.share_inputs):
            refusal = Reason.NO_ROUTE.value
        elif not self.inputs.has_room_for(token.stage):
            refusal = Reason.QUEUE_FULL.value
        request = self.requests.of(token)
        if refusal or not self.requests.wants(job, now_ms):
            self.exchange.readers.release(read.sender, read.size)
            self.counts[f"refused_{refusal}" if refusal else "stale_token"] += 1
            if refusal and request:
                self._attempts.on_refusal(request, token.attempt, refusal, now_ms)
            elif refusal and token.origin != self._me.node:
                self.exchange.send_answer(token, refusal)
        else:
            self.counts["tokens_in"] += 1
            self.adaptation.work_came(now_ms)
            self.inputs.add(job)
            if request:
                request.saw(token.best, token.path)
                self._attempts.on_return(request, now_ms)
                request.checkpoint = None
        self.exchange.grant(read.sender, broker)

    def _take_running(self) -> Job:
        job, self._running, self._hung_ms = self._running, None, math.inf
        assert job is not None, "the engine reported work that it was not given"
        return job

    def _dequeue(self, job: Job) -> None:
        (self.inputs if job in self.inputs else self.outputs).remove(job)
        if job.held_bytes:
            self.exchange.readers.release(job.sender, job.held_bytes)
            self.exchange.grant(job.sender)

    def _on_work_failed(self, failure: ev.WorkFailed, now_ms: float) -> None:
        job = self._take_running()
        self._dequeue(job)
        if failure.is_malformed:
            self.counts["malformed"] += 1
        elif failure.reason is Reason.STAGE_FAILED:
            if not self.counts["failed_here"]:
                self._out.append(ev.Tell(f"Stage {job.stage} failed: {failure.detail}", warning=True))
            self.counts["failed_here"] += 1
            was_benched = self._own_trust.is_open(now_ms)
            self._own_trust.failed(now_ms)
            if self._own_trust.is_open(now_ms) and not was_benched:
                self._gossip(now_ms)
        self._abandon(job.token, failure.reason, now_ms, failure.detail)

    def _on_stage_finished(self, finished: ev.StageFinished, now_ms: float) -> None:
        job, dispatcher = self._take_running(), self._dispatcher
        self._dequeue(job)
        stage, verdict = job.stage, finished.verdict
        elapsed_ms = dispatcher.unpacked(job, finished, now_ms) if dispatcher else finished.elapsed_ms
        self._stage_ms[stage] += SMOOTHING * (elapsed_ms - self._stage_ms[stage])
        self.counts["stages_run"] += 1
        self._own_trust.worked()
        if self._audits and dispatcher:
            self._audits.worked(elapsed_ms + finished.decode_ms, dispatcher.pressure >= 1)
        best, path = verdict or job.token.best, (*job.token.path, self._me.node)
        token = replace(job.token, stage=stage + 1, best=best, path=path, tensors=())
        following = Job(token, job.expires_ms, finished.data, codec=self._topology.codec)
        request, queued = self.requests.of(token), len(self.inputs)
        if request:
            request.saw(best, path)
        if token.stage == self._topology.stage_count:
            self._answer(token, finished.outputs, now_ms)
        elif verdict and self.adaptation.is_confident(stage, verdict.confidence):
            goes_on = dispatcher and not self.outputs and dispatcher.has_time_for(following, verdict.confidence, now_ms)
            self.inputs.add(following) if goes_on else self._answer(token, None, now_ms)
        elif dispatcher:
            self._follow(
                following,
                dispatcher.place(following, verdict.confidence if verdict else None, self.outputs, now_ms),
                now_ms,
            )
        else:
            # A second attempt stays home if it can: the first showed that the way out is not safe.
            stays = token.stage in self._stages and (
                (request is not None and token.attempt > 0)
                or not self.exchange.peers.hops(token.stage)
                or not self._scheduler.offloads(len(self.inputs), len(self.outputs))
            )
            (self.inputs if stays else self.outputs).add(following)
        if dispatcher:
            dispatcher.ran(job, len(self.inputs) > queued, now_ms)

    def _answer(self, token: Token, outputs: tuple[WireTensor, ...] | None, now_ms: float) -> None:
        if outputs and sum(len(tensor.data) for tensor in outputs) > MAX_OUTPUT_BYTES:
            self._abandon(token, Reason.STAGE_FAILED, now_ms, f"outputs over {MAX_OUTPUT_BYTES >> 20} MiB")
        elif request := self.requests.of(token):
            self.requests.answer(request, token.best, token.path, None if outputs is None else decode(outputs), now_ms)
        elif token.origin != self._me.node:
            self.exchange.send_answer(token, outputs=outputs)

    def _abandon(self, token: Token, reason: Reason, now_ms: float, detail: str | None = None) -> None:
        """This node can take the token no further."""
        if token.origin != self._me.node:
            self.exchange.send_answer(token, reason.value)
        elif (request := self.requests.of(token)) and request.attempt == token.attempt:
            self.requests.close(request, now_ms, reason, detail)

    # Time

    def _on_timer(self, now_ms: float) -> None:
        self._timer_ms = math.inf
        if now_ms >= self.adaptation.due_ms:
            queued = len(self.inputs) + len(self.outputs)
            if self._dispatcher:  # It keeps queues short, so its pressure stands in for their length.
                queued = math.ceil(2 * self._dispatcher.pressure * self._topology.policy.queue.t_queue3)
            self.adaptation.step(queued, now_ms)
        if now_ms < self._sweep_ms:
            return
        self._sweep_ms = now_ms + SWEEP_MS
        self.exchange.sweep(now_ms)
        if self._dispatcher:
            self._dispatcher.forget(now_ms)
        for job in [*self.inputs, *self.outputs]:
            if job is not self._running and not self.requests.wants(job, now_ms):
                self._discard(job)
        self._attempts.sweep(self._topology, now_ms)

    def _discard(self, job: Job) -> None:
        self._dequeue(job)
        self.counts["stale_token"] += 1

    # After every event: move whatever can move.

    def _advance(self, now_ms: float) -> None:
        self._outbox.send(self._running, now_ms)
        if self._attempts.returned:
            self._requeue()
            self._outbox.send(self._running, now_ms)
        if self._intake.frames:
            self._intake.skip_frames(now_ms - self.requests.life_ms / 2)
        while self._can_take_waiting(now_ms):
            arrival = self._intake.take()
            self._out.append(ev.Accept(arrival.ticket))
            self._admit(arrival, now_ms)
            self._outbox.send(self._running, now_ms)
        if self._running is None and self._auditing is None and (self.inputs or self.outputs or self._audits):
            self._start_work(now_ms)
        paced = self._intake.first and now_ms < self.adaptation.next_input_ms
        next_input_ms = self.adaptation.next_input_ms if paced else math.inf
        due_ms = min(self._sweep_ms, self.adaptation.due_ms, self.requests.next_expiry_ms, next_input_ms)
        if due_ms < self._timer_ms:
            self._timer_ms = due_ms
            self._out.append(ev.SetTimer(due_ms))

    def _requeue(self) -> None:
        for job in list(self._attempts.returned):
            queue = self.inputs if job.stage in self._stages else self.outputs
            if not queue.full:
                self._attempts.returned.remove(job)
                queue.add(job)

    def _start_work(self, now_ms: float) -> None:
        if job := next((job for job in self.outputs if not job.size), None):
            self._running = job
            self._out.append(ev.PackTensors(job.stage, job.data, job.codec))
            return
        # Rather than stand idle, take back a token that no peer has room for.
        if not self.inputs and (job := next((job for job in self.outputs if job.stage in self._stages), None)):
            self.outputs.remove(job)
            self.inputs.add(job)
        if self._audits and (audit := self._audits.start(is_idle=not self.inputs)):
            self._auditing = self._audits
            self._out.append(audit)
            return
        dispatcher = self._dispatcher
        while job := (dispatcher.next_of if dispatcher else first_of)(filter(self._can_start, self.inputs)):
            if not self.requests.wants(job, now_ms):
                self._discard(job)
            elif dispatcher and self._topology.deadline_ms and dispatcher.is_too_late(job, now_ms):
                self._dequeue(job)
                self._abandon(job.token, Reason.DEADLINE, now_ms)
            else:
                self._running, self._hung_ms = job, now_ms + max(HUNG_MS, HUNG_TIMES * self._stage_ms[job.stage])
                self._out.append(ev.RunStage(job.stage, job.data, job.token.tensors if job.data is None else ()))
                return

    def _can_start(self, job: Job) -> bool:
        """A stage whose successor is held elsewhere waits until its output would have a place."""
        following = job.stage + 1
        is_last = following == self._topology.stage_count
        return is_last or following in self._stages or self.outputs.has_room_for(following)

    # Gossip

    def _backlog_ms(self) -> float:
        if self._dispatcher:
            return round(self._dispatcher.backlog_ms(), 3)
        return round(sum(n * ms for n, ms in zip(self.inputs.by_stage, self._stage_ms, strict=True)), 3)

    def _gossip(self, now_ms: float) -> None:
        self._sequence += 1
        if self.exchange.duplicate_name.stands_by:  # Only its twin hears this, and tells of it.
            self._out.append(Publish("control", self._me.node, messages.pack(messages.Ping(sent_ms=now_ms))))
        else:
            self._out.append(Publish("state", "", messages.pack_state(self.state(now_ms))))

    def state(self, now_ms: float) -> State:
        me, interval_ms = self._me, self.adaptation.interval_ms
        sizes = [cost.size for costs in me.codecs[1:2] for cost in costs.values()]
        return replace(
            self.exchange.introduction(now_ms),
            draining=self._intake.is_closed,
            ailing=now_ms > self._hung_ms or self._own_trust.is_open(now_ms),
            sequence=self._sequence,
            queued=tuple(self.inputs.by_stage),
            input_queue=len(self.inputs),
            output_queue=len(self.outputs),
            backlog_ms=self._backlog_ms(),
            work_ms=tuple(round(ms, 3) for ms in self._dispatcher.work_ms) if self._dispatcher else (),
            decode_ms=round(self._dispatcher.decoding.usual_ms, 3) if self._dispatcher else 0.0,
            hops_ms=self.exchange.peers.hops_ms(min(sizes)) if sizes else {},
            agreement=self._audits.agreement.measured if self._audits else None,
            stage_ms=tuple(round(ms, 3) for ms in self._stage_ms),
            threshold=round((self._dispatcher or self.adaptation).threshold, 4),
            interval_ms=round(interval_ms, 3) if interval_ms and me.node in self._topology.sources else None,
            vitals=self._told.vitals,
            counts={name: count for name, count in self.counts.items() if count},
            **self._told.fields,
        )
