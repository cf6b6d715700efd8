"""How the origin handles a token that is with a peer: it takes the answer, or retries."""

from collections import Counter, deque

from msgspec.structs import replace

from edgenet.fabric.core.execution.queues import Job
from edgenet.fabric.core.peers.table import PeerTable
from edgenet.fabric.core.requests.table import Request, Requests
from edgenet.fabric.topology.fleet import Topology
from edgenet.fabric.wire.messages import Answer
from edgenet.fabric.wire.results import Reason
from edgenet.fabric.wire.tensors import Malformed, Tensors
from edgenet.model.tasks.task import Task

MAX_FAILURES = 3
MIN_TIMEOUT_MS = 1000.0


class Attempts:
    def __init__(self, requests: Requests, peers: PeerTable, counts: Counter[str]) -> None:
        self._requests, self._peers, self._counts = requests, peers, counts
        # Jobs to retry, which wait here until a queue has room.
        self.returned: deque[Job] = deque()
        self._slowest_ms = 0.0

    def on_answer(self, answer: Answer, outputs: Tensors | None, now_ms: float) -> None:
        request = self._requests.get(answer.boot, answer.request)
        if request is None:
            self._counts["late_answer"] += 1
        elif not _is_valid(answer, outputs, request.model.task):
            self._counts["malformed"] += 1
        elif answer.refused is None:
            self.on_return(request, now_ms)
            self._requests.answer(request, answer.best, answer.path, outputs, now_ms)
        else:
            request.saw(answer.best, answer.path)
            self.on_refusal(request, answer.attempt, answer.refused, now_ms)

    def on_return(self, request: Request, now_ms: float) -> None:
        """Called when the request's answer has arrived, or its token has come back for a later stage."""
        if request.checkpoint:
            self._slowest_ms = max(self._slowest_ms, now_ms - request.sent_ms)
            if peer := self._peers.get(request.sent_to):
                peer.breaker.worked()

    def on_refusal(self, request: Request, attempt: int, why: str, now_ms: float) -> None:
        if attempt != request.attempt or request.checkpoint is None:
            return
        if why in (Reason.DEADLINE.value, Reason.SHED.value):
            self._requests.close(request, now_ms, Reason(why))
            return
        if why != Reason.QUEUE_FULL.value:
            request.failures += 1
        if why not in (Reason.QUEUE_FULL.value, Reason.BAD_INPUT.value):
            self._count_peer_failure(request, now_ms)
        if request.failures < MAX_FAILURES:
            self._retry(request)
        else:
            failed = why == Reason.STAGE_FAILED.value
            self._requests.close(request, now_ms, Reason.STAGE_FAILED if failed else Reason.NO_ROUTE)

    def _count_peer_failure(self, request: Request, now_ms: float) -> None:
        if peer := self._peers.get(request.sent_to):
            peer.breaker.failed(now_ms)

    def on_peer_lost(self, name: str, model: str | None) -> None:
        """Retries the requests sent to the peer. If `model` is given, the peer has stopped running only that model."""
        for request in self._requests:
            if request.sent_to == name and model in (None, request.model.id):
                self._retry(request)

    def _retry(self, request: Request) -> None:
        job, request.checkpoint = request.checkpoint, None
        if job:
            request.attempt += 1
            job.token = replace(job.token, attempt=request.attempt)
            self.returned.append(job)
            self._counts["retries"] += 1

    def sweep(self, topology: Topology, now_ms: float) -> None:
        """Retries overdue tokens. A token may take twice the time of its stages behind the longest queue."""
        self.returned = deque(job for job in self.returned if self._requests.wants(job, now_ms))
        self._slowest_ms = max(0.98 * self._slowest_ms, self._peers.longest_wait_ms() * (topology.stage_count - 1))
        timeout_ms = min(MIN_TIMEOUT_MS + 2 * self._slowest_ms, topology.policy.give_up_s * 1000 / 3)
        for request in self._requests:
            if request.checkpoint and now_ms > min(request.sent_ms + timeout_ms, request.overdue_ms):
                self._count_peer_failure(request, now_ms)
                self._retry(request)


def _is_valid(answer: Answer, outputs: Tensors | None, task: Task) -> bool:
    try:
        if answer.best:
            task.check(answer.best)
    except Malformed:
        return False
    return answer.refused is not None or task.is_answer(answer.best, outputs)
