"""Name resolution: finds the files of a program's classes, and keeps the scopes of units, actors and blocks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from edgenet.research.cal.checked import Place, Program, Routine, Slice, Value, Variable
from edgenet.research.cal.syntax import CalError, Node, Refusal, dotted, hint, line_of, parse_file


@dataclass(eq=False)
class Global:
    """A parameter, constant or state variable. It is checked when it is first needed, so order does not matter."""

    node: Node
    scope: "Scope"
    # The initial value's expression and its scope. An argument for a parameter has the network's scope.
    given: "tuple[Node, Scope] | None"
    is_constant: bool
    # The checked forms of this name. The key is True for the form that was evaluated at compile time.
    meanings: dict[bool, Value | Variable] = field(default_factory=dict)
    is_open: bool = False


@dataclass(eq=False)
class Definition:
    """A function or a procedure. It is checked once for each set of list types that it is called with."""

    node: Node
    scope: "Scope"
    routines: dict[object, Routine] = field(default_factory=dict)


Meaning = Value | Variable | Slice | Global | Definition


class Scope:
    def __init__(self, path: Path, library: "Library", outer: "Scope | None" = None) -> None:
        self.path, self.library, self._outer = path, library, outer
        # A routine's key ends in "()", so a variable may have the same name as a routine.
        self.names: dict[str, Meaning] = {}
        # For each import: the unit, and the imported name. None imports all names, and "" imports only the unit.
        self._imports: list[tuple[Scope, str | None]] = []
        self._package = ""

    def inner(self) -> "Scope":
        return Scope(self.path, self.library, self)

    def place(self, node: Node) -> Place:
        return Place(self.path, line_of(node))

    def define(self, name: str, meaning: Meaning, node: Node) -> None:
        if name in self.names:
            raise CalError(self.place(node), f"{name.removesuffix('()')} is declared twice.")
        self.names[name] = meaning

    def define_members(self, members: Sequence[Node]) -> None:
        for node in members:
            if node.data in ("function", "procedure"):
                self.define(f"{node.children[1]}()", Definition(node, self), node)
            elif node.data == "variable":
                _, name, _, sign, value = node.children
                self.define(name, Global(node, self, value and (value, self), sign == "="), node)

    def take_imports(self, file: Node) -> None:
        package, imports, _ = file.children
        self._package = f"{dotted(package.children[0])}." if package else ""
        for node in imports.children:
            path, everything = node.children
            whole, (unit, _, name) = dotted(path), dotted(path).rpartition(".")
            try:
                if everything or self.library.find(whole, ".cal"):
                    self._imports.append((self.library.unit(whole), None if everything else ""))
                else:
                    self._imports.append((scope := self.library.unit(unit or whole), name))
                    if not {name, f"{name}()"} & scope.names.keys():
                        raise Refusal(f"{unit} has no {name}.{hint(name, _plain(scope.names))}")
            except Refusal as refusal:
                raise CalError(self.place(node), str(refusal)) from None

    def _chain(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope._outer

    def get(self, name: str) -> Meaning | None:
        unit, _, last = name.rpartition(".")
        for scope in self._chain():
            if name in scope.names:
                return scope.names[name]
            for imported, only in scope._imports:
                is_offered = imported.path.stem == unit if unit else only in (None, name.removesuffix("()"))
                if is_offered and last in imported.names:
                    return imported.names[last]
            if (
                unit
                and not scope._outer
                and (
                    known := next(
                        (one for one in (scope._package + unit, unit) if self.library.find(one, ".cal")), None
                    )
                )
            ):
                return self.library.unit(known).names.get(last)
        return None

    def find(self, name: str) -> Meaning:
        if meaning := self.get(name):
            return meaning
        tables = [one.names for scope in self._chain() for one in (scope, *(unit for unit, _ in scope._imports))]
        known = _plain({key: None for table in tables for key in table if key.endswith("()") == name.endswith("()")})
        name = name.removesuffix("()")
        raise Refusal(f"{name} is not declared.{hint(name, known)}")


def _plain(names: dict[str, Meaning] | dict[str, None]) -> list[str]:
    return [name.removesuffix("()") for name in names]


class Library:
    """The source roots, and the program that is being made from them."""

    def __init__(self, roots: Sequence[Path], program: Program) -> None:
        self._roots, self.program = roots, program
        self._files: dict[Path, Node] = {}
        self._units: dict[str, Scope] = {}

    def find(self, name: str, *endings: str) -> Path | None:
        if not all(part.replace("$", "_").isidentifier() and len(part) < 200 for part in name.split(".")):
            return None
        paths = (root / (name.replace(".", "/") + ending) for root in self._roots for ending in endings)
        return next((path for path in paths if path.is_file()), None)

    def require(self, name: str, *endings: str) -> Path:
        if path := self.find(name, *endings):
            return path
        file = name.replace(".", "/")[:200] + " or ".join(endings)
        raise Refusal(f"no source root has {file}. Give the folder that does with --include.")

    def parsed(self, path: Path) -> Node:
        if path not in self._files:
            self._files[path] = parse_file(path)
        return self._files[path]

    def unit(self, name: str) -> Scope:
        if name not in self._units:
            file = self.parsed(path := self.require(name, ".cal"))
            if file.children[2].data != "unit":
                raise Refusal(f"{name} is an actor, and only a unit can be imported.")
            scope = self._units[name] = Scope(path, self)
            scope.define_members(file.children[2].children[1:])
            if variable := next(
                (one for one in scope.names.values() if isinstance(one, Global) and not one.is_constant), None
            ):
                raise CalError(scope.place(variable.node), "a unit holds only constants. Give this a value with `=`.")
            scope.take_imports(file)
        return self._units[name]
