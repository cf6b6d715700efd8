"""A broker's address, as the topology file spells it."""

from dataclasses import dataclass
from urllib.parse import urlsplit

# For each scheme: whether it uses TLS, and its default port. Other clients write tcp for mqtt, and ssl or tls for
# mqtts.
BROKER_SCHEMES = {
    "mqtt": (False, 1883),
    "mqtts": (True, 8883),
    "tcp": (False, 1883),
    "ssl": (True, 8883),
    "tls": (True, 8883),
    "ws": (False, 80),
    "wss": (True, 443),
}


@dataclass(frozen=True)
class BrokerAddress:
    host: str
    port: int
    tls: bool = False
    # Empty unless the broker is reached over WebSockets.
    path: str = ""

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'ws' if self.path else 'mqtt'}{'s' if self.tls else ''}://{host}:{self.port}{self.path}"

    @classmethod
    def parse(cls, text: str) -> "BrokerAddress":
        """Raises ValueError with the rest of a sentence that starts with the key's name."""
        if "@" in text:
            raise ValueError("holds a login, which does not belong in a topology file")
        try:
            url = urlsplit(text.strip() if "://" in text else f"mqtt://{text.strip()}")
            host, (tls, default_port) = url.hostname or "", BROKER_SCHEMES[url.scheme]
            path = f"{url.path or '/mqtt'}{'?' if url.query else ''}{url.query}" if url.scheme.startswith("ws") else ""
            is_path_right = path.isascii() and " " not in path if path else not url.path.strip("/")
            if host.encode("idna") and " " not in host and url.port != 0 and is_path_right:
                return cls(host, url.port or default_port, tls, path)
        except (ValueError, KeyError):
            pass
        raise ValueError(f'is "{text}", but must look like mqtt://HOST:1883, mqtts://HOST:8883 or wss://HOST:443/mqtt')
