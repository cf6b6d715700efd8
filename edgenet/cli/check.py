from typing import Annotated

from typer import Argument

from edgenet.cli import options as o
from edgenet.cli.output import print_facts, print_json
from edgenet.errors import InputError


def check(
    file: Annotated[str, Argument(help="A topology's file or built-in name, or a bundle's folder or `demo`.")],
    settings: o.Settings = None,
    as_json: o.Json = False,
) -> None:
    """Validate a topology or a bundle, and explain it."""
    from edgenet.lab.explain import explain

    try:
        explanation = explain(file, settings or [])
    except InputError as error:
        if as_json:
            print_json({"valid": False, "errors": str(error).splitlines()})
        raise
    if as_json:
        print_json({"valid": True, "errors": [], **explanation.data})
    else:
        print_facts(f"{file} is a valid {explanation.data['kind']}.", explanation.facts)
