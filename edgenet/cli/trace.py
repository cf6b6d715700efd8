import itertools
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from edgenet.cli import options as o
from edgenet.errors import InputError


def trace(
    rate: Annotated[float, Option(metavar="R", help="Arrivals a second.")],
    count: Annotated[int, Option(min=1, max=10**9, metavar="N", help="Arrivals in all.")],
    arrivals: o.Arrivals = o.ArrivalKind.POISSON,
    seed: o.Seed = 0,
    out: Annotated[Path | None, Option(metavar="FILE", help="The CSV file. Default: standard output.")] = None,
) -> None:
    """Write an arrival trace."""
    from edgenet.lab.traces import arrival_times, write_trace

    times = itertools.islice(arrival_times(rate, arrivals.value, seed), count)
    if out is None:
        write_trace(sys.stdout, times)
        return
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("w", encoding="utf-8") as file:
            write_trace(file, times)
    except OSError as error:
        raise InputError(f"--out {out}: cannot be written: {error.strerror}.") from None
