"""Reads an `.xdf` network. Its types and expressions are turned into CAL text, and then parsed."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from xml.parsers import expat

from edgenet.errors import InputError
from edgenet.research.cal.checked import Place
from edgenet.research.cal.syntax import MAX_FILE_BYTES, MAX_NESTING, CalError, Node, parse


@dataclass
class _Element:
    tag: str
    attributes: dict[str, str]
    place: Place
    children: list["_Element"] = field(default_factory=list)

    def __getitem__(self, key: str) -> str:
        if key not in self.attributes:
            raise CalError(self.place, f"<{self.tag}> lacks its {key}.")
        return self.attributes[key]

    def all(self, tag: str, **attributes: str) -> list["_Element"]:
        return [one for one in self.children if one.tag == tag and attributes.items() <= one.attributes.items()]

    def one(self, tag: str, **attributes: str) -> "_Element":
        if not (found := self.all(tag, **attributes)):
            raise CalError(self.place, f"<{self.tag}> lacks its <{tag}>.")
        return found[0]


class Instance(NamedTuple):
    name: str
    class_name: str
    arguments: dict[str, Node]
    place: Place


class End(NamedTuple):
    # Empty for the network's own port.
    instance: str
    port: str


class Wire(NamedTuple):
    source: End
    sink: End
    capacity: Node | None
    place: Place


@dataclass(frozen=True)
class Xdf:
    parameters: list[Node]
    constants: list[Node]
    inputs: list[str]
    outputs: list[str]
    instances: list[Instance]
    wires: list[Wire]


def read_xdf(path: Path) -> Xdf:
    root = _tree(path)
    if root.tag != "XDF":
        raise CalError(root.place, f"a network starts with <XDF>, and not with <{root.tag}>.")
    instances = [
        Instance(
            one["id"],
            one.one("Class")["name"],
            {given["name"]: _expression(given) for given in one.all("Parameter")},
            one.place,
        )
        for one in root.all("Instance")
    ]
    wires = [
        Wire(
            End(one.attributes.get("src", ""), one["src-port"]),
            End(one.attributes.get("dst", ""), one["dst-port"]),
            next(map(_expression, one.all("Attribute", name="bufferSize")), None),
            one.place,
        )
        for one in root.all("Connection")
    ]
    parameters, constants = (list(map(_variable, root.all("Decl", kind=kind))) for kind in ("Param", "Variable"))
    inputs, outputs = ([port["name"] for port in root.all("Port", kind=kind)] for kind in ("Input", "Output"))
    return Xdf(parameters, constants, inputs, outputs, instances, wires)


def _tree(path: Path) -> _Element:
    """Parses the XML with expat, because ElementTree does not give an element's line number."""
    parser, stack = expat.ParserCreate(), [_Element("", {}, Place(path, 1))]

    def start(tag: str, attributes: dict[str, str]) -> None:
        stack[-1].children.append(element := _Element(tag, attributes, Place(path, parser.CurrentLineNumber)))
        stack.append(element)
        if len(stack) > MAX_NESTING:
            raise CalError(element.place, f"is nested more than {MAX_NESTING} deep, which is the limit.")

    def refuse(*_: object) -> None:
        raise CalError(Place(path, parser.CurrentLineNumber), "a network cannot define entities.")

    parser.StartElementHandler, parser.EndElementHandler, parser.EntityDeclHandler = (
        start,
        lambda _: stack.pop(),
        refuse,
    )
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path}: is larger than the limit of {MAX_FILE_BYTES >> 20} MiB.")
        parser.Parse(path.read_bytes(), True)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    except (expat.ExpatError, LookupError, ValueError) as error:
        raise CalError(
            Place(path, parser.CurrentLineNumber), f"is not XML: {str(error).partition(': line')[0]}."
        ) from None
    return stack[0].children[0]


def _expression(holder: _Element) -> Node:
    return parse(_text(holder.one("Expr")), "expression", *holder.place)


def _variable(declaration: _Element) -> Node:
    value = "".join(f" = {_text(one)}" for one in declaration.all("Expr")[:1])
    if not value and declaration["kind"] == "Variable":
        raise CalError(declaration.place, f"the variable {declaration['name']} has no value.")
    return parse(f"{_type(declaration.one('Type'))} {declaration['name']}{value}", "variable", *declaration.place)


def _type(element: _Element) -> str:
    size = "".join(f"size = {_text(one.one('Expr'))}" for one in element.all("Entry", name="size")[:1])
    if element["name"] == "List":
        return f"List(type: {_type(element.one('Entry', name='type').one('Type'))}, {size})"
    return element["name"] + (f"({size})" if size else "")


def _text(element: _Element) -> str:
    if element.tag == "Op":
        return {"==": "=", "%": "mod", "!": "not"}.get(element["name"], element["name"])
    match element["kind"]:
        case "Literal" if element["literal-kind"] == "String":
            return json.dumps(element["value"], ensure_ascii=False)
        case "Literal":
            return f"({element['value'].lower()})"
        case "Var":
            return element["name"]
        case "UnaryOp" | "BinOpSeq":
            return f"({' '.join(map(_text, element.children))})"
        case "List":
            return f"[{', '.join(map(_text, element.children))}]"
    raise CalError(element.place, f"an expression of the kind {element['kind']} cannot be used.")
