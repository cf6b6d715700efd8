"""Every public name of this release, a line each: python tests/surface.py > tests/released/VERSION/surface.txt"""

import dataclasses
import enum
import inspect
import re
import typing
from pathlib import Path

import msgspec
import typer
from msgspec import inspect as types

import edgenet
from edgenet import dataflow
from edgenet.agent.sinks.metrics import Metrics
from edgenet.build.recipe import Recipe
from edgenet.bundle.manifest import Manifest
from edgenet.cal.files import CalFile
from edgenet.cli.commands import app
from edgenet.dataflow.nodes import Report
from edgenet.dataflow.schema import DEVICE, SERVER, GraphFile
from edgenet.dataflow.wiring import Finding
from edgenet.lab.reports.summary import Summary
from edgenet.lab.simulator.streams import StreamsReport
from edgenet.lab.sweep import Case
from edgenet.ops import doctor, rollout, selftest
from edgenet.ops.view import Snapshot
from edgenet.plan.graphs import explore
from edgenet.plan.plans import Plan
from edgenet.plan.profile import Profile
from edgenet.release import MODELS
from edgenet.topology.load import built_in_names
from edgenet.topology.schema import TopologyFile
from edgenet.transport.security import setup
from edgenet.wire import events, experiments, measuring, messages, orders, topics, values
from edgenet.wire.results import Reason, Result

# Users write these, so their defaults count too.
FILES = {"topology": TopologyFile, "recipe": Recipe, "graph": GraphFile, "profile": Profile, "manifest": Manifest}
FILES["cal"] = CalFile
REPORTS = {
    "result": Result,
    "summary": Summary,
    "plan": Plan,
    "graph-output": dataflow.Output,
    "graph-node": Report,
    "graph-explore": explore.Outcome,
    "event": events.Event,
    "counts": events.StreamCounts,
    "caption": events.Caption,
    "top": Snapshot,
    "simulate-streams": StreamsReport,
    "selftest": selftest.Report,
    "doctor": doctor.Diagnosis,
    "set": rollout.Outcome,
    "broker-init": setup.Outcome,
}
MESSAGES = {
    "state": messages.State,
    "chunk": messages.Chunk,
    "token": messages.Token,
    "answer": messages.Answer,
    "outputs": messages.OutputTensors,
    "credit": messages.Credit,
    "ping": messages.Ping,
    "pong": messages.Pong,
    "confirmation": messages.Confirmation,
    "value": values.Numbered,
    "standing": orders.DesiredState,
    "proposal": orders.Proposal,
    "fetch": orders.Fetch,
    "piece": orders.Piece,
    "experiment": experiments.Experiment,
    "measure": measuring.Measure,
    "measured": measuring.Measured,
}


def commands(command=None, path="edgenet"):
    command = command or typer.main.get_command(app)
    yield f"command {path}"
    for place, argument in enumerate(one for one in command.params if one.param_type_name == "argument"):
        yield f"command {path} argument {place} {'needed' if argument.required else 'optional'}"
    for option in (one for one in command.params if one.param_type_name == "option"):
        default = option.default.value if isinstance(option.default, enum.Enum) else option.default
        for flag in (*option.opts, *option.secondary_opts):
            yield f"command {path} {flag}{' repeated' * option.multiple} = {'needed' if option.required else default}"
        choices = type(option.default) if isinstance(option.default, enum.Enum) else ()
        yield from (f"command {path} {option.opts[0]} takes {choice.value}" for choice in choices)
        yield from [f"command {path} {option.opts[0]} from {option.envvar}"] * bool(option.envvar)
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


def parameters(path, function):
    for place, one in enumerate(inspect.signature(function).parameters.values()):
        where = place if one.kind is one.POSITIONAL_OR_KEYWORD else "keywords" if one.kind is one.VAR_KEYWORD else "*"
        if one.name != "self":
            yield f"python {path}({where}: {one.name}{'' if one.default is one.empty else f' = {one.default!r}'})"


