"""Frames with coloured squares in them, and detectors that find those without any training."""

import io

import numpy as np
import onnx
from PIL import Image, ImageDraw
from tiny_models import save_model

from edgenet.build.data.preprocessing import ImportOptions
from edgenet.build.importing import import_model

NAMES = ("red", "green", "blue")
INKS = dict(zip(NAMES, ((230, 20, 20), (20, 230, 20), (20, 20, 230)), strict=True))


def frame(boxes, size=(256, 192), ground=(90, 90, 90)):
    """`boxes` gives each colour's left, top, right and bottom."""
    image = Image.new("RGB", size, ground)
    for colour, (left, top, right, bottom) in boxes.items():
        ImageDraw.Draw(image).rectangle((left, top, right - 1, bottom - 1), INKS[colour])
    return image


def as_jpeg(image, **how):
    image.save(data := io.BytesIO(), "JPEG", quality=92, **how)
    return data.getvalue()


def walking(number):
    """A red square that goes to and fro."""
    left, top = 10 + abs(6 * number % 380 - 190), 30 + abs(number % 160 - 80)
    return {"red": (left, top, left + 40, top + 44)}


def save_frames(folder, scenes):
    folder.mkdir(parents=True, exist_ok=True)
    for number, boxes in enumerate(scenes):
        (folder / f"{number}.jpg").write_bytes(as_jpeg(frame(boxes)))
    return folder


def with_metadata(path, names):
    model = onnx.load(path)
    onnx.helper.set_model_props(
        model, {"author": "Ultralytics", "task": "detect", "names": str(dict(enumerate(names)))}
    )
    onnx.save(model, path)
    return path


def save_finder(path, side=128, names=NAMES):
    """As YOLOv10 lays them out: one box around all the pixels of each colour."""
    text = f"""(float[1,3,{side},{side}] x) => (float[1,3,6] y) {{
        c = Conv(x, w) on = Greater(c, level) mask = Cast<to=1>(on)
        columns = ReduceMax<axes=[2], keepdims=0>(mask) rows = ReduceMax<axes=[3], keepdims=0>(mask)
        left = ArgMax<axis=2>(columns) right = ArgMax<axis=2, select_last_index=1>(columns)
        top = ArgMax<axis=2>(rows) bottom = ArgMax<axis=2, select_last_index=1>(rows)
        whole = Concat<axis=2>(left, top, right, bottom) edges = Cast<to=1>(whole) box = Add(edges, past)
        any = ReduceMax<axes=[2]>(rows) score = Mul(any, sure) y = Concat<axis=2>(box, score, kinds) }}"""
    weights = {
        "w": (1.5 * np.eye(3) - 0.5).reshape(3, 3, 1, 1),
        "level": 0.4,
        "past": [0, 0, 1, 1],
        "kinds": [[[0], [1], [2]]],
    }
    weights["sure"] = [[[0.9 * (name in names)] for name in NAMES]]
    return with_metadata(
        save_model(path, text, {name: np.asarray(one, np.float32) for name, one in weights.items()}), NAMES
    )


def finder_bundle(folder, side=128, names=NAMES, stages=1):
    path = save_finder(folder.with_suffix(".onnx"), side, names)
    return import_model(path, folder, ImportOptions(classes=list(names)), stages=stages)
