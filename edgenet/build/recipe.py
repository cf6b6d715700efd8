"""What to build: the recipe file's schema. Options on the command line fill the same keys."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from edgenet.build.data.labels import read_labels
from edgenet.build.data.preprocessing import ImportOptions
from edgenet.bundle.manifest import Threshold
from edgenet.errors import InputError
from edgenet.formats import tomlfile
from edgenet.formats.files import expanded
from edgenet.release import MODELS

DATA_SET = "torchvision:"


class Training(Struct, frozen=True, kw_only=True):
    epochs: Annotated[int, Meta(ge=1, le=10_000)] | None = None
    batch: Annotated[int, Meta(ge=2, le=4096)] = 128
    learning_rate: Annotated[float, Meta(ge=1e-6, le=1)] | None = None
    weight_decay: Annotated[float, Meta(ge=0, le=1)] = 0.05
    # The thesis's c_e: one for each exit, the last included. Default: all 1.
    exit_weights: list[Annotated[float, Meta(ge=0, le=1000)]] = []
    flip: bool = False
    shift_px: Annotated[int, Meta(ge=0, le=64)] = 0


class Heads(Struct, frozen=True, kw_only=True):
    # The most cells along each side that a feature map is pooled to.
    grid: Annotated[int, Meta(ge=1, le=8)] = 4
    hidden: Annotated[int, Meta(ge=0, le=8192)] = 256


class Recipe(ImportOptions, frozen=True, kw_only=True):
    format: Literal[1] = 1
    name: str = ""
    backbone: str
    backbone_options: dict[str, Any] = {}
    # "hub", "none" or a file.
    weights: str = "hub"
    images: str
    data_dir: str = "data"
    labels: list[str] = []
    # An id for each label. Class folders may be named by id.
    label_ids: list[str] = []
    # The path of a table of the pictures' labels, and the column that holds the labels.
    annotations: str = ""
    label_column: str = ""
    method: Literal["auto", "frozen", "joint", "distill"] = "auto"
    head: Literal["auto", "keep", "new"] = "auto"
    exits: list[str] = []
    max_exits: Annotated[int, Meta(ge=1, le=8)] = 3
    max_accuracy_loss: Annotated[float, Meta(ge=0, le=100)] | None = None
    threshold: Threshold | None = None
    # Unset, it is tried for a detector and not for a classifier.
    int8: bool | None = None
    bottleneck: bool = False
    bottleneck_bytes: Annotated[int, Meta(ge=64, le=1 << 24)] | None = None
    bottleneck_steps: Annotated[int, Meta(ge=1, le=10**6)] = 100
    # Whether to distil a tiny network as the first stage. Default: only for a detector.
    student: bool | None = None
    ood_check: bool = False
    # The share of in-distribution pictures that the check lets through.
    ood_pass: Annotated[float, Meta(ge=0.5, le=1)] = 0.9
    seed: Annotated[int, Meta(ge=0, le=2**31)] = 0
    heads: Heads = Heads()
    training: Training = Training()

    @property
    def allowed_loss(self) -> float:
        """The allowed loss as a share. Distillation allows more, as it counts even a changed wrong answer as lost."""
        usual = 2.0 if self.method == "distill" else 1.0
        return (usual if self.max_accuracy_loss is None else self.max_accuracy_loss) / 100


def load_recipe(name: str | None, options: Mapping[str, object], settings: Iterable[str] = ()) -> Recipe:
    """`name` is a file or a built-in recipe. Paths in a file are relative to the file's folder."""
    table: dict[str, Any] = {}
    if name:
        path, shipped = expanded(name), MODELS / f"{name}.toml"
        table = tomlfile.read_table(shipped if shipped.is_file() and not path.is_file() else path)
        _resolve_paths(table, path.parent)
    table |= {tomlfile.spelled_in(table, key): value for key, value in options.items() if value not in (None, [])}
    tomlfile.apply_settings(table, settings)
    if missing := [f"--{key}" for key in ("backbone", "images") if tomlfile.spelled_in(table, key) not in table]:
        raise InputError(f"Give {' and '.join(missing)}, as an option or in a recipe file.")
    if isinstance(labels := table.get(key := tomlfile.spelled_in(table, "labels")), str):
        table[key], ids = read_labels(labels)
        table.setdefault(tomlfile.spelled_in(table, "label_ids"), ids)
    return tomlfile.convert(table, Recipe, name or "model build")


def _resolve_paths(table: dict[str, Any], folder: Path) -> None:
    for name in ("backbone", "weights", "images", "data_dir", "labels", "annotations"):
        value = table.get(key := tomlfile.spelled_in(table, name))
        if isinstance(value, str) and (name == "data_dir" or (folder / value).exists()):
            table[key] = str(folder / expanded(value))
