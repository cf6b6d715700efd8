from pathlib import Path
from typing import Annotated

from typer import Option

from edgenet.cli import options as o
from edgenet.cli.output import complain, print_json
from edgenet.errors import EdgenetError


def demo(
    seed: o.Seed = 0,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Keep both runs' files, in DIR/single and DIR/mesh3.")
    ] = None,
    broker: o.Broker = o.BrokerKind.AUTO,
    as_json: o.Json = False,
) -> None:
    """Watch one device and a mesh of three take the same trace."""
    from edgenet.cli.watch import live_view
    from edgenet.research.lab import demo as script
    from edgenet.research.lab.fleets.local import run_locally

    complain(script.INTRODUCTION)
    summaries = {}
    for name, title in script.FLEETS.items():
        bundle, recorder = script.prepare(name, seed, out)
        complain(f"\n{title}")
        try:
            with live_view(recorder, keep=True):
                run_locally(bundle, recorder, broker.value)
        except KeyboardInterrupt:
            raise EdgenetError("Stopped.") from None
        summaries[name] = recorder.finish()
    if as_json:
        print_json(summaries)
    else:
        print(script.comparison(summaries) + (f"\nReports: {out}/*/report.html" if out else ""))
