import contextlib
import time
from typing import Annotated

import typer
from typer import Option

from edgenet.cli import options as o
from edgenet.errors import EdgenetError

app = typer.Typer(no_args_is_help=True, help="Start an MQTT broker.")


@app.command()
def run(
    host: Annotated[str, Option(metavar="ADDRESS", help="Where to listen; 0.0.0.0 for every network.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 takes any free one.")] = 0,
    allow_anonymous: Annotated[
        bool, Option("--allow-anonymous", help="Needed beyond loopback: anyone there can use the broker.")
    ] = False,
    broker: o.Broker = o.BrokerKind.AUTO,
) -> None:
    """Run Mosquitto, or amqtt where that is not installed, until stopped."""
    from edgenet.transport.broker import LocalBroker

    with contextlib.suppress(KeyboardInterrupt), LocalBroker(broker.value, host, port, allow_anonymous) as local:
        print(f"{local.name} is listening on {local.address}", flush=True)
        while local.running:
            time.sleep(0.2)
        raise EdgenetError(f"{local.name} ended unexpectedly.")
