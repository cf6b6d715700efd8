"""Checks listening addresses. A page with no login is served only on loopback, unless the user allows more."""

import ipaddress
from collections.abc import Iterator
from urllib.parse import urlsplit

from edgenet.fabric.topology.schema import Node


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def metrics_address(node: Node) -> tuple[str, int] | None:
    """Returns the host and port of `metrics_listen`. Raises ValueError if it is neither HOST:PORT nor a port."""
    if node.metrics_listen is None:
        return None
    text = str(node.metrics_listen).strip()
    url = urlsplit(f"//:{text}" if text.isdecimal() else f"//{text}")
    if not url.port or url.path:
        raise ValueError(text)
    return url.hostname or "127.0.0.1", url.port


def metrics_mistakes(node: Node) -> Iterator[str]:
    try:
        address = metrics_address(node)
    except ValueError:
        yield f'metrics_listen is "{node.metrics_listen}", but must be a port, or look like "127.0.0.1:9464".'
        return
    if address and not (is_loopback(address[0]) or node.metrics_allow_anonymous):
        yield f"metrics_listen lets anyone who reaches {address[0]} read them. Add metrics_allow_anonymous = true."
