"""Reads a user's TOML file into msgspec structs, and reports all of the file's mistakes at once."""

import functools
import json
import re
import textwrap
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from edgenet.errors import InputError, suggest
from edgenet.formats.files import FORMAT, read_text, require_format

MAX_FILE_BYTES = 4 << 20

# Lists that are nested too deep raise RecursionError. Numbers that are too long raise ValueError.
_UNREADABLE = (msgspec.DecodeError, RecursionError, ValueError)

S = TypeVar("S", bound=msgspec.Struct)


def read_table(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_FILE_BYTES)
    try:
        return msgspec.toml.decode(text, type=dict[str, Any])
    except _UNREADABLE as error:
        raise InputError(f"{path}: is not valid TOML: {error}.{_syntax_hint(text, str(error))}") from None


def _syntax_hint(text: str, complaint: str) -> str:
    place = re.search(r"at line (\d+)", complaint)
    line = text.split("\n")[int(place[1]) - 1] if place else ""
    if re.search(r"=\s*\d+,\d", line):
        return " Write decimals with a point, as in 0.8."
    if re.search(r"=\s*(True|False|TRUE|FALSE)\b", line):
        return " Write true and false in lower case."
    if re.search(r"=\s*\[?\s*[^\s\d\"'\[{+-]", line):
        return ' Put text in straight quotes, as in "mesh".'
    return ""


def apply_settings(table: dict[str, Any], settings: Iterable[str]) -> None:
    """Writes each `dotted.key=value` into the table. A value that is not TOML is taken as text."""
    for setting in settings:
        key, equals, text = (part.strip() for part in setting.partition("="))
        if not equals or not key:
            raise InputError(f"--set {setting}: expected KEY=VALUE, as in policy.threshold=0.8.")
        try:
            value = msgspec.toml.decode(f"value = {text}")["value"]
        except _UNREADABLE:
            value = text
        *parents, leaf = key.split(".")
        inner = table
        for parent in parents:
            inner = inner.setdefault(spelled_in(inner, parent), {})
            if not isinstance(inner, dict):
                raise InputError(f"--set {key}: {parent} is a value, so it has no keys.")
        inner[spelled_in(inner, leaf)] = value


def key_of(setting: str) -> str:
    """Returns the dotted key of `KEY=VALUE` as the schema spells it: in lower case, with underscores."""
    return _fold(setting.partition("=")[0].strip())


def as_settings(values: Mapping[str, object]) -> list[str]:
    """Converts Python values to the `KEY=VALUE` strings that `--set` takes."""
    encode = msgspec.json.Encoder(enc_hook=str).encode
    return [f"{key}={encode(value).decode()}" for key, value in values.items()]


def as_text(value: msgspec.Struct, comment: str) -> str:
    """Returns the struct as TOML, with a `format` key and without the keys that have their default values."""
    heading = "".join(f"# {line}\n" for line in textwrap.wrap(re.sub(r"[\x00-\x1f\x7f]", " ", comment), 118))
    return heading + msgspec.toml.encode({"format": FORMAT} | given_keys(value)).decode()


def given_keys(value: Any) -> Any:
    if isinstance(value, msgspec.Struct):
        fields = ((field, getattr(value, field.name)) for field in _fields(type(value)))
        return {field.encode_name: given_keys(item) for field, item in fields if item != _default_of(field)}
    if isinstance(value, dict):
        return {key: given_keys(item) for key, item in value.items()}
    return [given_keys(item) for item in value] if isinstance(value, list) else value


def _default_of(field: msgspec.structs.FieldInfo) -> object:
    return field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()


def spelled_in(table: dict[str, Any], key: str) -> str:
    """Returns the key as this table spells it. Spellings may differ in case, and in `-` for `_`."""
    return key if key in table else next((other for other in table if _fold(other) == _fold(key)), key)


def convert(table: dict[str, Any], kind: type[S], source: str) -> S:
    require_format(source, table.get(spelled_in(table, "format")))
    findings: list[str] = []
    value: S = _convert(table, kind, "", findings)
    refuse(source, findings)
    return value


def refuse(source: str, findings: Sequence[str]) -> None:
    if findings:
        raise InputError("\n".join(f"{source}: {finding}" for finding in findings))


def _fold(key: str) -> str:
    return key.lower().replace("-", "_")


_type_info: Callable[[Any], inspect.Type] = functools.cache(inspect.type_info)
_fields: Callable[[Any], tuple[msgspec.structs.FieldInfo, ...]] = functools.cache(msgspec.structs.fields)


