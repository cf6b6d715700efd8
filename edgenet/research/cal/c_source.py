"""Generates C from a checked program. The code includes `runtime/runtime.h` first, and `runtime/scheduler.c` last."""

import math
from array import array
from collections.abc import Iterator

from edgenet.research.cal import checked as c
from edgenet.research.cal.arithmetic import convert, of_type
from edgenet.research.cal.checked import Action, Actor, Block, Program, Routine, Slice, Value, Variable

_STORAGE = {
    "b": "int8_t",
    "h": "int16_t",
    "i": "int32_t",
    "q": "int64_t",
    "f": "float",
    "d": "double",
    "s": "const char *",
}
_STORAGE |= {code.upper(): f"u{_STORAGE[code]}" for code in "bhiq"}
_KINDS = {"int": "int64_t", "uint": "uint64_t", "bool": "int", "half": "float", "float": "float", "double": "double"}
_SYMBOLS = {"=": "==", "and": "&&", "or": "||", "mod": "%"}
_FORMATS = {"int": '%" PRId64 "', "uint": '%" PRIu64 "', "bool": "%s", "String": "%s"}
SPARE_STACK_BYTES = 8 << 20


def c_source(program: Program) -> str:
    return "\n".join(_Writer(program).lines()) + "\n"


def _quoted(text: str) -> str:
    escaped = (
        chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}"
        for byte in text.encode(errors="replace")
    )
    return f'"{"".join(escaped)}"'


def _constant(value: object, kind: str) -> str:
    if isinstance(value, str):
        return _quoted(value)
    if isinstance(value, float):
        special = "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
        return f"({_KINDS.get(kind, 'double')}){value.hex() if math.isfinite(value) else special}"
    assert isinstance(value, int), "a constant is a number or a string"
    return f"({_KINDS[kind]}){value:d}" + ("ull" if abs(value) >= 1 << 31 else "")


def _storage(variable: Variable) -> str:
    return _STORAGE[variable.type.storage]


def _zero(variable: Variable) -> str:
    return "{0}" if variable.type.shape else '""' if variable.type.kind == "String" else "0"


def _stack_bytes(*blocks: Block) -> int:
    declared = (one.variable for block in blocks for one in c.walk(block) if isinstance(one, c.Declare))
    return 256 + sum(8 * variable.type.size for variable in declared)


