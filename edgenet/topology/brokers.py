"""A broker's address, as the topology file spells it."""

from dataclasses import dataclass
from urllib.parse import urlsplit

_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}


@dataclass(frozen=True)
class BrokerAddress:
    host: str
    port: int
    tls: bool = False

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'mqtts' if self.tls else 'mqtt'}://{host}:{self.port}"

    @classmethod
    def parse(cls, text: str) -> "BrokerAddress":
        """Raises ValueError with the rest of a sentence that starts with the key's name."""
        if "@" in text:
            raise ValueError("holds a login, which does not belong in a topology file")
        try:
            url = urlsplit(text.strip() if "://" in text else f"mqtt://{text.strip()}")
            host, default_port = url.hostname or "", _DEFAULT_PORTS[url.scheme]
            if host.encode("idna") and " " not in host and url.port != 0 and not url.path.strip("/"):
                return cls(host, url.port or default_port, url.scheme == "mqtts")
        except (ValueError, KeyError):
            pass
        raise ValueError(f'is "{text}", but must look like mqtt://HOST:1883 or mqtts://HOST:8883')
