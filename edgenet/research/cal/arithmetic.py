"""CAL's operators. Each result carries its range, so a wrap or a check is added only where it may be needed."""

import ctypes
import math
import operator
import struct
from collections.abc import Callable
from typing import Any

from edgenet.research.cal.checked import FLOATS, Place, Slice, Type, Value, Variable
from edgenet.research.cal.syntax import Refusal

WIDE = {"int": Type("int", 64), "uint": Type("uint", 64)}
COMPARISONS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def divide(left: int, right: int) -> int:
    """Divides and rounds towards zero, as C does."""
    return left // right if (left < 0) == (right < 0) else -(-left // right)


def remainder(left: int, right: int) -> int:
    return left - right * divide(left, right)


def divide_floats(left: float, right: float) -> float:
    return left / right if right else left * math.copysign(math.inf, right)


def as_float(value: float) -> float:
    return ctypes.c_float(value).value


def as_half(value: float) -> float:
    rounded: float = struct.unpack("e", struct.pack("e", value))[0] if abs(value) < 65520 else value * math.inf
    return rounded


def wrapped(value: int, type: Type) -> int:
    low, high = type.limits
    return ((value - low) & (high - low)) + low


ROUNDINGS: dict[str, Callable[[float], float]] = {"half": as_half, "float": as_float, "double": float, "real": float}
_ON_FLOATS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": divide_floats,
}
_ON_INTEGERS = _ON_FLOATS | {"/": divide, "mod": remainder, "<<": operator.lshift, ">>": operator.rshift}
_ON_INTEGERS |= {"&": operator.and_, "|": operator.or_, "^": operator.xor}


def constant(value: Any, kind: str = "int") -> Value:
    low = value if kind in WIDE else 0
    return Value("constant", kind, (), value, low, low)


def operation(
    name: str, kind: str, *operands: Value | Slice, detail: Any = None, limits: tuple[int, int] = (0, 0)
) -> Value:
    depth = max((one.offset.depth if isinstance(one, Slice) else one.depth for one in operands), default=0)
    return Value(name, kind, operands, detail, *limits, depth + 1)


def kind_of(type: Type) -> str:
    return "int" if type.is_integer and type.scalar != WIDE["uint"] else type.kind


def of_type(name: str, type: Type, *operands: Value | Slice, detail: Any = None) -> Value:
    """An operation that may give any value of the type."""
    return operation(name, kind_of(type), *operands, detail=detail, limits=type.limits if type.is_integer else (0, 0))


def load(variable: Variable, offset: Value | None = None) -> Value:
    if variable.values is not None and offset and offset.is_constant:
        return constant(variable.values[offset.detail], kind_of(variable.type))
    return of_type("element" if offset else "variable", variable.type, *filter(None, [offset]), detail=variable)


def described(value: Value) -> str:
    return {"uint": "int", "real": "float"}.get(value.kind, value.kind)


def convert(value: Value, type: Type) -> Value:
    """Converts a value as if it were stored in a variable of that type."""
    kind = kind_of(type)
    if type.is_integer and value.kind in WIDE:
        if value.is_constant:
            return constant(wrapped(value.detail, type), kind)
        if not type.limits[0] <= value.low <= value.high <= type.limits[1]:
            return of_type("wrap", type, value, detail=type.scalar)
        return value if value.kind == kind else operation("retype", kind, value, limits=(value.low, value.high))
    if value.kind == kind:
        return value
    if kind in FLOATS and value.kind in (*WIDE, *ROUNDINGS):
        return constant(ROUNDINGS[kind](value.detail), kind) if value.is_constant else operation("round", kind, value)
    raise Refusal(f"this is of type {described(value)}, but {type.scalar} is needed.")


def common(left: Value, right: Value) -> Type | None:
    """Returns the type to which both operands are converted, or None if there is no such type."""
    kinds = {left.kind, right.kind}
    if kinds <= WIDE.keys():
        return WIDE["uint" if "uint" in kinds else "int"]
    if kinds <= {*WIDE, *ROUNDINGS}:
        return Type(next((kind for kind in reversed(FLOATS) if kind in kinds), "float"))
    return Type(left.kind) if len(kinds) == 1 else None


def checked(value: Value, length: int, name: str, place: Place) -> Value:
    """Returns the value as an index into a list of that length, with a bounds check if one is needed."""
    if value.kind not in WIDE:
        raise Refusal(f"an index must be an integer, not of type {described(value)}.")
    value = convert(value, WIDE["int"])
    if 0 <= value.low <= value.high < length:
        return value
    return operation("index", "int", value, detail=(length, f"{place}: an index of {name} is"), limits=(0, length - 1))


