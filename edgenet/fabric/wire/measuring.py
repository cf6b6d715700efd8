"""What `edgenet profile` asks of a node on `_control/measure`, as JSON; and the node's reply."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from edgenet.fabric.wire.messages import Ms, Name

Side = Annotated[int, Meta(ge=1, le=8192)]
Amount = Annotated[float, Meta(ge=0, le=1e12)]


class Specimen(Struct, frozen=True):
    """An ONNX model of one layer. Each of its inputs has this shape."""

    model: bytes
    shape: Annotated[tuple[Annotated[int, Meta(ge=1, le=1 << 24)], ...], Meta(max_length=8)]


class Measure(Struct, frozen=True, kw_only=True):
    """It is repeated until `node` replies. With specimens it times those, and otherwise its model and its link."""

    id: Name
    node: Name
    codec: Literal["raw", "uint8", "bottleneck", "bottleneck_small"] = "raw"
    # The width and height of a usual input, whose decoding counts as part of stage 0.
    picture: tuple[Side, Side] | None = None
    specimens: Annotated[tuple[Specimen, ...], Meta(max_length=100)] = ()


class Conditions(Struct, frozen=True, kw_only=True):
    mhz: Amount = 0
    free_mb: Amount = 0
    # The share of the board's cores that other programs take.
    load: Amount = 0


class Measured(Struct, frozen=True, kw_only=True, tag="measured"):
    id: Name
    refused: str | None = None
    conditions: Conditions = Conditions()
    # For each stage, or for each specimen.
    ms: tuple[Ms, ...] = ()
    # To encode and to decode each stage's input.
    pack_ms: tuple[Ms, ...] = ()
    unpack_ms: tuple[Ms, ...] = ()
    # Of its link to the broker, one way.
    mbit: Amount = 0
    delay_ms: Ms = 0
