import contextlib
import sys
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from typer import Argument, Option

from edgenet.cli import options as o
from edgenet.cli.output import complain, plain, print_facts, print_json
from edgenet.errors import EdgenetError, InputError
from edgenet.files import expanded

app = typer.Typer(no_args_is_help=True, help="Run and tune dataflow graphs.")


GraphName = Annotated[str, Argument(metavar="GRAPH", help="A graph file, a bundle's folder, or `demo`.")]


@app.command()
def run(
    graph: GraphName,
    node: Annotated[str | None, Option(metavar="NAME", help="Run only this node of a cut graph. Default: all.")] = None,
    count: Annotated[int | None, Option(min=1, metavar="N", help="Iterations. Default: until the sources end.")] = None,
    inputs: o.Inputs = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Write outputs.jsonl and summary.json there.")] = None,
    settings: o.Settings = None,
    credentials: o.Credentials = None,
    broker: o.Broker = o.BrokerKind.AUTO,
    as_json: o.Json = False,
) -> None:
    """Check a graph and run it. It prints what the last actors return."""
    from edgenet import tomlfile
    from edgenet.dataflow.analysis import Checked
    from edgenet.dataflow.files import read_graph
    from edgenet.dataflow.nodes import GraphNode, Output
    from edgenet.lab.fleets.local_graph import GraphLaunch, LocalGraph
    from edgenet.lab.reports.graph_results import GraphResults

    if inputs and Path(graph).is_file() and "bundle" not in map(str.lower, tomlfile.read_table(Path(graph))):
        raise InputError(f"--inputs feeds a bundle, and {graph} has none. Give its source's args with --set.")
    settings = [*(settings or []), *(tomlfile.as_settings({"bundle.inputs": inputs}) if inputs else [])]
    application = read_graph(graph, settings)
    checked = Checked(application)
    checked.require_sound()
    results, stdout = GraphResults(application.name, out), sys.stdout

    def show(output: Output) -> None:
        line = results.add(output).decode()
        if out is None:
            where = " ".join(filter(None, [output.node, output.device and f"from {output.device}", output.actor]))
            value = msgspec.json.decode(line, type=dict[str, msgspec.Raw])["value"]
            print(
                line if as_json else plain(f"{where} {output.index}: {bytes(value).decode()}"), file=stdout, flush=True
            )

    runner: GraphNode | LocalGraph
    # What actors print must not break the JSON.
    with contextlib.suppress(KeyboardInterrupt), contextlib.redirect_stdout(sys.stderr if as_json else stdout):
        if checked.network and node is None:
            runner = LocalGraph(checked.network, show)
            try:
                runner.run(GraphLaunch(graph, settings, count), broker.value)
            finally:
                complain(results.finish(runner.reports, runner.failures))
            if runner.failures:
                raise EdgenetError(f"These nodes failed: {', '.join(runner.failures)}.")
        else:
            runner = GraphNode(checked, node, count, show)
            try:
                runner.run()
            finally:
                complain(results.finish({node or "local": (report := runner.report())}, {}))
            if report.counts.keys() == {"lost_no_server"}:
                raise EdgenetError(f"{node} never reached a server, so all of its tokens were lost.")


@app.command()
def explore(
    graph: GraphName,
    out: Annotated[Path | None, Option(metavar="FILE.toml", help="Write the graph with the best mapping.")] = None,
    count: Annotated[int, Option(min=2, max=100_000, metavar="N", help="Iterations to trace, at most.")] = 100,
    profile: Annotated[
        Path | None, Option(metavar="FILE", help="Also weigh cuts, with the server and the link of this profile.")
    ] = None,
    share_inputs: o.ShareInputs = None,
    settings: o.Settings = None,
    as_json: o.Json = False,
) -> None:
    """Search for a graph's quickest mapping. Its actors run here, several times over."""
    from edgenet.plan.graphs.explore import Exploration

    if out and (out.is_dir() or out.resolve() == expanded(graph).resolve()):
        raise InputError(f"--out {out}: must be a file, and not the graph's own, whose comments would be lost.")
    with contextlib.redirect_stdout(sys.stderr):
        exploration = Exploration(graph, settings or [], count, profile, share_inputs)
    if out:
        exploration.write(out)
    print_json(exploration.outcome) if as_json else print_facts(exploration.title, exploration.facts())
    if out:
        complain(f"Wrote {out}. Run it with: edgenet graph run {out}")
