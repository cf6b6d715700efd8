"""The process that runs a local broker. It stops the broker when its own standard input closes.

The pipe closes however the parent ends, even by SIGKILL. Arguments: host, port, and Mosquitto's path or "".
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from edgenet.fabric.transport.brokers.mosquitto import open_config


def _when_orphaned(action: Callable[[], None]) -> None:
    def wait() -> None:
        while os.read(0, 4096):
            pass
        action()

    threading.Thread(target=wait, daemon=True).start()


def _run_mosquitto(program: str, host: str, port: int) -> int:
    with tempfile.TemporaryDirectory(prefix="edgenet-broker-") as folder:
        config = Path(folder, "mosquitto.conf")
        config.write_text(open_config(host, port))
        broker = subprocess.Popen([program, "-c", str(config)], stdin=subprocess.DEVNULL)
        signal.signal(signal.SIGTERM, lambda *_: broker.kill())
        _when_orphaned(broker.kill)
        return broker.wait()


def _run_amqtt(host: str, port: int) -> int:
    import asyncio

    from edgenet.fabric.transport.brokers.amqtt_broker import serve

    _when_orphaned(lambda: os._exit(0))
    asyncio.run(serve(host, port))
    return 0


if __name__ == "__main__":
    _host, _port, _program = sys.argv[1:]
    sys.exit(_run_mosquitto(_program, _host, int(_port)) if _program else _run_amqtt(_host, int(_port)))
