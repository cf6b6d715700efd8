"""The body of an order from `edgenet profile`, and the measurements in a node's reply."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from edgenet.fabric.wire.messages import Ms

Side = Annotated[int, Meta(ge=1, le=8192)]
Amount = Annotated[float, Meta(ge=0, le=1e12)]


class Specimen(Struct, frozen=True):
    """An ONNX model of one layer. Each of its inputs has this shape."""

    model: bytes
    shape: Annotated[tuple[Annotated[int, Meta(ge=1, le=1 << 24)], ...], Meta(max_length=8)]


class Measure(Struct, frozen=True, kw_only=True, tag="measure"):
    """If there are specimens, the node times the specimens. Otherwise the node times its model and its link."""

    codec: Literal["raw", "uint8", "bottleneck", "bottleneck_small"] = "raw"
    # The width and height of a usual input, whose decoding counts as part of stage 0.
    picture: tuple[Side, Side] | None = None
    specimens: Annotated[tuple[Specimen, ...], Meta(max_length=100)] = ()


class Conditions(Struct, frozen=True, kw_only=True):
    mhz: Amount = 0
    free_mb: Amount = 0
    # The share of the board's cores that other programs take.
    load: Amount = 0


class Measured(Struct, frozen=True, kw_only=True):
    conditions: Conditions = Conditions()
    # The time of each stage, or of each specimen.
    ms: tuple[Ms, ...] = ()
    # The times to encode and to decode each stage's input.
    pack_ms: tuple[Ms, ...] = ()
    unpack_ms: tuple[Ms, ...] = ()
    # The rate and the one-way delay of the node's link to the broker.
    mbit: Amount = 0
    delay_ms: Ms = 0
