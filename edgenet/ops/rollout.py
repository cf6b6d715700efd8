"""Changes a running fleet in two steps: every node that is online gets ready, and only then do the orders stand."""

import contextlib
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from edgenet.agent.control.transfer import Transfers
from edgenet.bundle.manifest import MANIFEST, Bundle
from edgenet.clock import now_ms
from edgenet.errors import EdgenetError, InputError, names
from edgenet.fabric.topology.fleet import Topology
from edgenet.fabric.transport.security.credentials import refuse_role
from edgenet.fabric.wire.merging import amended, includes, merged, overridden
from edgenet.fabric.wire.messages import MAX_SMALL_BYTES, Confirmation, State, unpack
from edgenet.fabric.wire.orders import STANDING_FILE, DesiredState, Fetch, Proposal, Pushed, unpack_transfer
from edgenet.fabric.wire.stored_orders import unpack_orders
from edgenet.fabric.wire.tensors import Malformed
from edgenet.fabric.wire.topics import FILES, OPERATOR, Address
from edgenet.ops.operator import Operator

REPEAT_S = 0.5
# Loading a model can stop a node's gossip for a while, as when TensorRT builds an engine.
ACKNOWLEDGE_MS, LOADING_MS, FOLLOW_MS = 8000.0, 900_000.0, 20_000.0


class Refused(EdgenetError):
    """A node cannot follow the change, and so none does."""


class Outcome(Struct):
    standing: DesiredState
    # The model that each node has confirmed it runs; and the nodes that will follow when they are back.
    confirmed: dict[str, str]
    away: list[str]
    # Of a change that another has overridden unknowingly, and of a node that is too slow for the deadline.
    warnings: list[str]


