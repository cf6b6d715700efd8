import contextlib
import sys
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from typer import Argument, Option

from edgenet.cli import options as o
from edgenet.cli.output import complain, plain
from edgenet.errors import EdgenetError, InputError

app = typer.Typer(no_args_is_help=True, help="Run dataflow graphs.")


@app.command()
def run(
    graph: Annotated[str, Argument(help="A graph file, a bundle's folder, or `demo`.")],
    node: Annotated[str | None, Option(metavar="NAME", help="Run only this node of a cut graph. Default: all.")] = None,
    count: Annotated[int | None, Option(min=1, metavar="N", help="Iterations. Default: until the sources end.")] = None,
    inputs: o.Inputs = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Write outputs.jsonl and summary.json there.")] = None,
    settings: o.Settings = None,
    credentials: o.Credentials = None,
    broker: o.Broker = o.BrokerKind.AUTO,
    as_json: o.Json = False,
) -> None:
    """Check a graph and run it, printing what its last actors return."""
    from edgenet import tomlfile
    from edgenet.dataflow.analysis import Checked
    from edgenet.dataflow.files import read_graph
    from edgenet.dataflow.nodes import GraphNode, Output
    from edgenet.lab.graph_results import GraphResults
    from edgenet.lab.graphs import Launch, LocalNetwork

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

    runner: GraphNode | LocalNetwork
    # What actors print must not break the JSON.
    with contextlib.suppress(KeyboardInterrupt), contextlib.redirect_stdout(sys.stderr if as_json else stdout):
        if checked.network and node is None:
            runner = LocalNetwork(checked.network, show)
            try:
                runner.run(Launch(graph, settings, count), broker.value)
            finally:
                complain(results.finish(runner.reports, runner.failures))
            if runner.failures:
                raise EdgenetError(f"These nodes failed: {', '.join(runner.failures)}.")
        else:
            runner = GraphNode(checked, node, count, show)
            try:
                runner.run()
            finally:
                complain(results.finish({node or "local": runner.report()}, {}))
