"""`model split`: any ONNX model as a bundle of stages with no exits. It needs no torch."""

import math
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from onnx import ModelProto

from edgenet.build.backbones.picture_input import CONVERTED, PictureInput
from edgenet.build.backbones.survey import session_of, survey
from edgenet.build.data.preprocessing import PictureOptions, resolve
from edgenet.build.progress import Notes
from edgenet.build.work import WorkFolder
from edgenet.bundle.arrays import MAX_ARRAY_BYTES, Arrays, TensorSpec, given_arrays
from edgenet.bundle.inputs import read_input
from edgenet.bundle.manifest import EXAMPLE, MAX_STAGES, Bundle, Manifest, Stage, seal
from edgenet.bundle.pictures import Preprocess
from edgenet.errors import EdgenetError, InputError, suggest
from edgenet.model.cut.files import input_specs, load_model
from edgenet.model.cut.flow import Flow
from edgenet.model.cut.parts import split
from edgenet.model.cut.points import FUSED, VIEWS, Cut, balanced, find_cuts
from edgenet.model.engine.opsets import save_stage
from edgenet.model.engine.process import RunFailed
from edgenet.model.engine.runtimes import Processor
from edgenet.model.engine.sessions import Session
from edgenet.model.engine.stages import Engine

DEFAULT_SIDE = 224
DEFAULT_LENGTH = 16


class PlainModel:
    def __init__(self, path: Path, pictures: PictureOptions, shapes: Sequence[str], example: Path | None) -> None:
        self._path, self._is_scaled = path, pictures.normalises
        model, warnings = load_model(path)
        self.notes = Notes()
        for text in warnings:
            self.notes.warn(text)
        self._given_specs = input_specs(Flow(model))
        model, self.preprocess = _taking_pictures(model, pictures, bool(shapes or example))
        self.specs = input_specs(Flow(model))
        self.example = self._read_example(example) if example else _example_inputs(self.specs, shapes, self.preprocess)
        if self.preprocess:  # Pictures get the size of --shape or of the example's array.
            (shape,) = (array.shape for array in self.example.values())
            height, width = shape[2:] if self.preprocess.layout == "nchw" else shape[1:3]
            if pictures.size and (height, width) != (pictures.size,) * 2:
                raise InputError(f"--size is {pictures.size}, but the shape given is {list(shape)}. Give only one.")
            self.preprocess = replace(self.preprocess, height=height, width=width)
        try:
            self.flow, costs = survey(model, self.example)
        except RunFailed as error:
            tried = "; ".join(f"{name} {list(array.shape)}" for name, array in self.example.items())
            raise InputError(f"{path}: does not run on {tried}: {error}. Give --shape or --example.") from None
        weights = {tensor.name for tensor in model.graph.initializer}
        if strange := [name for name in self.flow.outputs if name not in costs.seen and name not in weights]:
            remedy = "If it is a classifier, use `edgenet model import`."
            raise InputError(f"{path}: its output {strange[0]} is not a tensor of numbers. {remedy}")
        cuts, self._seen = find_cuts(self.flow, costs), costs.seen
        self.cuts = [cut for cut in cuts if not any(name.startswith(CONVERTED) for name in cut.tensors)]

    def bytes_of(self, tensor: str) -> int | None:
        seen = self._seen.get(tensor)
        return seen and seen.size * seen.dtype.itemsize

    def _read_example(self, path: Path) -> Arrays:
        try:
            data = read_input(path)
            arrays = given_arrays(data, self.specs, bool(self.preprocess))
            if arrays is None and self.preprocess is None:
                raise InputError("the model takes no pictures, so this must be an .npz file")
            return arrays or {self.specs[0].name: self.preprocess.tensor(data)}  # type: ignore[union-attr]
        except InputError as error:
            raise InputError(f"--example {path}: {error}.") from None

    def choose(self, stages: int | None, at: Sequence[int], share_inputs: bool) -> list[Cut]:
        if beyond := [number for number in at if not 0 <= number < len(self.cuts)]:
            raise InputError(f"--at {beyond[0]}: the cuts are numbered 0 to {len(self.cuts) - 1}. See --list.")
        if stages is None:
            return [self.cuts[number] for number in sorted(set(at))]
        usable = [cut for cut in self.cuts if share_inputs or not cut.carries_input]
        if len(usable) < stages - 1:
            why = (
                " The others would carry an input; --share-inputs allows that." if len(usable) < len(self.cuts) else ""
            )
            raise InputError(f"{self._path}: has {len(usable)} usable cuts, too few for {stages} stages.{why}")
        return balanced(usable, stages)

    def bridges(self) -> list[Cut]:
        """Returns the cuts that only one tensor crosses, and that separate no operators that a runtime would fuse."""
        followers = [cut.after for cut in self.cuts[1:]] + [self.flow.nodes[self.flow.active_nodes[-1]].op_type]
        cuts = [
            cut
            for cut, follower in zip(self.cuts, followers, strict=False)
            if len(cut.tensors) == 1 and not cut.carries_input and follower not in FUSED | VIEWS
        ]
        return cuts if len(cuts) < MAX_STAGES else balanced(cuts, MAX_STAGES)

    def write(self, cuts: Sequence[Cut], out: Path) -> Bundle:
        if len(cuts) >= MAX_STAGES:
            raise InputError(f"A bundle has at most {MAX_STAGES} stages.")
        outputs = self.flow.outputs
        if self.preprocess and not self._is_scaled and self._given_specs[0].dtype.startswith("float"):
            self.notes.warn(
                "Pictures will reach the model as values of 0 to 1. If it needs others, give --mean and --std."
            )
        with WorkFolder(out).open() as work:
            stages = []
            for index, part in enumerate(split(self.flow, [*(cut.tensors for cut in cuts), outputs], outputs)):
                passes = tuple(outputs) if index == len(cuts) else part.passes
                opset = save_stage(part.model, work.staging / (file := f"stage{index}.onnx"))
                stages.append(Stage(file=file, passes=passes, opset=opset))
            _save_example(work.staging / EXAMPLE, self.example)
            manifest = Manifest(
                name=out.resolve().name,
                preprocess=self.preprocess,
                inputs=tuple(self.specs),
                stages=tuple(stages),
                thresholds=(1.0,) * len(cuts),
                about={
                    "source": self._path.name,
                    "cut_bytes": [cut.bytes for cut in cuts],
                    "warnings": self.notes.warnings,
                },
            )
            staged = seal(work.staging, manifest)
            self._verify(staged)
            return work.install(staged)

    def _verify(self, bundle: Bundle) -> None:
        """Checks the stages against the user's file, or the converted model if inputs differ or loading fails."""
        try:
            source = Session(self._path, Processor(["cpu"])) if self.specs == self._given_specs else None
        except InputError:
            source = None
        source = source or session_of(self.flow.model)
        chained, _ = (engine := Engine(bundle, Processor(["cpu"]))).infer(self.example, bundle.manifest.thresholds)
        if engine.topic_warning:
            self.notes.warn(engine.topic_warning)
        once, again = source.run(self.example), source.run(self.example)
        for name, expected in once.items():
            got = chained[name]
            if not _close(expected, again[name]):
                self.notes.warn(f"The output {name} is random, so its values could not be checked.")
            elif not _close(expected, got):
                raise EdgenetError(f"The chained stages do not give the model's own {name}. Try other cuts with --at.")