class Rollout:
    def __init__(self, topology: Topology) -> None:
        self._operator = Operator(topology, [("control", OPERATOR), ("control", OPERATOR + FILES)], self._hear)
        refuse_role(self._operator.login, "node")
        self._id = secrets.token_hex(4)
        self.standing = DesiredState()
        # The revision and fingerprint of each set of orders that those include.
        self._merged: set[tuple[int, str]] = set()
        self._replies: dict[str, Confirmation] = {}
        self._has_published = False
        self._lent: tuple[Pushed, Bundle] | None = None
        self._transfers = Transfers(self._send, len(topology.brokers), self._locate)

    def __enter__(self) -> "Rollout":
        operator = self._operator.__enter__()
        try:
            self.online = operator.find_nodes()
            if not self.online:
                raise EdgenetError(
                    f"No node of the fleet {operator.topology.name} is online. `edgenet doctor` may tell why."
                )
            self._gather()
        except BaseException:
            operator.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._operator.__exit__()

    def _gather(self) -> None:
        """Merges the brokers' orders with those of any node that follows others. The brokers get the result."""
        operator = self._operator
        for node, state in operator.online().items():
            self.standing = merged(self.standing, operator.standing)
            if not self._is_known(state):
                try:
                    text = b"".join(self._transfers.pieces(node, None, STANDING_FILE, MAX_SMALL_BYTES))
                    self.standing = merged(self.standing, unpack_orders(text))
                except (EdgenetError, Malformed) as error:
                    raise EdgenetError(
                        f"{node} follows other orders than the brokers hold, and gave none: {error}."
                    ) from None
                self._merged.add((state.revision, state.orders))
        if not includes(operator.standing, self.standing) or operator.standing.revision < self.standing.revision:
            operator.publish("standing", "", msgspec.json.encode(self.standing))

    def _is_known(self, state: State) -> bool:
        self._merged.add((self.standing.revision, self.standing.fingerprint))
        return not state.revision or (state.revision, state.orders) in self._merged

    def _send(self, to: str, payload: bytes, broker: int) -> None:
        self._operator.publish("control", to + FILES, payload, broker)

    def _locate(self, wanted: Fetch) -> Path | None:
        if self._lent and wanted.bundle == self._lent[0].digest:
            bundle = self._lent[1]
            return bundle.folder / wanted.file if wanted.file in (MANIFEST, *bundle.manifest.files) else None
        return None

    def _hear(self, address: Address, payload: bytes, broker: int) -> None:
        if address.rest.endswith(FILES):
            # Every operator hears each request, and only the one who has the bundle may reply.
            if not isinstance(message := unpack_transfer(payload), Fetch) or self._locate(message):
                self._transfers.hear(address.node, payload, broker)
        elif address.kind == "control" and (reply := unpack(payload, Confirmation)).id == self._id:
            before = self._replies.get(address.node)
            if not before or (reply.phase, reply.fetched_bytes) > (before.phase, before.fetched_bytes):
                self._replies[address.node] = reply

    def outcome(self) -> Outcome:
        online = self._operator.online()
        confirmed = {node: one.model for node, one in online.items() if one.orders == self.standing.fingerprint}
        away = [node for node in self._operator.topology.nodes if node not in confirmed]
        slow = [f"{node}: {text}" for node in confirmed if (text := online[node].troubles.get("too_slow"))]
        return Outcome(self.standing, confirmed, away, [*overridden(self.standing), *slow])

    def change(
        self,
        wanted: DesiredState,
        keys: Iterable[str],
        lent: tuple[Pushed, Bundle] | None = None,
        progress: Callable[[dict[str, Confirmation]], None] = lambda _: None,
    ) -> Outcome:
        """`keys` are those that the command names, whether or not their values change."""
        # The clock only decides between two changes to one key that did not know of each other.
        revision = max(self.standing.revision + 1, int(time.time()))
        standing = amended(self.standing, wanted, keys, self._id, revision, witness=min(self.online))
        proposal, self._lent = Proposal(id=self._id, standing=standing, lends=bool(lent)), lent
        if len(payload := msgspec.json.encode(proposal)) > MAX_SMALL_BYTES:
            raise InputError(f"The standing orders would be over the limit of {MAX_SMALL_BYTES >> 10} KiB.")
        try:
            for waited_ms in self._repeating(lambda: self._operator.publish("proposal", "", payload)):
                progress(self._replies.copy())
                if self._are_ready(waited_ms):
                    break
        except BaseException:
            # If this is lost, as one just before a goodbye may be, nodes refuse changes until the lease ends.
            for _ in range(2):
                self._operator.publish("proposal", "", msgspec.json.encode(replace(proposal, lease_ms=0)))
                time.sleep(0.1)
            raise
        self.standing = standing
        for waited_ms in self._repeating(self._publish):
            late = self.online.keys() & self.outcome().away
            if not late:
                break
            if waited_ms > FOLLOW_MS:
                raise EdgenetError(f"The change stands, but {min(late)} did not confirm it. Run `edgenet doctor`.")
        in_force = {change.key: change.id for change in self.standing.changes}
        if lost := [change.key for change in standing.changes if self._id == change.id != in_force.get(change.key)]:
            raise EdgenetError(f"Another operator changed {names(lost)} at the same time, and that change holds.")
        return self.outcome()

    def _publish(self) -> None:
        """While this operator was stalled, another may have made a change. Both then stand."""
        self.standing = merged(self.standing, self._operator.standing)
        self._operator.publish("standing", "", msgspec.json.encode(self.standing))
        if self._has_published:  # By now, a node that follows something else has more to tell.
            with contextlib.suppress(EdgenetError):
                self._gather()
        self._has_published = True

    def _repeating(self, publish: Callable[[], None]) -> Iterator[float]:
        """Yields the time so far, often."""
        start_ms = due_ms = now_ms()
        while True:
            if now_ms() >= due_ms:
                publish()
                due_ms = now_ms() + 1000 * REPEAT_S
            time.sleep(0.02)
            yield now_ms() - start_ms

    def _are_ready(self, waited_ms: float) -> bool:
        with self._operator.changed:
            replies, heard_ms, states = (
                self._replies.copy(),
                self._operator.heard_ms.copy(),
                self._operator.states.copy(),
            )
        for node, before in self.online.items():
            reply = replies.get(node)
            if reply and reply.refused:
                raise Refused(f"{node} refuses: {reply.refused}\nNothing has changed.")
            is_loading = reply and not reply.phase and reply.fetched_bytes >= (self._lent[0].size if self._lent else 0)
            is_gone = node not in heard_ms or now_ms() - heard_ms[node] > (LOADING_MS if is_loading else FOLLOW_MS)
            if is_gone or states[node].boot != before.boot:
                raise EdgenetError(f"{node} went offline while it was getting ready. Nothing has changed.")
            if not reply and waited_ms > ACKNOWLEDGE_MS:
                raise EdgenetError(
                    f"{node} does not answer. It may belong to `edgenet run`, which takes no orders, or the broker's "
                    "ACL may deny this login. Nothing has changed."
                )
        return all(node in replies and replies[node].phase for node in self.online)
