"""The brokers that edgenet starts behave alike."""

import asyncio

from programs import Listener, until

from edgenet.fabric.topology.brokers import BrokerAddress
from edgenet.fabric.transport.brokers import amqtt_broker
from edgenet.fabric.transport.brokers.local import LocalBroker, free_port


def first_heard(address, own_filter):
    """By a client that comes after another, which listens to a retained message."""
    with Listener(address, "yard/#") as earlier:
        for topic in ("yard/cam1/status", "yard/cam1/state"):
            earlier.publish(topic, topic.encode(), retain=True)
            earlier.next()
        with Listener(address, own_filter) as later:
            return [later.next(), later.publish("yard/nano2/state", b"live") and later.next()]


def test_a_retained_message_comes_once_and_only_to_its_subscribers(broker_kind):
    with LocalBroker(broker_kind) as local:
        assert first_heard(local.address, "yard/+/state") == [b"yard/cam1/state", b"live"]


def test_amqtt_forgets_a_client_that_has_left():
    async def filters_over_time():
        address = BrokerAddress("127.0.0.1", free_port())
        broker = amqtt_broker.broker_on(address.host, address.port)
        await broker.start()
        with await asyncio.to_thread(Listener, address, "yard/#") as listener:
            before = list(broker.subscriptions)
            await asyncio.to_thread(listener.__exit__)
        await asyncio.to_thread(until, lambda: not broker.sessions)
        after = list(broker.subscriptions)
        await broker.shutdown()
        return before, after

    assert asyncio.run(filters_over_time()) == (["yard/#"], [])
