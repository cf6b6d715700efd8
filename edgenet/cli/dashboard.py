import contextlib
from typing import Annotated

from typer import Option

from edgenet.cli import options as o


def dashboard(
    topology: o.TopologyName,
    host: Annotated[str, Option(metavar="ADDRESS", help="Where to listen; 0.0.0.0 for every network.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 takes any free one.")] = 8642,
    allow_anonymous: Annotated[
        bool, Option("--allow-anonymous", help="Needed beyond loopback: anyone there can read the results.")
    ] = False,
    settings: o.Settings = None,
    credentials: o.Credentials = None,
) -> None:
    """Serve a web page that follows a running fleet."""
    from edgenet.ops.dashboard import Dashboard
    from edgenet.ops.view import FleetView
    from edgenet.topology.load import read_topology

    view = FleetView(read_topology(topology, settings or []).without_model())
    with (
        contextlib.suppress(KeyboardInterrupt),
        Dashboard(view.snapshot, host, port, allow_anonymous) as page,
        view.operator,
    ):
        print(f"The dashboard is at {page.url}", flush=True)
        page.serve_forever()