def python(path, thing):
    yield f"python {path}"
    if inspect.isfunction(thing):
        yield from parameters(path, thing)
    elif dataclasses.is_dataclass(thing) or hasattr(thing, "__struct_fields__"):
        yield from (f"python {path}.{name}" for name in thing.__annotations__)
    elif inspect.isclass(thing) and issubclass(thing, Exception):
        yield from (f"python {path} is {base.__name__}" for base in thing.__mro__[1:-2])
    elif inspect.isclass(thing):
        for name, method in vars(thing).items():
            is_public = name[0] != "_" or (name in ("__init__", "__enter__") and thing is not edgenet.Scheduler)
            if inspect.isfunction(method) and is_public:
                yield from python(f"{path}.{name}", method)


def fields(path, kind, with_defaults=False):
    match kind:
        case types.StructType() | types.DataclassType() | types.TypedDictType():
            yield from [f"{path} is tagged {kind.tag}"] if getattr(kind, "tag", None) else []
            for one in kind.fields:
                inner, default = f"{path}.{one.encode_name}", one.default
                is_plain = default is not msgspec.NODEFAULT and not isinstance(default, msgspec.Struct)
                yield inner + f" = {default!r}" * (with_defaults and is_plain)
                yield from fields(inner, one.type, with_defaults)
        case types.UnionType():
            for one in kind.types:
                yield from fields(path, one, with_defaults)
        case types.CollectionType():
            yield from fields(f"{path}[]", kind.item_type, with_defaults)
        case types.DictType():
            yield from fields(f"{path}.*", kind.value_type, with_defaults)
        case types.LiteralType():
            yield from (f"{path} takes {value}" for value in kind.values)


def metrics():
    vitals = messages.Vitals(temperature_c=40, gpu_percent=1, power_w=1, energy_j=1)
    state = messages.State(boot="", sequence=0, model="", stages=(0,), stage_ms=(1,), vitals=vitals, agreement=1)
    state = msgspec.structs.replace(
        state, link_ms={"a": 1}, sent={"a": (1, 1)}, counts={"a": 1}, streams={"a": messages.StreamState()}
    )
    served = Metrics("fleet", "node", lambda: state, lambda: 0)
    served(Result(id="", input="", status="ok", exit=0))
    for family in served._registry.collect():
        if family.name.startswith("edgenet_"):
            yield f"metric {family.name} {family.type}"
            yield from (f"metric {family.name} by {label}" for one in family.samples for label in one.labels)


def doctors_kinds():
    source = "".join(path.read_text() for path in Path(doctor.__file__).parent.glob("*.py"))
    return [*re.findall(r'Finding\(\s*"(\w+)"', source), *doctor._REMEDIES]


def surface():
    lines = {*commands(), *metrics(), *python("edgenet.dataflow.Analysis.findings[]", Finding)}
    for module in (edgenet, dataflow):
        lines.update(*(python(f"{module.__name__}.{name}", getattr(module, name)) for name in module.__all__))
    for group, kinds in (("file", FILES), ("report", REPORTS), ("message", MESSAGES)):
        for name, kind in kinds.items():
            lines.update(fields(f"{group} {name}", types.type_info(kind), with_defaults=group == "file"))
    kinds = [kind for part in typing.get_args(topics.TopicKind) for kind in typing.get_args(part)]
    lists = {
        "topic": [topics.Topics("FLEET").of("NODE", kind) for kind in kinds],
        "file graph.mapping.*.side takes": [DEVICE, SERVER],  # Beside the names of a graph's own tiers.
        "reason": [reason.value for reason in Reason],
        "sweep-column": Case({}).figures(),
        "doctor-kind": doctors_kinds(),
        "built-in topology": built_in_names(),
        "built-in recipe": [path.stem for path in MODELS.glob("*.toml")],
    }
    return lines | {f"{group} {name}" for group, names in lists.items() for name in names}


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