def unary(symbol: str, value: Value, place: Place) -> Value:
    if symbol == "not" and value.kind == "bool":
        return constant(not value.detail, "bool") if value.is_constant else operation("not", "bool", value)
    if symbol == "-" and value.kind in ROUNDINGS:
        return constant(-value.detail, value.kind) if value.is_constant else operation("negate", value.kind, value)
    if symbol in ("-", "~") and value.kind in WIDE:
        return binary("-", constant(0 if symbol == "-" else -1), value, place)
    raise Refusal(f"`{symbol}` cannot take a value of type {described(value)}.")


def binary(symbol: str, left: Value, right: Value, place: Place) -> Value:
    """Applies any binary operator except `and` and `or`, which may skip their right operand."""
    type, symbol = common(left, right), "/" if symbol == "div" else symbol
    if type and type.is_integer and symbol in ("<<", ">>"):
        count = convert(right, WIDE["int"])
        count = count if 0 <= count.low <= count.high < 64 else _on_integers("&", count, constant(63), place)
        return _on_integers(symbol, left, count, place)
    if type and type.is_integer and symbol == "**":
        return _power(left, right, place)
    if (
        type
        and {left.kind, right.kind} - {"real", "int"} == set()
        and left.is_constant
        and right.is_constant
        and not type.is_integer
        and symbol in _ON_FLOATS
    ):
        return constant(_ON_FLOATS[symbol](float(left.detail), float(right.detail)), "real")
    if type:
        left, right = convert(left, type), convert(right, type)
        is_known = left.is_constant and right.is_constant
        if symbol in COMPARISONS and (symbol in ("=", "!=") or type.kind not in ("bool", "String")):
            if is_known:
                return constant(COMPARISONS[symbol](left.detail, right.detail), "bool")
            return operation(symbol, "bool", left, right)
        if type.is_integer:
            return _on_integers(symbol, left, right, place)
        if type.kind in FLOATS and symbol in _ON_FLOATS:
            if is_known:
                return constant(ROUNDINGS[type.kind](_ON_FLOATS[symbol](left.detail, right.detail)), type.kind)
            return operation("round", type.kind, operation(symbol, type.kind, left, right))
    raise Refusal(f"`{symbol}` cannot take values of type {described(left)} and {described(right)}.")


def _power(base: Value, exponent: Value, place: Place) -> Value:
    if base.is_constant and exponent.is_constant and exponent.detail >= 0:
        return convert(constant(pow(base.detail, exponent.detail, 1 << 64)), WIDE[base.kind])
    if base.is_constant and base.detail == 2:
        return binary("<<", constant(1), exponent, place)
    raise Refusal("`**` needs constants, or a base of 2.")


def _on_integers(symbol: str, left: Value, right: Value, place: Place) -> Value:
    wide = WIDE[left.kind]
    if symbol in ("/", "mod") and right.low <= 0 <= right.high:
        right = operation(
            "divisor", right.kind, right, detail=f"{place}: division by zero", limits=(right.low, right.high)
        )
    if left.is_constant and right.is_constant:
        return constant(wrapped(_ON_INTEGERS[symbol](left.detail, right.detail), wide), left.kind)
    if symbol == "+" and left.is_constant and not left.detail:
        return right
    if right.is_constant and (symbol, right.detail) in (("+", 0), ("*", 1)):
        return left
    return convert(operation(symbol, left.kind, left, right, limits=_limits(symbol, left, right)), wide)


def _limits(symbol: str, left: Value, right: Value) -> tuple[int, int]:
    largest, is_natural = max(-left.low, left.high), min(left.low, right.low) >= 0
    if symbol == "/":
        return (0, largest // max(1, right.low)) if is_natural else (-largest, largest)
    if symbol == "mod":
        most = min(largest, max(0, -right.low - 1, right.high - 1))
        return (-most if left.low < 0 else 0), most
    if symbol == "&" and (naturals := [one.high for one in (left, right) if one.low >= 0]):
        return 0, min(naturals)
    if symbol in "&|^":
        bits = max((end if end >= 0 else ~end).bit_length() for one in (left, right) for end in (one.low, one.high))
        return 0 if is_natural else -1 << bits, (1 << bits) - 1
    ends = [_ON_INTEGERS[symbol](one, other) for one in (left.low, left.high) for other in (right.low, right.high)]
    return min(ends), max(ends)
