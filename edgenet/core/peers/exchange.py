"""This node's side of every conversation with its peers: gossip, probes, credit, tokens and answers."""

import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from edgenet.core.events import Follow, Instruction, Tell
from edgenet.core.execution.queues import JobQueue
from edgenet.core.peers.duplicate_name import DuplicateName
from edgenet.core.peers.table import Peer, PeerTable
from edgenet.core.requests.answer_parts import AnswerParts, in_parts
from edgenet.edge.reader import EdgeReaders
from edgenet.release import VERSION
from edgenet.topology.fleet import Topology
from edgenet.wire import messages
from edgenet.wire.envelopes import MessageArrived, Publish
from edgenet.wire.messages import Answer, Chunk, Credit, OutputTensors, Ping, Pong, State, Token, Verdict
from edgenet.wire.tensors import CodecCost, Malformed, Tensors, WireTensor, decode

# A peer that many nodes send to is pinged less often by each.
PING_GAP_MS, PING_GAP_PER_SENDER_MS = 1000.0, 100.0
# On a thin link, tokens would wait behind them. So they take this share of its time, down to the longest gap.
PING_LINK_SHARE, THIN_PING_GAP_MS = 0.005, 10_000.0
IDLE_EDGE_MS = 5000.0
PING_PADDING = bytes(50 * 50 * 4)  # The thesis times a link with a 50 x 50 matrix.


@dataclass(frozen=True)
class Identity:
    """Who this agent is and what it has loaded."""

    node: str
    boot: str
    model: str
    labels: tuple[str, ...]
    # Measured at warm-up; 0 for a stage that it does not hold.
    stage_ms: tuple[float, ...]
    provider: str = "cpu"
    precision: str = "fp32"
    onnxruntime: str = ""
    # For each stage's input, as far as this node can make it: the codecs that it may leave in.
    codecs: Sequence[Mapping[str, CodecCost]] = ()


@dataclass(frozen=True)
class TokenRead:
    sender: str
    token: Token
    size: int


@dataclass(frozen=True)
class AnswerRead:
    answer: Answer
    outputs: Tensors | None = None


