"""Reads a CAL network and its settings, from an `.xdf` file alone or from a TOML file with a `[cal]` table."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from edgenet.errors import InputError, needing, suggest
from edgenet.formats import tomlfile
from edgenet.formats.files import expanded
from edgenet.research.cal.checked import Program
from edgenet.research.dataflow.schema import Positive

_PATH_KEYS = ("network", "include", "native", "inputs", "output")


class CalKeys(Struct, frozen=True, kw_only=True):
    network: str
    include: list[str] = []
    native: list[str] = []
    backend: Literal["python", "c"] = "python"
    parameters: dict[str, Any] = {}
    capacity: Positive = 512
    inputs: str = ""
    output: str = ""
    loops: Annotated[int, Meta(ge=1, le=2**31 - 1)] = 1


class CalMapping(Struct, frozen=True, kw_only=True):
    group: str = ""
    # The FIFO capacity of each input port.
    capacities: dict[str, Positive] = {}


class CalFile(Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    cal: CalKeys
    mapping: dict[str, CalMapping] = {}


@dataclass(frozen=True)
class Partitioning:
    """A mapping, indexed by number: each actor's thread, and each FIFO's capacity."""

    threads: tuple[int, ...]
    capacities: tuple[int, ...]


def renumbered(threads: Sequence[object]) -> tuple[int, ...]:
    """Numbers the threads from 0 in order of appearance, so that equal partitions compare equal."""
    numbers = {thread: number for number, thread in enumerate(dict.fromkeys(threads))}
    return tuple(numbers[thread] for thread in threads)


def is_cal(name: str) -> bool:
    path = expanded(name)
    if path.suffix.lower() == ".cal":
        raise InputError(f"{name}: is one actor or unit. Name the .xdf network that uses it.")
    is_toml = path.suffix.lower() == ".toml" and path.is_file()
    return path.suffix.lower() == ".xdf" or (is_toml and "cal" in map(str.lower, tomlfile.read_table(path)))


def read_cal_file(name: str, settings: Sequence[str]) -> CalFile:
    """Reads the file, and makes its paths relative to the current folder, like the paths given with `--set`."""
    path, table = expanded(name), {"cal": {"network": name}}
    if path.suffix.lower() != ".xdf":
        file = tomlfile.convert(tomlfile.read_table(path), CalFile, name)
        table = tomlfile.given_keys(moved(file, path.parent, Path()))
    tomlfile.apply_settings(table, settings)
    return tomlfile.convert(table, CalFile, name)


def moved(file: CalFile, old: Path, new: Path) -> CalFile:
    """Returns the file with its paths relative to the folder `new` instead of `old`."""

    def path(text: str | list[str]) -> object:
        if isinstance(text, list):
            return list(map(path, text))
        return text and os.path.relpath((old / expanded(text)).resolve(), new.resolve())

    return replace(file, cal=replace(file.cal, **{key: path(getattr(file.cal, key)) for key in _PATH_KEYS}))


def program_of(file: CalFile) -> Program:
    with needing("cal", "Reading CAL"):
        from edgenet.research.cal.network import check_network
    keys = file.cal
    if missing := [root for root in keys.include if not expanded(root).is_dir()]:
        raise InputError(f"--include {missing[0]}: is not a folder.")
    return check_network(expanded(keys.network), list(map(expanded, keys.include)), keys.parameters, keys.capacity)


def partitioning_of(file: CalFile, program: Program) -> Partitioning:
    actors, capacities = {one.name: one for one in program.actors}, [one.capacity for one in program.connections]
    for name, keys in file.mapping.items():
        if name not in actors:
            raise InputError(f"mapping.{name} names no actor. {suggest(name, actors)}")
        fifos = {port.name: fifo for port, fifo in zip(actors[name].inputs, actors[name].reads, strict=True)}
        for port, capacity in keys.capacities.items():
            if port not in fifos:
                raise InputError(f"mapping.{name}.capacities names {port}, which is no input. {suggest(port, fifos)}")
            if capacity < (most := max(fifos[port].rates)):
                raise InputError(f"mapping.{name}.capacities.{port} is {capacity}, but a firing moves {most} tokens.")
            capacities[fifos[port].number] = capacity
    groups = [file.mapping.get(actor.name, CalMapping()).group for actor in program.actors]
    return Partitioning(renumbered(groups), tuple(capacities))


def mapping_of(partitioning: Partitioning, program: Program) -> dict[str, CalMapping]:
    """The inverse of `partitioning_of`."""
    mapping = {}
    for actor, thread in zip(program.actors, partitioning.threads, strict=True):
        sizes = (
            (port.name, partitioning.capacities[one.number], one.capacity)
            for port, one in zip(actor.inputs, actor.reads, strict=True)
        )
        capacities = {port: size for port, size, usual in sizes if size != usual}
        mapping[actor.name] = CalMapping(group=f"thread{thread + 1}", capacities=capacities)
    return mapping
