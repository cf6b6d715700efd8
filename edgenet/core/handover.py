"""While a node changes models it runs a core for each. This says which of them a message is for."""

from collections.abc import Mapping

from msgspec import Struct

from edgenet.core.state_machine import Core
from edgenet.wire.envelopes import MessageArrived
from edgenet.wire.messages import unpack
from edgenet.wire.tensors import Malformed


class _Envelope(Struct):
    stream: str = ""
    boot: str = ""
    request: int = -1


def addressees(message: MessageArrived, cores: Mapping[str, Core], current: str) -> list[str]:
    """`cores` are by model. What is for none of them goes to the current one, which refuses and counts it."""
    if message.address.kind not in ("work", "answer"):
        return list(cores)
    try:
        envelope = unpack(message.payload, _Envelope)
    except Malformed:
        return [current]
    for model, core in cores.items():
        if envelope.stream.endswith(f".{model}") or core.requests.get(envelope.boot, envelope.request):
            return [model]
    return [current]
