"""Takes tokens from the output queue to peers: where a dispatcher placed them, or else by the thesis's rules."""

import math
from collections import Counter
from collections.abc import Callable, Collection

from msgspec.structs import replace

from edgenet.core.execution.queues import Job, JobQueue
from edgenet.core.peers.exchange import Exchange
from edgenet.core.peers.table import Peer
from edgenet.core.requests.table import Requests
from edgenet.core.scheduling.dispatcher import Dispatcher
from edgenet.core.scheduling.thesis import ThesisScheduler
from edgenet.wire.messages import Token
from edgenet.wire.results import Reason


class Outbox:
    def __init__(
        self,
        stages: Collection[int],
        inputs: JobQueue,
        outputs: JobQueue,
        exchange: Exchange,
        requests: Requests,
        scheduler: ThesisScheduler,
        dispatcher: Dispatcher | None,
        counts: Counter[str],
        abandon: Callable[[Token, Reason, float], None],
    ) -> None:
        self._stages, self._inputs, self._outputs = stages, inputs, outputs
        self._exchange, self._requests, self._counts, self._abandon = exchange, requests, counts, abandon
        self._scheduler, self._dispatcher = scheduler, dispatcher

    def send(self, running: Job | None, now_ms: float) -> None:
        if not self._outputs:
            return
        blocked: set[int] = set()
        for job in list(self._outputs):
            if job.stage in blocked or job is running:
                continue
            holds = job.stage in self._stages
            hops = [peer for peer in self._exchange.peers.hops(job.stage) if job.size <= peer.state.max_token_bytes]
            if not hops and not holds:
                self._outputs.remove(job)
                self._abandon(job.token, Reason.NO_ROUTE, now_ms)
            elif job.target:
                self._send_as_planned(job, hops, now_ms)
            elif not hops and not self._inputs.full:
                self._outputs.remove(job)
                self._inputs.add(job)
            elif not (job.size and self._send(job, hops, not holds, now_ms)):
                blocked.add(job.stage)

    def _send_as_planned(self, job: Job, hops: list[Peer], now_ms: float) -> None:
        peer = next((peer for peer in hops if peer.name == job.target), None)
        if peer is None and job.stage in self._stages:
            self._outputs.remove(job)
            self._inputs.add(job)
        elif peer is None:
            job.target = ""
        elif job.size and peer.writer.has_room(job.size):
            self._hand_over(job, peer, now_ms)
        elif job.size:
            self._exchange.probe(peer, now_ms)

    def _send(self, job: Job, hops: list[Peer], must_leave: bool, now_ms: float) -> bool:
        candidates = []
        for peer in hops:
            if peer.writer.has_room(job.size):
                candidates.append(peer.candidate(job.stage, must_leave))
            else:
                self._exchange.probe(peer, now_ms)
        name = self._scheduler.pick(candidates, len(self._outputs))
        if name is not None:
            self._hand_over(job, next(peer for peer in hops if peer.name == name), now_ms)
        return name is not None

    def _hand_over(self, job: Job, peer: Peer, now_ms: float) -> None:
        self._outputs.remove(job)
        if not self._requests.wants(job, now_ms):
            self._counts["stale_token"] += 1
            return
        arrival_ms = self._dispatcher.sent(job, peer, now_ms) if self._dispatcher else now_ms
        remaining_ms = max(0.0, float(job.expires_ms - arrival_ms))
        self._exchange.send_token(peer, replace(job.token, remaining_ms=remaining_ms))
        self._counts["tokens_out"] += 1
        self._counts[f"sent_{job.codec}"] += 1
        if request := self._requests.of(job.token):
            checkpoint = Job(replace(job.token, tensors=()), job.expires_ms, job.data, codec=job.codec)
            request.checkpoint, request.sent_to, request.sent_ms = checkpoint, peer.name, now_ms
            request.overdue_ms = self._dispatcher.overdue_ms(job, peer, now_ms) if self._dispatcher else math.inf
            peer.breaker.tried(now_ms)
            if peer.breaker.is_tripped:
                self._exchange.peers.judge(peer, now_ms)
