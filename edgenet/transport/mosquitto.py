"""The text of Mosquitto's files, in options that 2.0 and 2.1 both know."""

import ipaddress
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath

from edgenet.topology.brokers import BrokerAddress
from edgenet.wire.topics import OPERATOR, Kind, Topics

_COMMON = [
    "set_tcp_nodelay true",
    "max_packet_size 40000000",  # 2.1 would stop at 2 MB, which is less than a camera's picture.
    "persistence false",
    "log_dest stderr",
    "log_type error",
]
_TO_ALL: tuple[Kind, ...] = ("state", "status", "results", "accepted")
_TO_ONE: tuple[Kind, ...] = ("work", "answer", "control", "edge")
_INPUTS: tuple[Kind, ...] = ("input", "offer")


def open_config(host: str, port: int) -> str:
    return "\n".join([f"listener {port} {host}", "allow_anonymous true", *_COMMON]) + "\n"


def secured_config(broker: BrokerAddress, folder: PurePath, stem: str, user: str | None) -> str:
    """A certificate is the only way in, and its name is the identity that the ACL goes by."""
    files = {"cafile": "ca.crt", "crlfile": "revoked.crl", "certfile": f"{stem}.crt", "keyfile": f"{stem}.key"}
    lines = [
        f"# For {broker}. `edgenet broker init` writes this file anew each time.",
        *([f"user {user}"] if user else []),
        f"listener {broker.port} {_loopback(broker.host)}".strip(),
        *(f"{option} {folder / name}" for option, name in files.items()),
        "require_certificate true",
        "use_identity_as_username true",
        "allow_anonymous false",
        f"acl_file {folder / 'acl'}",
        *_COMMON,
        "log_type warning",
        "log_type notice",
    ]
    return "\n".join(lines) + "\n"


def _loopback(host: str) -> str:
    """The address to listen on, if it is a loopback one; otherwise none, for every network."""
    try:
        return host if host == "localhost" or ipaddress.ip_address(host).is_loopback else ""
    except ValueError:
        return ""


def acl(fleets: Mapping[str, Sequence[str]], roles: Mapping[str, str]) -> str:
    """`fleets` has each one's nodes. Clients and operators serve all of them. Whatever it does not list is denied."""
    lines = ["# `edgenet broker init` writes this file anew each time."]
    for name, role in roles.items():
        own = (fleet for fleet, nodes in fleets.items() if role != "node" or name in nodes)
        rights = (right for fleet in own for right in _rights(Topics(fleet), name, role))
        lines += ["", f"user {name}", *(f"topic {right}" for right in rights)]
    return "\n".join(lines) + "\n"


def _rights(topics: Topics, name: str, role: str) -> Iterator[str]:
    orders = f"{topics.of(OPERATOR, 'experiment').rpartition('/')[0]}/#"
    if role == "node":
        yield from (f"write {topics.of(name, kind)}" for kind in _TO_ALL)
        yield from (f"write {topics.of(name, kind, '#')}" for kind in _TO_ONE)
        yield from (f"read {topics.of('+', kind)}" for kind in _TO_ALL[:2])
        yield from (f"read {topics.of('+', kind, f'{name}/#')}" for kind in _TO_ONE)
        yield from (f"read {topics.of(name, kind, '#')}" for kind in _INPUTS)
        yield f"read {orders}"
        return
    # `+` stands for the operator's level too, so a client's rights would reach there without these.
    yield from (f"deny {topics.of(OPERATOR, kind, '#')}" for kind in _INPUTS)
    yield from (f"write {topics.of('+', kind, '#')}" for kind in _INPUTS)
    yield from (f"read {topics.of('+', kind)}" for kind in (_TO_ALL if role == "operator" else _TO_ALL[2:]))
    if role == "operator":
        yield from (f"readwrite {orders}", f"read {topics.of('+', 'control', OPERATOR)}")
