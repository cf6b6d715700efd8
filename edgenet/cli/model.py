from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from edgenet.cli import options as o
from edgenet.cli.output import print_facts, print_json
from edgenet.errors import EdgenetError

app = typer.Typer(no_args_is_help=True, help="Make and score bundles.")


@app.command()
def build(
    recipe: Annotated[Path, Argument(help="A recipe file.")],
    out: Annotated[Path, Option(metavar="BUNDLE", help="The folder to make.")],
    settings: o.Settings = None,
    as_json: o.Json = False,
) -> None:
    """Train a model with early exits, and write it as a bundle."""
    from edgenet.build.recipe import load_recipe

    plan = load_recipe(recipe, settings or [])
    try:
        from edgenet.build.pipeline import build_bundle
    except ModuleNotFoundError as error:
        raise EdgenetError(f'Building needs {error.name}. In a clone, run: pip install ".[train]"') from None
    bundle = build_bundle(plan, out)
    about = bundle.manifest.about
    print_json(about) if as_json else print_facts(f"Wrote {out} ({bundle.model_id}).", {})


@app.command("eval")
def evaluate(
    bundle: Annotated[str, Argument(help="A bundle's folder, or `demo`.")],
    inputs: o.Inputs = None,
    threshold: Annotated[
        str | None, Option(metavar="T", help="One for all exits, or a list such as 0.9,0.8,0.7. Default: the bundle's.")
    ] = None,
    count: o.Count = None,
    seed: o.Seed = 0,
    out: o.Out = None,
    as_json: o.Json = False,
) -> None:
    """Score a bundle in one process: the reference for a fleet's answers."""
    from edgenet.cli.watch import watch
    from edgenet.lab import evaluate as reference
    from edgenet.lab.feed import schedule_at
    from edgenet.lab.recorder import Recorder

    alone, model = reference.one_process(bundle, threshold)
    feed = o.feed_of(inputs, None, o.ArrivalKind.POISSON, None, count, seed)
    recorder = Recorder(alone, model, schedule_at(None, alone, model, feed), out)
    watch(recorder, lambda: reference.evaluate(model, recorder), out, as_json)