def _close(expected: NDArray[Any], got: NDArray[Any]) -> bool:
    if expected.shape != got.shape or expected.dtype.kind != "f":
        return np.array_equal(expected, got)
    share = 2e-2 if expected.dtype == np.float16 else 1e-3
    scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    return np.allclose(got, expected, rtol=share, atol=share * scale, equal_nan=True)


def _save_example(path: Path, arrays: Arrays) -> None:
    """Writes an .npz file. `np.savez` would mistake a tensor named `file` for its argument, and add timestamps."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w") as member:
                np.save(member, array, allow_pickle=False)


def _taking_pictures(
    model: ModelProto, pictures: PictureOptions, has_shape: bool
) -> tuple[ModelProto, Preprocess | None]:
    """Adapts a picture model's input. A fixed batch or a missing batch axis is adapted only with picture options."""
    specs, is_asked = input_specs(Flow(model)), pictures != PictureOptions()
    picture, spec = PictureInput(model, specs[0]), specs[0]
    if len(specs) > 1 or not picture.forms:
        if is_asked:
            raise InputError("Picture options need a model whose one input is a picture. This one takes .npz files.")
        return model, None
    defaults = {"height": DEFAULT_SIDE, "width": DEFAULT_SIDE} | picture.scaling
    is_plain = len(spec.shape) == 4 and spec.shape[0] in (None, 1) and len(picture.forms) == 1
    if is_plain and (has_shape or spec.dtype == "float32"):
        # Skip the trial run: the model may not take the default size.
        preprocess = resolve(pictures, defaults, picture.forms[0])
        return picture.taking_floats(preprocess, spec.name), preprocess
    return picture.adapted(pictures, defaults, spec.name) if is_plain or is_asked else (model, None)


def _example_inputs(specs: Sequence[TensorSpec], shapes: Sequence[str], preprocess: Preprocess | None) -> Arrays:
    """Returns example inputs: noise for floats, and ones for integers, which are usually ids, masks or counts."""
    given, names = {}, [spec.name for spec in specs]
    for text in shapes:
        name, _, sizes = text.rpartition("=")
        if not re.fullmatch(r"\d+([,x]\d+)*", sizes) or (name := name or names[0]) not in names:
            raise InputError(f"--shape {text}: expected NAME=1,3,224,224 for an input. {suggest(name, names)}")
        given[name] = tuple(map(int, re.split("[,x]", sizes)))
    if preprocess and not given:
        return {names[0]: preprocess.tensor(preprocess.noise())}
    arrays, rng = {}, np.random.default_rng(0)
    for spec in specs:
        other = (
            DEFAULT_SIDE
            if len(spec.shape) == 4 and spec.shape[0] in (None, 1) and {1, 3} & {*spec.shape[1::2]}
            else DEFAULT_LENGTH
        )
        shape = given.get(spec.name) or tuple(size or (other if axis else 1) for axis, size in enumerate(spec.shape))
        if math.prod(shape) * np.dtype(spec.dtype).itemsize > MAX_ARRAY_BYTES:
            raise InputError(
                f"The input {spec.name} of {list(shape)} is over the limit of {MAX_ARRAY_BYTES >> 20} MiB."
            )
        values = rng.random(shape) if spec.dtype.startswith("float") else np.ones(shape)
        arrays[spec.name] = np.asarray(values).astype(spec.dtype)
    return given_arrays(arrays, specs, takes_pictures=False) or {}
