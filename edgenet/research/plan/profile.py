"""The profile file: a model's blocks, their times on each node, and the links. docs/planning.md gives every key."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from edgenet.errors import InputError, suggest
from edgenet.fabric.wire.measuring import Conditions
from edgenet.formats import tomlfile
from edgenet.formats.files import read_text

MAX_FILE_BYTES = 32 << 20
MAX_BLOCKS, MAX_NODES = 10_000, 1000
# The broker of a measured fleet. No node's name starts with `_`.
BROKER = "_broker"

Ms = Annotated[float, Meta(ge=0, le=1e9)]
Bytes = Annotated[float, Meta(ge=0, le=1e12)]
Megabytes = Annotated[float, Meta(ge=0, le=1e9)]


class _Strict(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Block(_Strict, frozen=True, kw_only=True):
    name: str
    output_bytes: Bytes
    # The block's time on each node. None means that the node cannot run the block.
    ms: dict[str, Ms | None]
    # The share of inputs that reach this block. The default is the previous block's share.
    reach: Annotated[float, Meta(ge=0, le=1)] | None = None
    memory_mb: Megabytes | None = None
    # The times to encode and decode the block's input, if that input crosses a link.
    pack_ms: dict[str, Ms] = {}
    unpack_ms: dict[str, Ms] = {}
    carries_input: bool = False


class Link(_Strict, frozen=True, kw_only=True):
    a: str
    b: str
    mbit: Annotated[float, Meta(ge=0.001, le=1e9)]
    delay_ms: Ms = 0


class MadeFrom(_Strict, frozen=True, kw_only=True):
    """The model and the topology that were measured, for running a plan. Paths start from the profile's folder."""

    model: str
    model_id: str | None = None
    topology: str | None = None
    settings: list[str] = []
    inputs: str | None = None
    codec: str = "raw"
    mode: str | None = None


class Calibration(_Strict, frozen=True, kw_only=True):
    """A row for each layer that a node timed: the fields of `Layer`, then of `Conditions`, then its milliseconds."""

    rows: list[list[float]]
    now: Conditions


class Profile(_Strict, frozen=True, kw_only=True):
    format: Literal[1]
    source: str
    sink: str | None = None
    input_bytes: Bytes
    blocks: list[Block]
    links: list[Link] = []
    memory_mb: dict[str, Megabytes] = {}
    share_inputs: bool = True
    # If set, a node that computes nothing forwards data in chunks of this size, without waiting for the whole.
    chunk_bytes: Bytes | None = None
    made_from: MadeFrom | None = None
    calibration: dict[str, Calibration] = {}

    @property
    def hosts(self) -> list[str]:
        """The nodes that compute."""
        return list(dict.fromkeys(itertools.chain.from_iterable(block.ms for block in self.blocks)))

    @property
    def nodes(self) -> list[str]:
        ends = (end for link in self.links for end in (link.a, link.b))
        return list(dict.fromkeys([self.source, *self.hosts, *ends]))

    @property
    def home(self) -> str:
        return self.sink or self.source


def read_profile(path: Path) -> Profile:
    text = read_text(path, MAX_FILE_BYTES)
    try:
        table = msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        at = re.search(r"\(byte (\d+)\)", str(error))
        line = f" in line {len(text.encode()[: int(at[1]) + 1].splitlines())}" if at else ""
        raise InputError(f"{path}: is not a JSON object{line}: {error}. `edgenet profile` writes one.") from None
    try:
        profile = msgspec.convert(table, Profile)
    except msgspec.ValidationError:
        # This converter is a hundred times slower, but accepts other spellings and explains every mistake.
        profile = tomlfile.convert(table, Profile, str(path))
    tomlfile.refuse(str(path), list(itertools.islice(_mistakes(profile), 20)))
    return profile


def write_profile(profile: Profile, path: Path) -> None:
    """Writes one line for each block and link, so that the file can be edited by hand."""
    parts = []
    for key, value in msgspec.to_builtins(profile).items():
        lines = [msgspec.json.encode(one).decode() for one in (value if isinstance(value, list) else [value])]
        parts.append(f'"{key}": ' + ("[\n  " + ",\n  ".join(lines) + "\n]" if isinstance(value, list) else lines[0]))
    path.write_text("{\n" + ",\n".join(parts) + "\n}\n", encoding="utf-8")


def _mistakes(profile: Profile) -> Iterator[str]:
    nodes, blocks = profile.nodes, profile.blocks
    if not 0 < len(blocks) <= MAX_BLOCKS or len(nodes) > MAX_NODES:
        yield f"has {len(blocks)} blocks and {len(nodes)} nodes, but may have 1 to {MAX_BLOCKS:,} and {MAX_NODES:,}."
        return
    for name in (*nodes, profile.home, *(block.name for block in blocks)):
        if not name.strip() or re.search("[\x00-\x1f\x7f-\x9f\ufffe\uffff]", name):
            yield f"has the name {name!a:.80}, which is empty or holds a control character."
    spellings: dict[str, str] = {}
    for name in nodes:
        if (first := spellings.setdefault(name.strip().casefold(), name)) != name:
            yield f'names both "{first}" and "{name}". Spell a node one way.'
    if profile.source not in {*profile.hosts, *(end for link in profile.links for end in (link.a, link.b))}:
        yield f'source is "{profile.source}", which has no times and no links. {suggest(profile.source, nodes[1:])}'
    named = [("sink", profile.home), *(("memory_mb", name) for name in profile.memory_mb)]
    named += [(f"block {one.name}", name) for one in blocks for name in (*one.pack_ms, *one.unpack_ms)]
    known = set(nodes)
    yield from (
        f'{key} names "{name}", which is no node. {suggest(name, nodes)}' for key, name in named if name not in known
    )
    pairs = set()
    for link in profile.links:
        if link.a == link.b or frozenset((link.a, link.b)) in pairs:
            yield f"the link from {link.a} to {link.b} leads nowhere, or is given twice. One link goes both ways."
        pairs.add(frozenset((link.a, link.b)))
    shares = [(block.name, block.reach) for block in blocks if block.reach is not None]
    if blocks[0].reach not in (None, 1):
        yield f"{blocks[0].name} has a reach of {blocks[0].reach:g}, but every input reaches the first block."
    for (before, most), (name, share) in itertools.pairwise(shares):
        if share > most:
            yield f"{name} has a reach of {share:g}, but only {most:g} of inputs reach {before}, which is before it."
