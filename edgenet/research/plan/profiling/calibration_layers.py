"""The synthetic layers of a calibration, each as an ONNX model of a few hundred bytes."""

import math
import random

import onnx

from edgenet.fabric.wire.measuring import Specimen
from edgenet.research.plan.profiling.layers import Layer, LayerKind

# Limits on a layer's size, so that a Raspberry Pi can time enough layers.
MAX_STEPS, MAX_VALUES = 1_000_000_000, 12_000_000
_SHARES = (12, 4, 2, 1, 0.5, 1, 0.5, 1, 1, 1)
_BODIES = {
    LayerKind.CONVOLUTION: "Conv<{window}, group={groups}>(x, w)",
    LayerKind.DEPTHWISE: "Conv<{window}, group={groups}>(x, w)",
    LayerKind.PRODUCT: "Gemm(x, w)",
    LayerKind.MAX_POOL: "MaxPool<{window}>(x)",
    LayerKind.MEAN_POOL: "AveragePool<{window}>(x)",
    LayerKind.GLOBAL_POOL: "GlobalAveragePool(x)",
    LayerKind.CHEAP: "Relu(x)",
    LayerKind.SMOOTH: "Sigmoid(x)",
    LayerKind.PAIR: "Add(x, y)",
    LayerKind.COPY: "Concat<axis=1>(x)",
}


def made_up_layers(count: int) -> list[Layer]:
    chance, layers = random.Random(0), dict[Layer, None]()
    while len(layers) < count:
        layer = _made_up(chance.choices(list(LayerKind), _SHARES)[0], chance)
        if layer.steps <= MAX_STEPS and layer.values <= MAX_VALUES:
            layers[layer] = None
    return list(layers)


def _made_up(kind: LayerKind, chance: random.Random) -> Layer:
    def about(low: float, high: float) -> int:
        return round(math.exp(chance.uniform(math.log(low), math.log(high))))

    def channels(side: int) -> int:
        """Draws a channel count. Smaller feature maps get more channels. Kernels favour counts that fill registers."""
        step = chance.choice((2, 8, 8, 16, 16, 32, 32, 32))
        return step * math.ceil(about(600 / side, 14_000 / side) / step) if side > 1 else step * about(1, 64)

    if kind == LayerKind.PRODUCT:
        return Layer(kind, about(64, 9000), about(8, 4096), chance.choice((1, 1, 1, about(2, 400))))
    side = chance.choice((7, 7, 14, 14, 28, 28, 56, 112, about(4, 256), about(4, 256), about(4, 64)))
    stride, width = chance.choice((1, 1, 1, 2)), channels(side)
    if kind == LayerKind.DEPTHWISE:
        return Layer(kind, width, width, side, chance.choice((3, 3, 5, 7)), stride, width)
    if kind in (LayerKind.MAX_POOL, LayerKind.MEAN_POOL):
        return Layer(kind, width, width, side, chance.choice((2, 3)), 3 - stride)
    if kind != LayerKind.CONVOLUTION:
        return Layer(kind, width, width, side)
    if (draw := chance.random()) < 0.05:  # A first layer.
        return Layer(
            kind, chance.choice((1, 3, 3)), 8 * about(1, 12), about(28, 320), chance.choice((3, 5, 7)), 3 - stride
        )
    if draw < 0.1:
        groups = chance.choice((2, 4, 8, 16, 32))
        width = groups * chance.choice((4, 8, 16, 32))
        return Layer(kind, width, width, side, 3, stride, groups)
    side = 1 if draw < 0.15 else side  # Squeeze and excitation.
    kernel = 1 if side == 1 else chance.choice((1, 1, 1, 1, 3, 3, 3, 5))
    return Layer(kind, channels(side), channels(side), side, kernel, 1 if side == 1 else stride)


def specimen_of(layer: Layer) -> Specimen:
    """Builds the ONNX model of a layer. The weights are generated when the model is loaded."""
    kind, taken, given, side, kernel, stride, groups = layer
    is_product = kind == LayerKind.PRODUCT
    shape = [side, taken] if is_product else [1, taken, side, side]
    weights = [taken, given] if is_product else [given, taken // groups, kernel, kernel]
    pads = [(kernel - 1) // 2] * 2 + [kernel // 2] * 2
    window = f"kernel_shape={[kernel] * 2}, strides={[stride] * 2}, pads={pads}"
    lines = [f"s = Constant<value=int64[{len(weights)}] {{{str(weights)[1:-1]}}}>()"]
    lines += ["w = ConstantOfShape<value=float[1] {0.01}>(s)"]
    lines = [
        *lines * (kind <= LayerKind.PRODUCT),
        "z = " + _BODIES[LayerKind(kind)].format(window=window, groups=groups),
    ]
    inputs = ", ".join(f"float{shape} {name}" for name in "xy"[: 1 + (kind == LayerKind.PAIR)])
    text = f"g ({inputs}) => (float[{','.join('?' * len(shape))}] z) {{ {' '.join(lines)} }}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    return Specimen(model.SerializeToString(), tuple(shape))
