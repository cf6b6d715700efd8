"""Pictures and ONNX models that are small enough to make in a test."""

import numpy as np
import onnx
from onnx import numpy_helper
from PIL import Image

from edgenet.bundle.manifest import Manifest, Stage, seal, write_manifest
from edgenet.bundle.pictures import Preprocess

COLOURS = ("blue", "green", "red")


def colour_picture(chance, colour, side=16):
    """Noise, with one channel raised by anything from a little to a lot."""
    pixels = chance.integers(0, 130, (side, side, 3))
    pixels[..., 2 - COLOURS.index(colour)] += chance.integers(30, 125)
    return Image.fromarray(pixels.astype(np.uint8))


def save_colours(folder, each, flat=False, seed=0):
    chance = np.random.default_rng(seed)
    for colour in COLOURS:
        place = folder if flat else folder / colour
        place.mkdir(parents=True, exist_ok=True)
        for number in range(each):
            colour_picture(chance, colour).save(place / f"{colour}{number}.png")
    return folder


def save_model(path, text, weights=None, opset=17, **how):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> g {text}')
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in (weights or {}).items())
    onnx.save(model, path, **how)
    return path


def save_colour_model(path, batch="n", softmax=False, nhwc_bytes=False):
    """Six convolutions that pass the picture along among noise, and a head that names the brightest channel."""
    chance = np.random.default_rng(0)
    weights = {"head": np.zeros((3, 16), np.float32)}
    weights["head"][:, :3] = 20 * np.eye(3)[::-1]
    lines = ["f = Cast<to=1>(x)", "r0 = Transpose<perm=[0,3,1,2]>(f)"] if nhwc_bytes else ["r0 = Identity(x)"]
    for layer in range(1, 7):
        kernel = chance.normal(0, 0.1, (16, 3 if layer == 1 else 16, 3, 3)).astype(np.float32)
        kernel[:3] = 0
        kernel[range(3), range(3), 1, 1] = 1
        weights |= {f"w{layer}": kernel, f"b{layer}": np.zeros(16, np.float32)}
        lines += [f"c{layer} = Conv<pads=[1,1,1,1]>(r{layer - 1}, w{layer}, b{layer})", f"r{layer} = Relu(c{layer})"]
    lines += ["p = GlobalAveragePool(r6)", "row = Flatten(p)", "s = Gemm<transB=1>(row, head)"]
    lines += ["y = Softmax(s)" if softmax else "y = Identity(s)"]
    taken = f"uint8[{batch},16,16,3]" if nhwc_bytes else f"float[{batch},3,16,16]"
    return save_model(path, f"({taken} x) => (float[{batch},3] y) {{ {' '.join(lines)} }}", weights)


def halved(model):
    for weight in model.graph.initializer:
        weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight).astype(np.float16), weight.name))
    for tensor in (*model.graph.input, *model.graph.output):
        tensor.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    return model


def quantised(model, form, folder, signed=False):
    """The colour model as ONNX Runtime's own tool leaves it, for pixels of 0 to 1. `form` is QDQ or QOperator."""
    from onnxruntime import quantization as tool

    chance, shape = np.random.default_rng(0), Preprocess(height=16, width=16)
    examples = ({"x": shape.tensor(colour_picture(chance, colour))} for colour in COLOURS * 20)
    reader = type("Reader", (tool.CalibrationDataReader,), {"get_next": lambda _: next(examples, None)})()
    levels = tool.QuantType.QInt8 if signed else tool.QuantType.QUInt8
    tool.quantize_static(
        model, folder / "q.onnx", reader, tool.QuantFormat[form], reduce_range=True, activation_type=levels
    )
    return onnx.load(folder / "q.onnx")


def save_colour_bundle(folder, padding_bytes=0):
    """Two stages, each of whose exits names the brightest channel. The first is never sure."""
    folder.mkdir(parents=True)
    head = np.eye(3, dtype=np.float32)[::-1]
    for stage, (taken, scale) in enumerate((("image", 0.1), ("t", 50))):
        body = f"p = GlobalAveragePool({taken}) row = Flatten(p) s{stage} = Gemm(row, head)"
        gives, body = ("", body) if stage else ("float[1,3,8,8] t, ", f"t = Relu(image) {body}")
        text = f"(float[1,3,8,8] {taken}) => ({gives}float[1,3] s{stage}) {{ {body} }}"
        save_model(folder / f"stage{stage}.onnx", text, {"head": scale * head})
    (folder / "notes.txt").write_bytes(np.random.default_rng(0).bytes(padding_bytes))
    stages = (Stage(file="stage0.onnx", passes=("t",), logits="s0"), Stage(file="stage1.onnx", logits="s1"))
    shape = Preprocess(height=8, width=8)
    bundle = seal(folder, Manifest(name="colours", labels=COLOURS, preprocess=shape, stages=stages, thresholds=(0.9,)))
    write_manifest(bundle)
    return bundle
