"""amqtt's broker, for machines without Mosquitto, with two bugs fixed.

Both fixes use amqtt's private names. tests/fabric/test_brokers.py covers the fixes.
"""

import asyncio
import logging
from typing import Any

from amqtt.broker import Broker
from amqtt.session import Session


class _PatchedBroker(Broker):  # type: ignore[misc]
    async def _publish_retained_messages_for_subscription(
        self, subscription: tuple[str, int], session: Session
    ) -> None:
        """amqtt runs this for all clients' filters at a new connection, which hangs if a filter is added meanwhile."""
        if any(subscriber is session for subscriber, _ in self._subscriptions.get(subscription[0], ())):
            await super()._publish_retained_messages_for_subscription(subscription, session)

    async def _handle_disconnect(self, client_session: Session, *more: Any, **named: Any) -> None:
        """amqtt keeps the filters of a client that has left, and tries each on every message."""
        await super()._handle_disconnect(client_session, *more, **named)
        name = client_session.client_id or ""
        if client_session.clean_session and self._sessions.get(name, (None,))[0] is client_session:
            await self._delete_session(name)


def broker_on(host: str, port: int) -> Broker:
    bind = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    anonymous = {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}}
    return _PatchedBroker({"listeners": {"default": {"type": "tcp", "bind": bind}}, "plugins": anonymous})


async def serve(host: str, port: int) -> None:
    """Runs the broker until the process ends."""
    logging.disable()
    await broker_on(host, port).start()
    await asyncio.Event().wait()