def _convert(value: Any, annotation: Any, where: str, findings: list[str]) -> Any:
    info = _type_info(annotation)
    if isinstance(info, inspect.UnionType) and isinstance(value, dict):
        tables = [kind for kind in info.types if isinstance(kind, inspect.StructType)]
        info = tables[0] if tables else info
    if isinstance(info, inspect.StructType) and isinstance(value, dict):
        return _convert_struct(value, info.cls, where, findings)
    if isinstance(info, inspect.DictType) and isinstance(value, dict):
        kind = typing.get_args(annotation)[1]
        return {key: _convert(item, kind, f"{where}.{key}", findings) for key, item in value.items()}
    if isinstance(info, inspect.ListType):
        kind = typing.get_args(annotation)[0]
        items = value if isinstance(value, list) else [value]
        return [_convert(item, kind, f"{where}[{i}]", findings) for i, item in enumerate(items)]
    is_word = isinstance(value, str) and value[:1].isalpha()
    if is_word and isinstance(info, inspect.UnionType) and any(map(_is_list_of_text, info.types)):
        value = [value]
    if isinstance(info, inspect.LiteralType) and isinstance(value, str):
        value = value.strip().lower()
    try:
        return msgspec.convert(value, annotation, strict=False)
    except msgspec.ValidationError:
        # An address in the wrong place may hold a login.
        shown = re.sub(r'(?<=://)[^"]*@', "...@", json.dumps(value, default=str, ensure_ascii=False)[:4000])[:80]
        findings.append(f"{where} is {shown}, but must be {_describe(info)}.{_value_hint(value, info)}")
        return None


def _is_list_of_text(info: inspect.Type) -> bool:
    item = info.item_type if isinstance(info, inspect.ListType) else None
    return isinstance(item.type if isinstance(item, inspect.Metadata) else item, inspect.StrType)


def _convert_struct(table: dict[str, Any], kind: type[S], where: str, findings: list[str]) -> S | None:
    fields = {field.encode_name: field for field in _fields(kind)}
    prefix = f"{where}." if where else ""
    before = len(findings)
    values: dict[str, Any] = {}
    for key, value in table.items():
        field = fields.get(_fold(key))
        if field is None:
            findings.append(f"{prefix}{key} is not a known key. {_key_hint(key, prefix, fields)}")
        elif field.name in values:
            findings.append(f"{prefix}{field.encode_name} is given twice, in two spellings. Keep one.")
        else:
            values[field.name] = _convert(value, field.type, prefix + field.encode_name, findings)
    findings += [f"{prefix}{key} is missing." for key, f in fields.items() if f.required and f.name not in values]
    return kind(**values) if len(findings) == before else None


def _key_hint(key: str, prefix: str, fields: Mapping[str, msgspec.structs.FieldInfo]) -> str:
    """Suggests a fix for an unknown key. The key may be spelled correctly but belong in a nested table."""
    for name, field in fields.items():
        info = _type_info(field.type)
        if isinstance(info, inspect.StructType) and _fold(key) in (inner.encode_name for inner in info.fields):
            return f"Did you mean {prefix}{name}.{_fold(key)}?"
    return suggest(key, fields)


def _describe(info: inspect.Type) -> str:
    match info:
        case inspect.Metadata(extra_json_schema={"description": str(description)}):
            return description
        case inspect.UnionType(types=types):
            return " or ".join(_describe(kind) for kind in types if not isinstance(kind, inspect.NoneType))
        case inspect.LiteralType(values=values):
            return " or ".join(json.dumps(value) for value in values)
        case inspect.IntType() | inspect.FloatType():
            noun = "a whole number" if isinstance(info, inspect.IntType) else "a number"
            if info.ge is not None and info.le is not None:
                return f"{noun} between {info.ge:.10g} and {info.le:.10g}"
            return noun
        case inspect.ListType(item_type=item):
            return f"a list, each item {_describe(item)}"
        case inspect.BoolType():
            return "true or false"
        case inspect.StrType():
            return "text in quotes"
    return "a table"


def _value_hint(value: Any, info: inspect.Type) -> str:
    kinds = info.types if isinstance(info, inspect.UnionType) else (info,)
    is_fraction = any(isinstance(kind, inspect.FloatType) and kind.le == 1 for kind in kinds)
    if is_fraction and isinstance(value, int | float) and 2 <= value <= 100:
        return f" Did you mean {value / 100:g}?"
    return ""
