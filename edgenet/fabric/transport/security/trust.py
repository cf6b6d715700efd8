"""Decides whether a broker is trusted: its clients must log in, or it is reachable only from this machine."""

import psutil

from edgenet.fabric.topology.brokers import BrokerAddress
from edgenet.fabric.topology.listening import is_loopback
from edgenet.fabric.transport.security.credentials import Credentials


def is_trusted(broker: BrokerAddress, login: Credentials | None) -> bool:
    if login and (login.login or (broker.tls and login.has_certificate)):
        return True
    return is_loopback(broker.host) and not _is_open_to_the_network(broker.port)


def _is_open_to_the_network(port: int) -> bool:
    """A broker that is reached as 127.0.0.1 may well listen on 0.0.0.0 too, on that port or on another.

    Linux says which process has a socket only to that process's user and to root. Others can check only the port.
    """
    listening = [one for one in psutil.net_connections("tcp") if one.status == psutil.CONN_LISTEN]
    # Under socket activation, the init process holds the sockets of many services.
    owners = {one.pid for one in listening if one.laddr and one.laddr.port == port} - {None, 1}
    own = (one.laddr for one in listening if one.laddr and (one.laddr.port == port or one.pid in owners))
    return any(not is_loopback(address.ip) for address in own)