class _Writer:
    def __init__(self, program: Program) -> None:
        self._program, self._actor = program, program.actors[0]
        self._used: dict[Variable, None] = {}

    def lines(self) -> Iterator[str]:
        program, actors, actions = self._program, self._program.actors, self._program.actions
        code = [line for routine in program.routines if not routine.is_native for line in self._routine(routine)]
        code += ["static void start(void) {", *self._block(program.start), "}"]
        code += [line for actor in actors for line in self._turn(actor)]
        frames = [_stack_bytes(one.body) * (c.MAX_CALL_DEPTH if one.is_recursive else 1) for one in program.routines]
        frames += [_stack_bytes(program.start), *(_stack_bytes(one.before, one.body) for one in actions)]
        counts = {"ACTORS": len(actors), "ACTIONS": len(actions), "FIFOS": len(program.connections)}
        counts |= {
            "BURST": c.BURST,
            "PATIENCE": c.PATIENCE,
            "STACK_BYTES": SPARE_STACK_BYTES + (sum(frames) >> 16 << 16),
        }
        yield from (f"#define {name} {count}" for name, count in counts.items())
        yield '#include "runtime.h"'
        yield from map(self._global, self._used)
        yield from (f"{self._head(routine)};" for routine in program.routines)
        yield from (f"static APART uint64_t fired{actor.number}[{len(actor.actions)}];" for actor in actors)
        yield from code
        counters = (f"&fired{actor.number}[{own}]" for actor in actors for own in range(len(actor.actions)))
        yield f"static uint64_t *const FIRINGS[] = {{{', '.join(counters)}}};"
        yield f"static int (*const TURNS[])(int, int) = {{{', '.join(f'turn{one.number}' for one in actors)}}};"
        yield f"static const char PULLS[] = {{{', '.join(str(int(actor.pulls)) for actor in actors)}}};"
        sizes = "".join(f"{array(one.type.storage).itemsize}, " for one in program.connections)
        yield f"static const char TOKEN_BYTES[] = {{{sizes}0}};"
        yield '#include "scheduler.c"'

    def _name(self, variable: Variable) -> str:
        if variable.is_global:
            self._used[variable] = None
        return f"v{variable.number}"

    def _declared(self, variable: Variable) -> str:
        return f"{_storage(variable)} v{variable.number}" + (f"[{variable.type.size}]" if variable.type.shape else "")

    def _global(self, variable: Variable) -> str:
        if variable.values is None:
            return f"static APART {self._declared(variable)} = {_zero(variable)};"
        kind = of_type("", variable.type).kind
        values = ", ".join(_constant(one, kind) for one in variable.values)
        return f"static const {self._declared(variable)} = {{{values}}};"

    # Expressions

    def _value(self, value: Value | Slice) -> str:
        if isinstance(value, Slice):
            return f"({self._name(value.variable)} + {self._value(value.offset)})"
        parts, detail, kind = list(map(self._value, value.operands)), value.detail, value.kind
        cast = f"({_KINDS[kind]})" if kind in _KINDS else ""
        match value.operation:
            case "constant":
                return _constant(detail, kind)
            case "variable" | "element":
                return cast + self._name(detail) + "".join(f"[{part}]" for part in parts)
            case "token":
                fifo = self._actor.reads[detail].number
                return f"{cast}data{fifo}[(at{fifo} + (uint32_t){parts[0]}) & mask{fifo}]"
            case "call":
                # Some of Orcc's programs omit a native's only argument, and rely on that argument being 0.
                call = f"f{detail.number}({', '.join(parts) or '0' * detail.is_native})"
                # A C bool leaves the rest of its register undefined.
                return f"((uint8_t){call} != 0)" if kind == "bool" and detail.is_native else cast + call
            case "wrap" if detail.bits in (8, 16, 32, 64):
                return f"{cast}({_STORAGE[detail.storage]}){parts[0]}"
            case "wrap":
                wide, spare = _KINDS[detail.kind], 64 - detail.bits
                return f"{cast}(({wide})((uint64_t){parts[0]} << {spare}) >> {spare})"
            case "retype":
                return cast + parts[0]
            case "round":
                return f"as_half({parts[0]})" if kind == "half" else f"{cast}(double){parts[0]}"
            case "index":
                return f"checked_index({parts[0]}, {detail[0]}, {_quoted(detail[1])})"
            case "divisor":
                return f"{cast}checked_divisor({parts[0]}, {_quoted(detail)})"
            case "not" | "negate":
                return f"({'!' if kind == 'bool' else '-'}{parts[0]})"
            case "if":
                return "({} ? {} : {})".format(*parts)
        return self._binary(value, *parts)

    def _binary(self, value: Value, left: str, right: str) -> str:
        symbol, second = _SYMBOLS.get(value.operation, value.operation), value.operands[1]
        assert isinstance(second, Value), "only a call takes a list"
        if second.kind == "String":
            return f"(strcmp({left}, {right}) {symbol} 0)"
        if symbol in "/%" and value.kind == "int" and second.low < 0:
            return f"{'quotient' if symbol == '/' else 'rest'}({left}, {right})"
        return (
            f"(int64_t)((uint64_t){left} << {right})"
            if (symbol, value.kind) == ("<<", "int")
            else f"({left} {symbol} {right})"
        )

    # Statements

    def _block(self, block: Block) -> Iterator[str]:
        for statement in block:
            match statement:
                case c.Declare(variable, value):
                    yield f"{self._declared(variable)} = {self._value(value) if value else _zero(variable)};"
                case c.Store(variable, offset, value):
                    index = f"[{self._value(offset)}]" if offset else ""
                    yield f"{self._name(variable)}{index} = {self._value(value)};"
                case c.If(condition, then, otherwise):
                    yield from (
                        f"if ({self._value(condition)}) {{",
                        *self._block(then),
                        "} else {",
                        *self._block(otherwise),
                        "}",
                    )
                case c.For(variable, first, last, body):
                    name = self._name(variable)
                    yield f"for (int64_t {name} = {self._value(first)}; {name} <= {self._value(last)}; {name}++) {{"
                    yield from (*self._block(body), f"if ({name} == INT64_MAX) break;" * (last.high >> 62 > 0), "}")
                case c.While(before, condition, body):
                    yield from (
                        "for (;;) {",
                        *self._block(before),
                        f"if (!{self._value(condition)}) break;",
                        *self._block(body),
                        "}",
                    )
                case c.Call(call):
                    yield f"{self._value(call)};"
                case c.Print(parts):
                    pattern = "".join(_FORMATS.get(part.kind, "%f") for part in parts)
                    yield f'printf("{pattern}"{"".join(f", {self._printed(part)}" for part in parts)});'
                case c.Emit(port, value):
                    yield f"(void){self._value(value)};"
                    for fifo in self._actor.writes[port]:
                        token = self._value(convert(value, fifo.type))
                        yield f"data{fifo.number}[end{fifo.number}++ & mask{fifo.number}] = {token};"

    def _printed(self, part: Value) -> str:
        text = self._value(part)
        return (
            f'{text} ? "true" : "false"'
            if part.kind == "bool"
            else text
            if part.kind in _FORMATS
            else f"printable({text})"
        )

    def _head(self, routine: Routine) -> str:
        type = routine.result_type
        result = _STORAGE[type.storage] if type and not type.shape else "void"
        parameters = (f"{_storage(one)} {'*' * bool(one.type.shape)}v{one.number}" for one in routine.parameters)
        if routine.is_native:
            symbol = _quoted(routine.name)
            return f"extern {result} f{routine.number}({', '.join(parameters) or 'int'}) NATIVE({symbol})"
        return f"static {result} f{routine.number}({', '.join(parameters) or 'void'})"

    def _routine(self, routine: Routine) -> Iterator[str]:
        yield f"{self._head(routine)} {{"
        if routine.is_recursive:
            yield f"if (++call_depth > {c.MAX_CALL_DEPTH}) fail({_quoted(routine.too_deep)});"
        yield from self._block(routine.body)
        if routine.result:
            yield f"__auto_type result = {self._value(routine.result)};"
        yield "call_depth--;" * routine.is_recursive + "return result;" * bool(routine.result) + "}"

    # Actors

    def _turn(self, actor: Actor) -> Iterator[str]:
        """Generates the function for one turn of an actor. The function reads the FIFOs' counters only at its start."""
        self._actor, number = actor, actor.number
        writes = [fifo for own in actor.writes for fifo in own]
        yield f"static int turn{number}(int most, int may_pull) {{"
        yield f"Actor *const me = &actors[{number}]; int fired = 0, state = me->state; BEGIN_TURN({number});"
        for fifo in dict.fromkeys([*actor.reads, *writes]):
            n, item = fifo.number, _STORAGE[fifo.type.storage]
            yield f"{item} *const data{n} = fifos[{n}].data; const uint32_t mask{n} = fifos[{n}].mask;"
            yield f"uint32_t at{n} = atomic_load_explicit(&fifos[{n}].read, memory_order_acquire);"
            yield f"uint32_t end{n} = atomic_load_explicit(&fifos[{n}].written, memory_order_acquire);"
        yield "me->blocked = -1;"
        yield f"choose: if (fired == most{'' if actor.inputs else ' || (state && !me->left)'}) goto over;"
        yield "int next; switch (state) {"
        for place, state in enumerate(actor.states):
            yield f"case {place}:"
            for action, target in state.transitions:
                ready = " && ".join(
                    f"end{(n := actor.reads[port].number)} - at{n} >= {rate}" for port, rate in action.takes.items()
                )
                yield from (f"if ({ready or 1}) {{", *self._block(action.before))
                guard = self._value(action.guard) if action.guard else 1
                yield f"if ({guard}) {{ next = {target}; goto fire{action.number}; }} }}"
            yield "goto over;"
        yield "}"
        for own, action in enumerate(actor.actions):
            yield from self._firing(action, own)
        yield "over: if (fired) { me->state = state;"
        yield from (f"publish(&fifos[{fifo.number}].written, end{fifo.number});" for fifo in writes)
        yield from (f"publish(&fifos[{fifo.number}].read, at{fifo.number});" for fifo in actor.reads)
        yield "} return fired; }"

    def _firing(self, action: Action, own: int) -> Iterator[str]:
        actor = self._actor
        yield f"fire{action.number}: {{"
        for fifo, rate in ((fifo.number, rate) for port, rate in action.gives.items() for fifo in actor.writes[port]):
            room = f"fifos[{fifo}].capacity - (end{fifo} - at{fifo})"
            yield f"if ({room} < {rate}) {{ me->blocked = {action.number}; goto over; }}"
        yield "if (!may_pull) goto over; may_pull = 0;" * action.pulls + "me->left -= state != 0;" * (not actor.inputs)
        yield f"BEGIN_FIRING({actor.number}, {action.number}, {own}); fired{actor.number}[{own}]++;"
        yield from self._block(action.body)
        yield from (f"at{actor.reads[port].number} += {rate};" for port, rate in action.takes.items())
        yield "state = next; fired++; goto choose; }"
