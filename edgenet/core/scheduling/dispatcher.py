"""The mechanism under a scheduler that goes by time: estimates each choice, and orders this node's own work."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from edgenet.core.events import StageFinished
from edgenet.core.execution.queues import Job, JobQueue
from edgenet.core.peers.exchange import Identity
from edgenet.core.peers.table import Peer, PeerTable
from edgenet.core.scheduling.agreement import Agreement
from edgenet.core.scheduling.choices import Choice, Scheduler, Step
from edgenet.core.scheduling.deadline import DeadlineScheduler
from edgenet.core.scheduling.decoding import Decoding
from edgenet.errors import InputError
from edgenet.topology.fleet import Topology
from edgenet.wire.results import Reason
from edgenet.wire.tensors import CodecCost

# The weight of the newest observation in a moving average.
SMOOTHING = 0.02
# What a stage may take beyond its estimate, as a share of it; and what a token costs a node besides its tensors.
SLACK = 0.15
HANDLING_MS = 0.3
# After so long unused, a stage's time falls back to what it was at warm-up.
STALE_MS = 2000.0
OVERDUE_MS = 100.0
# Live frames are taken up to a wait of about a third of the deadline, which is halfway down the thresholds' table.
LIVE_PRESSURE = 0.9
# An overload is more than a burst once the pressure has stayed above this for so long.
CALM_PRESSURE, BURST_MS = 0.75, 2000.0
# A node whose queue has lately been so long is between two bursts, and not idle.
BUSY_QUEUE = 3
# The most waiting inputs that count against a source for running a later stage itself.
HELD_UP = 2
FREE = CodecCost(0, 0, 0)


class Dispatcher:
    def __init__(
        self,
        topology: Topology,
        me: Identity,
        stage_ms: list[float],
        inputs: JobQueue,
        peers: PeerTable,
        scheduler: Scheduler | None,
    ) -> None:
        """`stage_ms` is the core's own list, which it keeps up to date."""
        self._topology, self._me, self._stage_ms = topology, me, stage_ms
        self._inputs, self._peers = inputs, peers
        self._held, self._queue_size = topology.stages(me.node), topology.policy.queue.input_queue_size
        own = [stage for stage in self._held if topology.placed(stage, me.node) in (None, me.node)]
        self._first_away = min(set(range(topology.stage_count)).difference(own), default=None)
        self._own = DeadlineScheduler(topology)
        self._scheduler = scheduler or self._own
        wanted = topology.policy.min_agreement if me.node in topology.sources else None
        self.agreement = Agreement(self._own.table, wanted) if wanted else None
        self._codecs = [dict(costs) for costs in me.codecs] + [{}] * topology.stage_count
        self.decoding = Decoding(self._codecs[0], is_loss_allowed=topology.chooses_codec and not scheduler)
        # For each stage, how often a token goes on here after it, and so the work that one at that stage still means.
        self._goes_on = [0.5 * (stage + 1 in self._held) for stage in range(topology.stage_count)]
        self.work_ms = [0.0] * topology.stage_count
        self._ran_ms = [-math.inf] * topology.stage_count
        self._served_ms: dict[str, float] = {}
        self._uplink_free_ms = self._calm_ms = self._busy_ms = self._sent_ms = -math.inf
        self._refresh()

    # Learning

    def ran(self, job: Job, stayed: bool, now_ms: float) -> None:
        self._ran_ms[job.stage] = now_ms
        if len(self._inputs) >= BUSY_QUEUE:
            self._busy_ms = now_ms
        self._goes_on[job.stage] += SMOOTHING * (stayed - self._goes_on[job.stage])
        self._refresh()

    def forget(self, now_ms: float) -> None:
        """One long pause must not make a stage look too slow for good: nothing would ever run it and find out."""
        for stage, warm_ms in enumerate(self._me.stage_ms):
            if now_ms - self._ran_ms[stage] > STALE_MS and self._stage_ms[stage] > warm_ms:
                self._stage_ms[stage] += 0.1 * (warm_ms - self._stage_ms[stage])
        self.decoding.forget(now_ms - STALE_MS)
        # Nor must a bad spell of the network leave a link booked for tokens that have long since arrived or been lost.
        for peer in self._peers:
            if not peer.writer.unconfirmed:
                peer.all_arrived(now_ms)
        if not any(peer.writer.unconfirmed for peer in self._peers):
            self._uplink_free_ms = min(self._uplink_free_ms, now_ms)
        self._refresh()

    def _refresh(self) -> None:
        onward_ms = 0.0
        for stage in reversed(range(len(self.work_ms))):
            onward_ms = self.work_ms[stage] = self._stage_ms[stage] + self._goes_on[stage] * onward_ms

    def unpacked(self, job: Job, finished: StageFinished, now_ms: float) -> float:
        """Returns the time of the stage alone."""
        if job.stage:
            return max(0.0, finished.elapsed_ms - self.unpack_ms(job))
        self.decoding.took(job, finished.decode_ms, now_ms)
        return finished.elapsed_ms - finished.decode_ms

    def packed(self, job: Job, decode_ms: float, now_ms: float) -> None:
        if job.stage == 0:
            self.decoding.took(job, decode_ms, now_ms)
        if cost := self._codecs[job.stage].get(job.codec):
            self._codecs[job.stage][job.codec] = replace(cost, size=cost.size + 0.2 * (job.size - cost.size))

    def sent(self, job: Job, peer: Peer, now_ms: float) -> float:
        """Returns when it should arrive."""
        size, self._sent_ms = job.size, now_ms
        self._uplink_free_ms = max(now_ms, self._uplink_free_ms) + size * self._uplink_ms_per_byte()
        peer.link_free_ms = max(now_ms, peer.link_free_ms) + size * peer.ms_per_byte / 2
        arrival_ms = max(peer.link_free_ms, self._uplink_free_ms, now_ms + size * peer.ms_per_byte) + peer.latency_ms
        peer.expect(arrival_ms, self._work_at(peer, job.stage, self._cost(job)))
        return arrival_ms

    def overdue_ms(self, job: Job, peer: Peer, now_ms: float) -> float:
        """When a token that was just sent is better taken for lost, so that a second attempt can meet the deadline."""
        if not self._topology.deadline_ms:
            return math.inf
        rest = range(job.stage, len(self._stage_ms))
        if all(stage in peer.state.stages for stage in rest):
            return now_ms + OVERDUE_MS + 2 * (peer.backlog_ms(now_ms) + sum(peer.state.stage_ms[job.stage :]))
        # It goes on by a way that this node does not know: allow for the slowest holders, and half the time at least.
        times = [self._stage_ms, *(one.state.stage_ms for one in self._peers)]
        work_ms = sum(max(_at(stage_ms, stage) for stage_ms in times) for stage in rest)
        backlog_ms = max((one.backlog_ms(now_ms) for one in self._peers), default=0.0)
        return now_ms + max(OVERDUE_MS + 2 * (backlog_ms + work_ms), (job.expires_ms - now_ms) / 2)

    def _uplink_ms_per_byte(self) -> float:
        """A hop crosses this node's link and the peer's, so its own takes at most half of the quickest hop's time."""
        return min((peer.ms_per_byte for peer in self._peers if peer.round_trips), default=0.0) / 2

    # This node's queue

    def unpack_ms(self, job: Job) -> float:
        if job.stage == 0:
            return self.decoding.ms(job)
        is_packed = job.data is None and job.token.tensors
        return self._codecs[job.stage].get(job.token.tensors[0].codec, FREE).unpack_ms if is_packed else 0.0

    def backlog_ms(self, origin: str | None = None) -> float:
        """All of it; or as much as a new job from that origin would wait for, given that origins take turns."""
        by_origin: dict[str, float] = {}
        for job in self._inputs:
            by_origin[job.token.origin] = (
                by_origin.get(job.token.origin, 0.0) + self.work_ms[job.stage] + self.unpack_ms(job)
            )
        turn_ms = math.inf if origin is None else by_origin.get(origin, 0.0) + self.work_ms[0]
        return sum(min(ms, turn_ms) for ms in by_origin.values())

    def next_of(self, jobs: Iterable[Job]) -> Job | None:
        """The origin that has had least of this node's time, and of its jobs, the one that is due first."""
        first: dict[str, Job] = {}
        for job in jobs:
            if job.token.origin not in first or job.expires_ms < first[job.token.origin].expires_ms:
                first[job.token.origin] = job
        if len(first) == 1:
            self._served_ms.clear()
            return first.popitem()[1]
        # One that was away saves nothing up.
        least_ms = min((self._served_ms[origin] for origin in first if origin in self._served_ms), default=0.0)
        self._served_ms = {origin: self._served_ms.get(origin, least_ms) for origin in first}
        if not first:
            return None
        job = min(first.values(), key=lambda job: (self._served_ms[job.token.origin], job.expires_ms))
        self._served_ms[job.token.origin] += self._stage_ms[job.stage]
        return job

    def is_too_late(self, job: Job, now_ms: float) -> bool:
        needs_ms = self._stage_ms[job.stage]
        if job.stage == 0 and job.token.floor:
            # Better shed than cut short under the floor. Audits may take every other turn.
            needs_ms = max(needs_ms, min(2 * sum(self._stage_ms), self._topology.deadline_ms / 2))
        return now_ms + needs_ms + self.unpack_ms(job) + self._home_ms(job) > job.expires_ms

    def _home_ms(self, job: Job) -> float:
        """A whole round trip, to be safe: an answer that is just too late has cost its compute for nothing."""
        origin = self._peers.get(job.token.origin)
        if origin is None and job.token.origin != self._me.node:  # It is not followed, so it counts as the farthest.
            return max((peer.link_ms for peer in self._peers), default=0.0)
        return origin.link_ms if origin else 0.0

    # Choosing

    def place(
        self, job: Job, confidence: float | None, waiting: Iterable[Job], now_ms: float
    ) -> Choice | Reason | None:
        """Where the job's stage is to run, or why nowhere. None if the scheduler is content with the last exit.

        `waiting` are the jobs that have been placed with peers and not yet sent.
        """
        options = self._options(job, list(waiting), now_ms)
        in_time = [choice for choice, end_ms in options if now_ms + end_ms <= job.expires_ms]
        in_time = [choice for choice in in_time if self._is_placed(job, choice)] or in_time
        self._own.floor = job.token.floor
        self._own.inputs_per_ms = self._inputs_per_ms() if job.stage and any(one.encode_ms for one in in_time) else 0.0
        if job.stage == 0 and self._is_swamped(now_ms):
            in_time = []
        if self.agreement and job.stage == 0:
            in_time = [one for one in in_time if self._can_finish(one, job.expires_ms - now_ms)]
        step = Step(
            stage=job.stage,
            confidence=confidence,
            remaining_ms=job.expires_ms - now_ms if self._topology.deadline_ms else math.inf,
        )
        if in_time:
            choice = self._ask(step, in_time)
            return choice if choice or job.token.best else Reason.SHED
        if not options and job.stage and self._peers.hops(job.stage):
            # It cannot run here and every peer is full, so it waits in the output queue for the first with room.
            unplaced = Choice(node="", codec=self._topology.codec, wait_ms=math.inf, finish_ms=math.inf, fill=1.0)
            return self._own.choose(step, [unplaced])
        if not options:
            return Reason.NO_ROUTE if job.stage else Reason.QUEUE_FULL
        is_content = self._scheduler is self._own and not self._own.choose(step, [choice for choice, _ in options])
        return None if is_content else Reason.DEADLINE if self._topology.deadline_ms else Reason.GAVE_UP

    def _inputs_per_ms(self) -> float:
        """The inputs that this node loses for each millisecond that goes into something else."""
        return self.pressure / max(1e-3, self._stage_ms[0] + self.decoding.usual_ms) if 0 in self._held else 0.0

    def _is_swamped(self, now_ms: float) -> bool:
        """A source that runs every first stage sheds inputs early in a lasting overload, to leave its peers some time.

        It answers as many either way. In a short burst, a longer queue loses fewer.
        """
        if self._topology.policy.share_inputs or self._scheduler is not self._own or not self._topology.deadline_ms:
            return False
        if (pressure := self._own.pressure(self.backlog_ms(self._me.node), 0.0)) < CALM_PRESSURE:
            self._calm_ms = now_ms
        is_lasting = pressure >= 1 and now_ms - self._calm_ms > BURST_MS
        return is_lasting and now_ms - self._sent_ms < BURST_MS

    def has_time_for(self, job: Job, confidence: float, now_ms: float) -> bool:
        """Whether an idle node is to go on with a request that the model's default thresholds would let leave."""
        is_idle = len(self._inputs) < BUSY_QUEUE - 1 and now_ms - self._busy_ms > BURST_MS
        if not (is_idle and job.token.is_scheduled and job.stage in self._held and self._scheduler is self._own):
            return False
        is_in_time = now_ms + 2 * sum(self._stage_ms[job.stage :]) + self._home_ms(job) < job.expires_ms
        return is_in_time and confidence <= self._own.table.idle[job.stage - 1]

    def _is_placed(self, job: Job, choice: Choice) -> bool:
        return choice.node == self._topology.placed(job.stage, job.token.origin)

    def _ask(self, step: Step, choices: list[Choice]) -> Choice | None:
        name = self._topology.policy.scheduler
        shown = choices
        if step.stage == 0 and self._scheduler is not self._own:  # To a user's scheduler, any exact form is `raw`.
            shown = [dataclasses.replace(one, codec="raw") if one.codec else one for one in choices]
        try:
            choice = self._scheduler.choose(step, list(shown))
        except (Exception, SystemExit) as error:
            raise InputError(f"The scheduler {name} failed: {type(error).__name__}: {error}.") from error
        chosen = next((one for one, seen in zip(choices, shown, strict=True) if choice is seen), None)
        if choice is not None and chosen is None:
            raise InputError(f"The scheduler {name} must return one of its choices or None, not {choice!r:.80}.")
        return chosen

    def _can_finish(self, choice: Choice, left_ms: float) -> bool:
        """An answer cut short could be under the floor, so the wait must leave time for every stage, or half of it."""
        peer = self._peers.get(choice.node)
        return choice.wait_ms + min(sum(peer.state.stage_ms if peer else self._stage_ms), left_ms / 2) <= left_ms

    def has_room(self, job: Job, waiting: Iterable[Job], now_ms: float, may_press: bool) -> bool:
        """For an input that can wait: whether it would now cost no accuracy, here or at a stage held elsewhere.

        A live frame that is not taken is lost, so it `may_press`, and cost some.
        """
        waiting, left_ms = list(waiting), job.expires_ms - now_ms
        most = LIVE_PRESSURE if may_press and self._topology.policy.adapt == "threshold" else 0.0
        away = self._first_away
        if away is not None and self._peers.hops(away):
            later = Job(replace(job.token, stage=away), job.expires_ms)
            # What is queued here is on its way there too.
            if self._inputs or not self._is_easy(self._likely(later, waiting, now_ms), most):
                return False
        choices = self._likely(job, waiting, now_ms)
        # Two at least, so that the next is at hand when a stage ends.
        has_few = len(self._inputs) < 2 and any(choice.finish_ms < left_ms / 2 for choice in choices)
        return has_few or self._is_easy(choices, most)

    def _likely(self, job: Job, waiting: list[Job], now_ms: float) -> list[Choice]:
        choices = [choice for choice, _ in self._options(job, waiting, now_ms)]
        return [choice for choice in choices if self._is_placed(job, choice)] or choices

    def _is_easy(self, choices: list[Choice], most_pressure: float) -> bool:
        best = self._own.best(choices) if choices else None
        return best is not None and self._own.pressure(1.5 * best.wait_ms, 1.5 * best.fill) <= most_pressure

    @property
    def pressure(self) -> float:
        return self._own.pressure(self.backlog_ms(), len(self._inputs) / self._queue_size)

    @property
    def threshold(self) -> float:
        """The highest that this node would apply to work that stays here."""
        self._own.floor = self.agreement.floor if self.agreement else 0.0
        return max(self._own.thresholds(self.backlog_ms(), len(self._inputs) / self._queue_size), default=1.0)

    def _options(self, job: Job, waiting: list[Job], now_ms: float) -> list[tuple[Choice, float]]:
        """Each with the time from now until the origin would know what the stage's exit says."""
        stage, options = job.stage, []
        here_ms = self.backlog_ms(job.token.origin) + sum(map(self._pack_ms, waiting))
        if stage in self._held and (stage > 0 or not self._inputs.full):
            fill, decode_ms = len(self._inputs) / self._queue_size, self.unpack_ms(job)
            finish_ms = here_ms + decode_ms + self.work_ms[stage]
            if stage and not self._topology.policy.share_inputs:
                # Going on here also holds up the inputs that only this node can start, and that peers are waiting for.
                finish_ms += min(HELD_UP, self._inputs.by_stage[0]) * self.work_ms[stage]
            here = Choice(node=self._me.node, codec=None, wait_ms=here_ms, finish_ms=finish_ms, fill=fill)
            # A job that is under way is due before those behind it, and so goes first.
            ahead_ms = here_ms + decode_ms if stage == 0 else 0.0
            options.append((here, ahead_ms + (1 + SLACK) * self._stage_ms[stage] + self._home_ms(job)))
        # A second attempt stays home if it can: the first showed that the way out is not safe.
        if (job.token.attempt and options) or len(waiting) >= self._topology.policy.queue.output_queue_size:
            return options
        if stage == 0 and not self._topology.policy.share_inputs:
            return options
        codecs = self._costs(job) or {self._topology.codec: FREE}
        uplink_ms = (
            max(0.0, self._uplink_free_ms - now_ms) + sum(map(self._size_of, waiting)) * self._uplink_ms_per_byte()
        )
        for peer in self._peers.hops(stage):
            promised = [other for other in waiting if other.target == peer.name]
            fill = (sum(peer.queued) + len(peer.writer.unconfirmed) + len(promised)) / self._queue_size
            if fill < 1 and (peer.writer.open or stage not in self._held):
                link_ms = max(uplink_ms, peer.link_free_ms - now_ms)
                busy_ms = peer.backlog_ms(now_ms) + sum(
                    self._work_at(peer, one.stage, self._cost(one)) for one in promised
                )
                ways = dict(
                    self._option_at(peer, stage, codec, cost, here_ms, link_ms, busy_ms, fill)
                    for codec, cost in codecs.items()
                    if cost.size <= peer.state.max_token_bytes
                )
                # A scheduler chooses where an input goes. Its form there is simply the quickest.
                chosen = [self._own.best(list(ways))] if ways and stage == 0 else ways
                options += [(choice, ways[choice]) for choice in chosen]
        return options

    def _option_at(
        self,
        peer: Peer,
        stage: int,
        codec: str,
        cost: CodecCost,
        here_ms: float,
        link_ms: float,
        busy_ms: float,
        fill: float,
    ) -> tuple[Choice, float]:
        travel_ms = HANDLING_MS + cost.pack_ms + cost.size * peer.ms_per_byte + peer.latency_ms
        peer.is_doubted |= 0 < self._topology.deadline_ms < 2 * travel_ms
        # The peer works off its backlog while the token travels.
        wait_ms = max(link_ms, busy_ms - travel_ms)
        start_ms = wait_ms + travel_ms + peer.latency_ms
        # Encoding takes this node's time as running would, and decoding the peer's: each queue counts in part.
        work_ms = max(self.work_ms[stage], _at(peer.state.work_ms, stage), 1e-3)
        there_ms = self._unpack_at(peer, cost) + cost.size * peer.ms_per_byte
        wait_ms += (cost.pack_ms * here_ms + there_ms * busy_ms) / work_ms
        finish_ms = wait_ms + travel_ms + peer.latency_ms + self._work_at(peer, stage, cost)
        choice = Choice(
            node=peer.name, codec=codec, wait_ms=wait_ms, finish_ms=finish_ms, fill=fill, encode_ms=cost.pack_ms
        )
        return choice, start_ms + (1 + SLACK) * (_at(peer.state.stage_ms, stage) + self._unpack_at(peer, cost))

    def _costs(self, job: Job) -> Mapping[str, CodecCost]:
        """Of each codec that the job may leave in."""
        return self._codecs[job.stage] if job.stage else self.decoding.forms(job)

    def _cost(self, job: Job) -> CodecCost:
        return self._costs(job).get(job.codec, FREE)

    def _pack_ms(self, job: Job) -> float:
        return 0.0 if job.size else self._cost(job).pack_ms

    def _size_of(self, job: Job) -> float:
        return job.size or self._cost(job).size

    def _unpack_at(self, peer: Peer, cost: CodecCost) -> float:
        """This node's own time, scaled by how the two compare on the stages that both hold."""
        if not cost.unpack_ms:
            return 0.0
        both = [
            (theirs, ours) for theirs, ours in zip(peer.state.stage_ms, self._stage_ms, strict=False) if theirs and ours
        ]
        return cost.unpack_ms * (sum(theirs for theirs, _ in both) / sum(ours for _, ours in both) if both else 1.0)

    def _work_at(self, peer: Peer, stage: int, cost: CodecCost) -> float:
        return _at(peer.state.work_ms or peer.state.stage_ms, stage) + self._unpack_at(peer, cost)


def _at(times: Sequence[float], stage: int) -> float:
    return times[stage] if stage < len(times) else 0.0
