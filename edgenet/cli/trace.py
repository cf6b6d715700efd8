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
    step: Annotated[
        list[str] | None, Option(metavar="SECONDS:RATE", help="The rate from that time on. May be repeated.")
    ] = None,
    burst: Annotated[
        str | None, Option(metavar="EVERY:SECONDS:FACTOR", help="Every so often, the rate times this for so long.")
    ] = None,
    seed: o.Seed = 0,
    out: Annotated[Path | None, Option(metavar="FILE", help="The CSV file. Default: standard output.")] = None,
) -> None:
    """Write an arrival trace."""
    from edgenet.research.lab.feeds.traces import arrival_times, shaped, write_trace

    times = itertools.islice(shaped(arrival_times(rate, arrivals.value, seed), rate, step or [], burst), count)
    if out is None:
        write_trace(sys.stdout, times)
        return
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("w", encoding="utf-8") as file:
            write_trace(file, times)
    except OSError as error:
        raise InputError(f"--out {out}: cannot be written: {error.strerror}.") from None
