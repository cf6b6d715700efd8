"""What `run`, `replay` and `simulate` share: one run, or a sweep of them."""

from collections.abc import Callable
from pathlib import Path

from edgenet.bundle.manifest import Bundle
from edgenet.cli.output import complain, plain, print_json
from edgenet.cli.watch import live_view, watch
from edgenet.errors import EdgenetError
from edgenet.lab.feeds.schedule import schedule_at
from edgenet.lab.reports.recorder import Recorder
from edgenet.lab.sweep import as_csv, cases_of, forget_earlier_runs, rows_of
from edgenet.topology.load import load_topology
from edgenet.wire.experiments import Feed

# It also gets the settings of its case.
Play = Callable[[Bundle, Recorder, list[str]], None]


def play_all(
    play: Play,
    topology: str,
    settings: list[str],
    feed: Feed,
    sweeps: list[str],
    repeat: int,
    out: Path | None,
    as_json: bool,
    node: str | None = None,
) -> None:
    if not sweeps and repeat == 1:
        fleet, bundle = load_topology(topology, settings)
        recorder = Recorder(fleet, bundle, schedule_at(node, fleet, bundle, feed), out)
        watch(recorder, lambda: play(bundle, recorder, settings), out, as_json)
        return
    cases = cases_of(sweeps, repeat)
    for case in cases:  # A mistake in the last case must not show only after the first have run.
        schedule_at(node, *case.load(topology, settings), case.feed(feed, 0))
    try:
        for number, case in enumerate(cases, start=1):
            fleet, bundle = case.load(topology, settings)
            for turn in range(repeat):
                complain(
                    f"Case {number} of {len(cases)}, run {turn + 1}: " + " ".join(map("=".join, case.values.items()))
                )
                schedule = schedule_at(node, fleet, bundle, case.feed(feed, turn))
                folder = out and out / f"case{number}-run{turn + 1}"
                recorder = Recorder(fleet, bundle, schedule, folder)
                with live_view(recorder):
                    play(bundle, recorder, [*settings, *case.settings])
                case.summaries.append(recorder.finish())
                if out and folder:
                    if number == 1 and not turn:
                        forget_earlier_runs(out, folder)
                    (out / "sweep.csv").write_text(as_csv(cases), encoding="utf-8")
    except KeyboardInterrupt:
        raise EdgenetError("Stopped. The table has the runs that ended.") from None
    finally:
        print_json(list(rows_of(cases))) if as_json else print(plain(as_csv(cases)), end="")
