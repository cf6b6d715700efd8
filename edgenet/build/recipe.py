"""What to build: the recipe file's schema. Options on the command line fill the same keys."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from edgenet import tomlfile
from edgenet.bundle.manifest import Threshold
from edgenet.bundle.pictures import Channels, Side


class Training(Struct, frozen=True, kw_only=True):
    epochs: Annotated[int, Meta(ge=1, le=10_000)] = 20
    batch: Annotated[int, Meta(ge=2, le=4096)] = 128
    learning_rate: Annotated[float, Meta(ge=1e-6, le=1)] = 0.004
    weight_decay: Annotated[float, Meta(ge=0, le=1)] = 0.05
    # The thesis's c_e: one for each exit, the last included. Default: all 1.
    exit_weights: list[Annotated[float, Meta(ge=0, le=1000)]] = []
    flip: bool = False
    shift_px: Annotated[int, Meta(ge=0, le=64)] = 0


class Heads(Struct, frozen=True, kw_only=True):
    grid: Annotated[int, Meta(ge=1, le=8)] = 2
    hidden: Annotated[int, Meta(ge=0, le=8192)] = 512


class Recipe(Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    name: str = ""
    backbone: str
    backbone_options: dict[str, Any] = {}
    weights: Literal["none"] = "none"
    images: str
    data_dir: str = "data"
    labels: list[str] = []
    size: Side
    channels: Channels = "rgb"
    mean: list[float] = []
    std: list[float] = []
    method: Literal["joint"] = "joint"
    exits: list[str]
    threshold: Threshold = 0.9
    seed: Annotated[int, Meta(ge=0, le=2**31)] = 0
    heads: Heads = Heads()
    training: Training = Training()


def load_recipe(path: Path, settings: Iterable[str] = ()) -> Recipe:
    table = tomlfile.read_table(path)
    tomlfile.apply_settings(table, settings)
    return tomlfile.convert(table, Recipe, str(path))
