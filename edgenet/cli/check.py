from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from edgenet.cli import options as o
from edgenet.cli.output import print_facts, print_json
from edgenet.errors import InputError


def check(
    file: Annotated[
        str, Argument(metavar="FILE", help="A topology's file or name, a graph file, a .xdf network, or a bundle.")
    ],
    draw: Annotated[Path | None, Option(metavar="FILE.svg", help="Draw a graph, or a bundle's.")] = None,
    rate: Annotated[float, Option(min=0, max=1e6, metavar="R", help="Inputs a second, for the bandwidth.")] = 10,
    settings: o.Settings = None,
    credentials: o.Credentials = None,
    as_json: o.Json = False,
    include: o.Include = None,
) -> None:
    """Validate a topology, a bundle, a graph or a CAL network, and explain it."""
    from edgenet.ops.check.explain import explain

    try:
        explanation = explain(file, o.with_cal_options(file, settings, include=include), rate, draw)
    except InputError as error:
        if as_json:
            print_json({"valid": False, "errors": str(error).splitlines()})
        raise
    if as_json:
        print_json({"valid": True, "errors": [], **explanation.data})
    else:
        print_facts(f"{file} is a valid {explanation.data['kind']}.", explanation.facts)
