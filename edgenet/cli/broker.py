import contextlib
import shlex
import time
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from edgenet.cli import options as o
from edgenet.cli.output import print_facts, print_json
from edgenet.errors import EdgenetError

app = typer.Typer(no_args_is_help=True, help="Start an MQTT broker, or write a secured set-up for one.")


@app.command()
def run(
    host: Annotated[str, Option(metavar="ADDRESS", help="Where to listen; 0.0.0.0 for every network.")] = "127.0.0.1",
    port: Annotated[
        int, Option(min=0, max=65535, metavar="N", help="0 takes any free one. MQTT's usual one is 1883.")
    ] = 0,
    allow_anonymous: Annotated[
        bool, Option("--allow-anonymous", help="Needed beyond loopback: anyone there can use the broker.")
    ] = False,
    broker: o.Broker = o.BrokerKind.AUTO,
) -> None:
    """Run a broker until it is stopped. It is Mosquitto, or amqtt where that is not installed."""
    from edgenet.fabric.transport.brokers.local import LocalBroker

    with contextlib.suppress(KeyboardInterrupt), LocalBroker(broker.value, host, port, allow_anonymous) as local:
        print(f"{local.name} is listening on {local.address}", flush=True)
        while local.running:
            time.sleep(0.2)
        raise EdgenetError(f"{local.name} ended unexpectedly.")


@app.command()
def init(
    topology: Annotated[str, Argument(metavar="TOPOLOGY", help="A topology file or name, or a cut graph's file.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where the set-up is, or is to be. Keep it private.")],
    client: Annotated[
        list[str] | None, Option(metavar="NAME", help="Add one who sends inputs, and reads results.")
    ] = None,
    operator: Annotated[list[str] | None, Option(metavar="NAME", help="Add one who may also watch and steer.")] = None,
    pictures: Annotated[
        list[str] | None, Option(metavar="NAME", help="Let this client or operator read snapshots and previews.")
    ] = None,
    no_pictures: Annotated[list[str] | None, Option(metavar="NAME", help="Take that right away again.")] = None,
    topic: Annotated[
        list[str] | None,
        Option(metavar="NAME=FILTER", help="Other topics that it may use, in place of its earlier ones."),
    ] = None,
    revoke: Annotated[list[str] | None, Option(metavar="NAME", help="Shut this identity out.")] = None,
    renew: Annotated[
        list[str] | None, Option(metavar="NAME", help="Give it a new key, and revoke its old one.")
    ] = None,
    at: Annotated[str | None, Option(metavar="PATH", help="Where DIR/broker will be on the broker's machine.")] = None,
    settings: o.Settings = None,
    credentials: o.Credentials = None,
    as_json: o.Json = False,
) -> None:
    """Write a Mosquitto set-up with TLS, identities and ACLs. Run it again to add or revoke."""
    from edgenet.fabric.transport.security.setup import Setup
    from edgenet.ops.parties import parties_of

    fleet, members = parties_of(topology, settings or [])
    named = {"client": client or [], "operator": operator or []}
    parties = [(name, role) for role, names in named.items() for name in names]
    rights = dict.fromkeys(pictures or [], True) | dict.fromkeys(no_pictures or [], False)
    topics: dict[str, list[str]] = {}
    for name, _, text in (word.partition("=") for word in topic or []):
        topics.setdefault(name, []).extend(filter(None, [text.strip()]))
    outcome = Setup(out).write(fleet, members, parties, revoke or [], renew or [], at, rights, topics)
    if as_json:
        print_json(outcome)
        return
    facts = {
        "Added": outcome.added,
        "Kept": outcome.kept,
        "Shut out": outcome.revoked,
        "See pictures": outcome.pictures,
    }
    steps = {f"Broker {address}": f"mosquitto -c {shlex.quote(path)}" for address, path in outcome.brokers.items()}
    steps["Each party"] = f"gets its own folder of {out / 'identities'}, for --credentials"
    if outcome.kept or outcome.revoked:
        steps["Running brokers"] = "need the new files, and a restart"
    print_facts(f"{out} secures {fleet}.", {key: ", ".join(names) for key, names in facts.items() if names} | steps)
