"""Reads a graph from its TOML file, or makes a bundle's."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from edgenet import tomlfile
from edgenet.bundle.manifest import MANIFEST
from edgenet.dataflow import schema
from edgenet.dataflow.behaviours import Reference
from edgenet.dataflow.bundles import add_bundle
from edgenet.dataflow.graph import Graph
from edgenet.errors import InputError


def load_graph(path: str | os.PathLike[str], *, settings: Mapping[str, object] | None = None) -> Graph:
    """`path` is a graph file, a bundle's folder or `demo`. `settings` overrides keys as `--set` does."""
    return read_graph(os.fspath(path), tomlfile.as_settings(settings or {}))


def is_graph_file(path: Path) -> bool:
    keys = tomlfile.read_table(path) if path.is_file() and path.name != MANIFEST else {}
    return any(key.lower() in ("actors", "edges", "bundle") for key in keys)


def read_graph(title: str, settings: Sequence[str]) -> Graph:
    path = Path(title).expanduser()
    table: dict[str, Any] = {"bundle": {"model": title}}
    if not (title == "demo" or path.is_dir()):
        table = tomlfile.read_table(path)
        _anchor(table.get(tomlfile.spelled_in(table, "bundle")), path.parent)
    table.setdefault(tomlfile.spelled_in(table, "name"), re.sub(r"[^\w-]+", "-", path.stem).strip("-_")[:64] or "graph")
    tomlfile.apply_settings(table, settings)
    file = tomlfile.convert(table, schema.GraphFile, title)
    graph, mistakes = Graph(file.name), []
    if file.bundle:
        add_bundle(graph, file.bundle)
    for name, keys in file.actors.items():
        try:
            _add_actor(graph, name, keys, path.parent)
        except InputError as error:
            mistakes.append(str(error))
    tomlfile.refuse(title, mistakes)
    graph._edges += file.edges
    graph._controls += file.controls
    graph._mapping, graph._network = file.mapping, file.network
    return graph


def _anchor(bundle: object, folder: Path) -> None:
    """A path in the file starts from its folder; one that is typed with `--set` starts from the current one."""
    if isinstance(bundle, dict):
        for key, value in bundle.items():
            if key.lower() in ("model", "inputs") and isinstance(value, str) and value != "demo":
                bundle[key] = str(folder / Path(value).expanduser())


def _add_actor(graph: Graph, name: str, keys: schema.ActorKeys, folder: Path) -> None:
    if sum(kind is not None for kind in (keys.python, keys.onnx, keys.fleet)) != 1:
        raise InputError(f"actors.{name} needs exactly one of python, onnx and fleet.")
    if keys.onnx is None and (keys.parts != 1 or keys.merge):
        raise InputError(f"actors.{name}: only an onnx actor has parts and merge.")
    if keys.python is not None:
        graph.actor(name, Reference(keys.python, folder), args=keys.args, stateless=keys.stateless)
    elif unknown := keys.args.keys() - ({"node", "settings"} if keys.fleet else set()):
        raise InputError(
            f"actors.{name}.args has {min(unknown)}. A fleet takes node and settings, and a model nothing."
        )
    elif keys.onnx is not None:
        graph.onnx(name, folder / Path(keys.onnx).expanduser(), parts=keys.parts, merge=keys.merge)
    elif keys.fleet is not None:
        beside = folder / Path(keys.fleet).expanduser()
        graph.fleet(name, beside if beside.is_file() else keys.fleet, **keys.args)