class Exchange:
    def __init__(
        self,
        topology: Topology,
        me: Identity,
        inputs: JobQueue,
        counts: Counter[str],
        emit: Callable[[Instruction], None],
        on_lost: Callable[[str], None],
        backlog_ms: Callable[[], float],
        chance: random.Random,
        now_ms: float,
    ) -> None:
        self._topology, self._me, self._inputs = topology, me, inputs
        self._counts, self._emit, self._on_lost = counts, emit, on_lost
        self._backlog_ms = backlog_ms
        self.peers = PeerTable(topology, me.node, me.boot, me.model, chance, now_ms)
        self.duplicate_name = DuplicateName(topology, me.boot, counts, emit, now_ms)
        buffer_bytes = int(topology.file.nodes[me.node].buffer_mb * 2**20)
        self.readers = EdgeReaders(topology.senders(me.node), buffer_bytes, counts)
        self._answer_parts = AnswerParts(counts)
        self._tidied_ms = now_ms
        if topology.is_large:
            emit(Follow(tuple(self.peers.following.names)))

    def tune(self, topology: Topology) -> None:
        self._topology = topology
        self.peers.tune(topology)

    def receive(self, message: MessageArrived, now_ms: float) -> TokenRead | AnswerRead | None:
        """Handles what concerns only the peers, and returns what concerns a request."""
        sender, kind, to = message.address
        is_own = sender == self._me.node
        if is_own and (kind, to) == ("control", sender):
            self.duplicate_name.hear_idle_twin(now_ms)
        if to not in ("", self._me.node) or (kind != "state" if is_own else self.duplicate_name.stands_by):
            return None
        if sender not in self._topology.file.nodes:
            self._counts["unknown_node"] += 1
            return None
        try:
            if kind == "work":
                return self._on_chunk(sender, messages.unpack(message.payload, Chunk), message.broker)
            if kind == "answer":
                return self._on_answer(sender, messages.unpack(message.payload, Answer), message.broker, now_ms)
            if is_own:
                self.duplicate_name.hear(messages.unpack_state(message.payload), message.broker, now_ms)
            elif kind == "state" and self.peers.listens_to(sender):
                self._on_state(sender, messages.unpack_state(message.payload), message.broker, now_ms)
            elif kind == "control":
                self._on_control(sender, messages.unpack_control(message.payload), message.broker, now_ms)
            elif kind == "status" and message.payload == b"offline" and (peer := self.peers.get(sender)):
                self._unheard(peer, message.broker)
        except Malformed:
            self._counts["malformed"] += 1
        return None

    def _check(self, verdict: Verdict | None, required: bool = False) -> None:
        if verdict is None:
            if required:
                raise Malformed("an answer with no verdict")
            return
        highest = max((verdict.label, *(label for label, _ in verdict.others)))
        if highest >= len(self._me.labels) or verdict.exit >= self._topology.stage_count:
            raise Malformed("a verdict that this model cannot give")

    def _on_answer(self, sender: str, answer: Answer, broker: int, now_ms: float) -> AnswerRead | None:
        if peer := self.peers.get(sender):
            peer.reported(answer.backlog_ms, now_ms)
        if self._me.labels or answer.refused is not None:
            self._check(answer.best, required=answer.refused is None)
            return AnswerRead(answer)
        self._check(answer.best)
        whole = self._answer_parts.add(sender, broker, answer)
        return None if whole is None else AnswerRead(answer, decode(messages.unpack(whole, OutputTensors).tensors))

    def _on_chunk(self, sender: str, chunk: Chunk, broker: int) -> TokenRead | None:
        if sender not in self.readers:
            self._counts["not_a_sender"] += 1
            return None
        message = self.readers.read(sender, chunk)
        if message is None:
            self.grant(sender, broker)
            return None
        try:
            token = messages.unpack(message, Token)
            if token.origin not in self._topology.file.nodes:
                raise Malformed("a token from no known origin")
            if token.model == self._me.model:
                self._check(token.best)
        except Malformed:
            self.readers.release(sender, len(message))
            raise
        return TokenRead(sender, token, len(message))

    def _on_state(self, sender: str, state: State, broker: int, now_ms: float) -> None:
        if state.model != self._me.model and (state.spare or self._me.model in state.models):
            return  # It is changing models, and says what counts here in its other state.
        peer = self.peers.get(sender)
        if peer and peer.state.boot != state.boot:
            # A twin's, or a straggler. If the peer has restarted, its will or its silence ends this entry first.
            self._counts["other_boot"] += 1
            return
        if peer and peer.state.model != state.model:
            self._lose(peer, "has another model now")
            peer = None
        if peer is None:
            peer = self.peers.add(sender, state)
            if state.model == self._me.model:
                self._emit(Tell(f"{sender} is online."))
            else:
                text = f"{sender} is not used: it runs model {state.model}, this node runs {self._me.model}."
                self._emit(Tell(f"{text} `edgenet model push` gives both the same.", warning=True))
        peer.heard_ms[broker] = now_ms
        if state.sequence >= peer.state.sequence:
            peer.state, peer.queued = state, state.queued
            peer.reported(state.backlog_ms, now_ms)
            self._judge(peer, now_ms)

    def _judge(self, peer: Peer, now_ms: float) -> None:
        if self.peers.uses(peer) and self.peers.judge(peer, now_ms):
            if peer.fault:
                self._emit(Tell(f"{peer.name} {peer.fault}. Working around it.", warning=not peer.state.draining))
            elif not peer.breaker.is_tripped:
                self._emit(Tell(f"{peer.name} takes work again."))

    def _on_control(self, sender: str, control: messages.Control | None, broker: int, now_ms: float) -> None:
        peer = self.peers.get(sender)
        if isinstance(control, Ping):
            self._emit(
                Publish(
                    "control", sender, messages.pack(Pong(sent_ms=control.sent_ms, size=len(control.padding))), broker
                )
            )
        elif peer and isinstance(control, Pong) and control.sent_ms <= now_ms:
            peer.timed_link(now_ms - control.sent_ms, control.size, now_ms)
        elif peer and isinstance(control, Credit) and control.edge == "work" and peer.writer.on_credit(control):
            peer.queued = control.queued
            peer.reported(control.backlog_ms, now_ms)

    def introduction(self, now_ms: float) -> State:
        """The part of this node's gossip that says what it is and whom it reaches."""
        me, links = self._me, [peer for peer in self.peers if peer.round_trips][:64]
        return State(
            boot=me.boot,
            sequence=0,
            release=VERSION,
            onnxruntime=me.onnxruntime,
            model=me.model,
            provider=me.provider,
            precision=me.precision,
            emulated=self._topology.emulated,
            gossip_ms=self._topology.policy.gossip_ms,
            uptime_ms=round(max(0.0, now_ms - self.duplicate_name.started_ms)),
            senders=len(self.readers),
            max_token_bytes=self.readers.max_message_bytes,
            stages=tuple(sorted(self._topology.stages(me.node))),
            link_ms={peer.name: round(peer.link_ms, 3) for peer in links},
            sent={peer.name: (peer.sent_tokens, peer.sent_bytes) for peer in links if peer.sent_tokens},
            has_twin=self.duplicate_name.has_twin(now_ms),
        )

    def broker_lost(self, broker: int) -> None:
        for peer in self.peers:
            self._unheard(peer, broker)

    def _unheard(self, peer: Peer, broker: int) -> None:
        peer.heard_ms.pop(broker, None)
        if not peer.heard_ms:
            self._lose(peer, "is offline")

    def _lose(self, peer: Peer, why: str) -> None:
        self.peers.remove(peer)
        self.readers.close(peer.name)
        self._emit(Tell(f"{peer.name} {why}."))
        self._on_lost(peer.name)

    def sweep(self, now_ms: float) -> None:
        for peer in self.peers.silent(now_ms):
            self._lose(peer, "has gone silent")
        self.duplicate_name.sweep(now_ms)
        if self.peers.review(now_ms):
            self._emit(Follow(tuple(self.peers.following.names)))
        if now_ms - self._tidied_ms >= IDLE_EDGE_MS:
            self._tidied_ms = now_ms
            self.readers.close_idle()
        for peer in filter(self.peers.uses, self.peers):
            self._judge(peer, now_ms)
            self.probe(peer, now_ms)
            if now_ms - peer.pinged_ms >= self._ping_gap_ms(peer):
                peer.pinged_ms = now_ms
                for padding in (b"", PING_PADDING) if self._topology.schedules_by_time else (PING_PADDING,):
                    ping = Ping(sent_ms=now_ms, padding=padding)
                    self._emit(Publish("control", peer.name, messages.pack(ping), peer.broker))

    def _ping_gap_ms(self, peer: Peer) -> float:
        if not peer.is_well_timed:
            return PING_GAP_MS
        thin_ms = len(PING_PADDING) * peer.ms_per_byte / PING_LINK_SHARE if self._topology.schedules_by_time else 0.0
        return max(PING_GAP_MS, peer.state.senders * PING_GAP_PER_SENDER_MS, min(thin_ms, THIN_PING_GAP_MS))

    def probe(self, peer: Peer, now_ms: float) -> None:
        if chunk := peer.writer.probe(now_ms):
            self._emit(Publish("work", peer.name, messages.pack(chunk), peer.broker))

    def grant(self, sender: str, broker: int | None = None) -> None:
        if self.readers.credit_is_due(sender) and (credit := self.readers.credit(sender, tuple(self._inputs.by_stage))):
            credit = replace(credit, backlog_ms=self._backlog_ms())
            self._emit(
                Publish("control", sender, messages.pack(credit), self._route(sender) if broker is None else broker)
            )

    def send_token(self, peer: Peer, token: Token) -> None:
        peer.sent_tokens += 1
        for chunk in peer.writer.write(messages.pack(token), tag=token.stage):
            peer.sent_bytes += len(chunk.data)
            self._emit(Publish("work", peer.name, messages.pack(chunk), peer.broker))

    def send_answer(
        self, token: Token, refused: str | None = None, outputs: Sequence[WireTensor] | None = None
    ) -> None:
        answer = Answer(
            boot=token.boot,
            request=token.request,
            attempt=token.attempt,
            best=None if token.model != self._me.model else token.best,
            path=token.path,
            refused=refused,
            backlog_ms=self._backlog_ms(),
        )
        for part in [answer] if outputs is None else in_parts(answer, messages.pack(OutputTensors(tuple(outputs)))):
            self._emit(Publish("answer", token.origin, messages.pack(part), self._route(token.origin)))

    def _route(self, name: str) -> int | None:
        """A node that is not followed may be on any broker."""
        peer = self.peers.get(name)
        return peer.broker if peer else None
