"""Shows a run while it lasts and its summary when it ends, also when it is cut short."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from edgenet.cli.output import plain, print_facts, print_json
from edgenet.errors import EdgenetError
from edgenet.research.lab.reports.recorder import Recorder
from edgenet.research.lab.reports.summary import Summary, headline, percent

MAX_ROWS = 16


def watch(recorder: Recorder, job: Callable[[], None], out: Path | None, as_json: bool) -> Summary:
    try:
        with live_view(recorder):
            job()
    except KeyboardInterrupt:
        raise EdgenetError(f"Stopped after {len(recorder.tally)} of {recorder.schedule.total} inputs.") from None
    finally:
        summary = recorder.finish()
        if summary.inputs:
            print_json(summary) if as_json else _print_summary(summary, out)
    return summary


def _print_summary(summary: Summary, out: Path | None) -> None:
    report = {"Report": str(out / "report.html")} if out else {}
    print_facts(f"{summary.name} ({summary.mode})", headline(summary) | report)


@contextlib.contextmanager
def live_view(recorder: Recorder, keep: bool = False) -> Iterator[None]:
    """Shows the run's progress on a terminal. With `keep`, the last frame stays, and is printed even to a file."""
    console = Console(stderr=True)
    if not (console.is_terminal or keep):
        yield
        return
    with Live(console=console, get_renderable=lambda: _frame(recorder), transient=not keep, redirect_stdout=False):
        yield


def _frame(recorder: Recorder) -> RenderableType:
    tally, total, rules = recorder.tally, recorder.schedule.total, recorder.topology.policy.queue
    right = percent(tally.right / tally.labelled if tally.labelled else None)
    progress = Text(f"  {len(tally)} of {total} inputs, {tally.statuses['dropped']} dropped, accuracy {right}")
    table = Table("  node", "queues", "", "threshold", "stages run", box=None, header_style="dim", pad_edge=False)
    for node in recorder.topology.nodes[:MAX_ROWS]:
        if state := recorder.states.get(node):
            queued = state.input_queue + state.output_queue
            colour = "red" if queued >= rules.t_queue2 else "green"
            bar = ProgressBar(rules.t_queue3, queued, width=30, complete_style=colour, finished_style=colour)
            figures = (f"{queued:3}", f"{state.threshold:.2f}", str(state.counts.get("stages_run", 0)))
            table.add_row(Text(plain(f"  {node}")), bar, *figures)
    return Group(progress, table) if table.rows else progress
