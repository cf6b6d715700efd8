"""Tests a broker by sending messages through it and back, since a broker tells a client little about its limits."""

import contextlib
import queue
import secrets
import statistics
import time
from collections.abc import Iterator

from edgenet.clock import now_ms
from edgenet.fabric.topology.brokers import BrokerAddress
from edgenet.fabric.transport.client.connection import CONNECT_S, Connection, login_remedy, try_all
from edgenet.fabric.transport.security.credentials import Credentials
from edgenet.fabric.wire.messages import CHUNK_BYTES
from edgenet.fabric.wire.topics import Topics
from edgenet.ops.finding import Finding

# Test sizes: just over the default limit of Mosquitto 2.1, and one chunk of a token with its header.
PICTURE_BYTES, TOKEN_BYTES = 2_100_000, CHUNK_BYTES + 500
# A delay over NAGLE_MS shows Nagle's algorithm, since a delayed TCP acknowledgement takes 40 ms.
NAGLE_MS, ROUNDS = 25.0, 9
ECHO_S, LARGE_ECHO_S = 3.0, 30.0


class _Echo:
    def __init__(self, broker: BrokerAddress, topic: str, login: Credentials | None) -> None:
        self._topic = topic
        # The size of each message that comes back, and None for a change in the connection.
        self._heard: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self.connection = Connection(
            broker,
            [topic],
            lambda _topic, payload, _retained: self._heard.put(len(payload)),
            lambda: None if self.connection.up else self._heard.put(None),
            credentials=login,
            max_bytes=2 * PICTURE_BYTES,
        )
        self.other = Connection(broker, [], lambda *_: None, lambda: None, credentials=login)

    def second_trip_ms(self) -> float:
        """Times a message that closely follows another, to detect Nagle's algorithm on the broker.

        With Nagle on, the second message waits for the delayed TCP acknowledgement of the first. The second is sent on
        another connection, because anything sent on the receiving connection would carry that acknowledgement.
        """
        self.round_trip_ms(1)
        started_ms = now_ms()
        self.other.publish(self._topic, b".")
        self._heard.get(timeout=ECHO_S)
        return now_ms() - started_ms

    def round_trip_ms(self, *sizes: int, timeout_s: float = ECHO_S) -> float | None:
        """Returns None if a message was lost. Raises queue.Empty on a timeout. The last size must be the smallest."""
        give_up_ms = now_ms() + 1000 * CONNECT_S
        while not self.connection.up and now_ms() < give_up_ms:
            time.sleep(0.02)
        while not self._heard.empty():
            self._heard.get()
        started_ms, heard = now_ms(), list[int | None]()
        for size in sizes:
            self.connection.publish(self._topic, bytes(size))
        while not heard or heard[-1] not in (None, sizes[-1]):
            heard.append(self._heard.get(timeout=timeout_s))
        return now_ms() - started_ms if heard == list(sizes) else None


def check_broker(broker: BrokerAddress, topics: Topics, party: str, login: Credentials | None) -> Iterator[Finding]:
    """`party` is the node or the operator whose topics this login may use."""
    echo = _Echo(broker, topics.of(party, "control", f"{party}/probe-{secrets.token_hex(4)}"), login)
    try_all([echo.connection, echo.other])
    with contextlib.closing(echo.connection), contextlib.closing(echo.other):
        problem = echo.connection.problem or "no answer"
        if echo.connection.up:
            yield from _check_passage(echo, str(broker), _acl_remedy(topics, login))
        elif echo.connection.failure.is_refusal:
            is_acl = "ACL" in problem
            remedy = _acl_remedy(topics, login) if is_acl else login_remedy(login, echo.connection.failure)
            yield Finding("broker_refuses", str(broker), f"It does not let this machine in: {problem}.", remedy)
        else:
            remedy = "Start it, and check `brokers`, the firewall, and that it does not listen on loopback only."
            yield Finding("broker_unreachable", str(broker), f"It cannot be reached: {problem}.", remedy)


def _acl_remedy(topics: Topics, login: Credentials | None) -> str:
    if login and login.role:
        return "Run `edgenet broker init` for this fleet again, copy its files to the broker, and restart that."
    who = f"the user {login.login[0]}" if login and login.login else "this client"
    return f"In the broker's own access rules, let {who} publish and subscribe to {topics.root}/#."


def _check_passage(echo: _Echo, broker: str, acl_remedy: str) -> Iterator[Finding]:
    single = []
    with contextlib.suppress(queue.Empty):
        single = [ms for _ in range(ROUNDS) if (ms := echo.round_trip_ms(1)) is not None]
    if not single:
        problem = "It takes this login, but its ACL denies the fleet's topics."
        yield Finding("broker_refuses", broker, problem, acl_remedy)
        return
    with contextlib.suppress(queue.Empty):
        delay_ms = statistics.median(echo.second_trip_ms() for _ in range(ROUNDS)) - statistics.median(single)
        if delay_ms > NAGLE_MS:
            remedy = (
                "Turn on TCP_NODELAY in the broker's settings, and restart it. In Mosquitto: `set_tcp_nodelay true`."
            )
            yield Finding("nagle", broker, f"It holds small messages back for {delay_ms:.0f} ms.", remedy)
    with contextlib.suppress(queue.Empty):
        if echo.round_trip_ms(PICTURE_BYTES, 1, timeout_s=LARGE_ECHO_S) is None:
            passes_tokens = echo.round_trip_ms(TOKEN_BYTES, 1, timeout_s=LARGE_ECHO_S) is not None
            lost = "2.1 MB, so large pictures are lost" if passes_tokens else "121 KB, so nodes cannot pass work on"
            remedy = "Raise the broker's largest packet to 40 MB, and restart it. "
            remedy += "In Mosquitto: `max_packet_size 40000000`, and no `message_size_limit`."
            yield Finding("packet_limit", broker, f"It passes no message of {lost}.", remedy)
