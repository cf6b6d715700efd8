"""Messages to and from peers: reads each one that arrives, and writes tokens, answers and credit."""

from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from edgenet.fabric.core.context import Context
from edgenet.fabric.core.models import Models
from edgenet.fabric.core.peers.duplicate_name import DuplicateName
from edgenet.fabric.core.peers.membership import Membership
from edgenet.fabric.core.peers.peer import Route
from edgenet.fabric.core.requests.answer_parts import AnswerParts, in_parts
from edgenet.fabric.edge.reader import EdgeReaders
from edgenet.fabric.wire import messages
from edgenet.fabric.wire.envelopes import MessageArrived, Publish
from edgenet.fabric.wire.messages import Answer, Chunk, Credit, OutputTensors, Ping, Pong, Token
from edgenet.fabric.wire.tensors import Malformed, Tensors, WireTensor, decode

IDLE_EDGE_MS = 5000.0


class TokenRead(Struct, frozen=True):
    """Its bytes count against the sender's credit on that lane until they are released."""

    token: Token
    sender: str
    lane: str
    size: int


class AnswerRead(Struct, frozen=True):
    answer: Answer
    outputs: Tensors | None = None


class Exchange:
    def __init__(
        self, context: Context, models: Models, on_lost: Callable[[str, str | None], None], now_ms: float
    ) -> None:
        """`on_lost` is as for `Membership`."""
        self._context, self._models, self._on_lost = context, models, on_lost
        self._node, self._peers, self._counts, self._emit = context.me.node, context.peers, context.counts, context.emit
        topology = models.current.topology
        self._names = topology.file.nodes
        self.membership = Membership(context, models, self._lose)
        self.duplicate_name = DuplicateName(topology, context.me.boot, context.counts, context.emit, now_ms)
        buffer_bytes = int(topology.file.nodes[self._node].buffer_mb * 2**20)
        self.readers = EdgeReaders(topology.senders(self._node), buffer_bytes, context.counts)
        self._answer_parts = AnswerParts(context.counts)
        self._tidied_ms = now_ms

    def _lose(self, name: str, model: str | None) -> None:
        self.readers.close(name, model)
        self._on_lost(name, model)

    def sweep(self, now_ms: float) -> None:
        self.membership.sweep(now_ms)
        self.duplicate_name.sweep(now_ms)
        if now_ms - self._tidied_ms >= IDLE_EDGE_MS:
            self._tidied_ms = now_ms
            self.readers.close_idle()

    # Reading

    def receive(self, message: MessageArrived, now_ms: float) -> TokenRead | AnswerRead | None:
        """Handles what concerns only the peers, and returns what concerns a request."""
        (sender, kind, to), broker = message.address, message.broker
        is_own = sender == self._node
        if is_own and (kind, to) == ("control", sender):
            self.duplicate_name.hear_idle_twin(now_ms)
        if to not in ("", self._node) or (kind != "state" if is_own else self.duplicate_name.stands_by):
            return None
        if sender not in self._names:
            self._counts["unknown_node"] += 1
            return None
        try:
            if kind == "work":
                return self._on_chunk(sender, messages.unpack(message.payload, Chunk), broker)
            if kind == "answer":
                return self._on_answer(sender, messages.unpack(message.payload, Answer), broker, now_ms)
            if is_own:
                self.duplicate_name.hear(messages.unpack_state(message.payload), broker, now_ms)
            elif kind == "state" and self._peers.listens_to(sender):
                self.membership.hear(sender, messages.unpack_state(message.payload), broker, now_ms)
            elif kind == "control":
                self._on_control(sender, messages.unpack_control(message.payload), broker, now_ms)
            elif kind == "status" and message.payload == b"offline" and (peer := self._peers.get(sender)):
                self.membership.unheard(peer, broker)
        except Malformed:
            self._counts["malformed"] += 1
        return None

    def _on_answer(self, sender: str, answer: Answer, broker: int, now_ms: float) -> AnswerRead | None:
        if peer := self._peers.get(sender):
            peer.reported(answer.backlog_ms, now_ms)
        if not answer.parts or answer.refused is not None:
            return AnswerRead(answer)
        whole = self._answer_parts.add(sender, broker, answer)
        return None if whole is None else AnswerRead(answer, decode(messages.unpack(whole, OutputTensors).tensors))

    def _on_chunk(self, sender: str, chunk: Chunk, broker: int) -> TokenRead | None:
        if sender not in self.readers:
            self._counts["not_a_sender"] += 1
            return None
        # A stream's name ends in its model. Those for other models share one lane, so that a sender can open few.
        lane = chunk.stream.rpartition(".")[2]
        if not (self._models.get(lane) or self.readers.is_open(sender, lane)):
            lane = ""
        message = self.readers.read(sender, chunk, lane)
        if message is None:
            self.grant(sender, lane, broker)
            return None
        try:
            token = messages.unpack(message, Token)
            if token.origin not in self._names:
                raise Malformed("a token from no known origin")
            if token.best and (model := self._models.get(token.model)):
                model.task.check(token.best)
        except Malformed:
            self.readers.release(sender, len(message), lane)
            raise
        return TokenRead(token, sender, lane, len(message))

    def _on_control(self, sender: str, control: messages.Control | None, broker: int, now_ms: float) -> None:
        peer = self._peers.get(sender)
        if isinstance(control, Ping):
            pong = Pong(sent_ms=control.sent_ms, size=len(control.padding))
            self._emit(Publish("control", sender, messages.pack(pong), broker))
        elif peer and isinstance(control, Pong) and control.sent_ms <= now_ms:
            peer.timed_link(now_ms - control.sent_ms, control.size, now_ms)
        elif peer and isinstance(control, Credit) and control.edge == "work":
            for route in peer.routes.values():
                if route.writer.on_credit(control):
                    route.queued = control.queued
                    peer.reported(control.backlog_ms, now_ms)

    # Writing

    def grant(self, sender: str, lane: str, broker: int | None = None) -> None:
        if not self.readers.credit_is_due(sender, lane):
            return
        model = self._models.get(lane) or self._models.current
        if credit := self.readers.credit(sender, self._context.inputs.by_stage(model.id, model.stage_count), lane=lane):
            payload = messages.pack(replace(credit, backlog_ms=round(self._context.backlog_ms(), 3)))
            self._emit(Publish("control", sender, payload, self._broker_of(sender) if broker is None else broker))

    def send_token(self, route: Route, token: Token) -> None:
        peer = route.peer
        peer.sent_tokens += 1
        for chunk in route.writer.write(messages.pack(token), tag=token.stage):
            peer.sent_bytes += len(chunk.data)
            self._emit(Publish("work", peer.name, messages.pack(chunk), peer.broker))

    def send_answer(
        self, token: Token, refused: str | None = None, outputs: Sequence[WireTensor] | None = None
    ) -> None:
        answer = Answer(
            boot=token.boot,
            request=token.request,
            attempt=token.attempt,
            best=token.best if self._models.get(token.model) else None,
            path=token.path,
            refused=refused,
            backlog_ms=round(self._context.backlog_ms(), 3),
        )
        for part in [answer] if outputs is None else in_parts(answer, messages.pack(OutputTensors(tuple(outputs)))):
            self._emit(Publish("answer", token.origin, messages.pack(part), self._broker_of(token.origin)))

    def _broker_of(self, name: str) -> int | None:
        """A node that is not followed may be on any broker."""
        peer = self._peers.get(name)
        return peer.broker if peer else None
