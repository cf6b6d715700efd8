"""Static int8 through ONNX Runtime's own quantiser. Only a build imports this: it needs the onnx package."""

import logging
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import ModelProto
from onnxruntime import quantization as q

from edgenet.fabric.wire.tensors import Tensors
from edgenet.model.engine.process import RunFailed

# The operators that have an integer kernel, and those that only move data between two such operators.
OPERATORS = ["Conv", "Gemm", "MatMul", "Add", "Relu", "Clip", "MaxPool", "Concat", "GlobalAveragePool"]
WEIGHT_LEVELS = 64


class _Examples(q.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, examples: Iterable[Tensors]) -> None:
        self._examples = iter(examples)

    def get_next(self) -> Tensors | None:
        return next(self._examples, None)


def simplified(model: ModelProto) -> ModelProto:
    """With its constants folded and each bias inside its convolution, which the integer kernels need."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory(prefix="edgenet-") as folder:
        options.optimized_model_filepath = str(Path(folder, "simplified.onnx"))
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        result = onnx.load(options.optimized_model_filepath)
    result.ClearField("opset_import")  # ONNX Runtime lists every domain that it knows.
    result.opset_import.extend(model.opset_import)
    for place, node in enumerate(result.graph.node):
        node.name = node.name or f"node_{place}"
    return result


def quantise(
    model: ModelProto,
    example: Tensors,
    ranges: Mapping[str, tuple[float, float]],
    per_channel: bool,
    skipped: Sequence[str],
    operators: Sequence[str] = OPERATORS,
) -> ModelProto:
    """Quantises activations to uint8 over their `ranges`. An activation with no range gets its range in `example`.

    Weights get 7 bits, so that an x86 CPU without VNNI cannot saturate and gives the answers that were measured.
    """
    overrides = {name: [{"rmin": np.float32(low), "rmax": np.float32(high)}] for name, (low, high) in ranges.items()}
    logging.disable(logging.WARNING)  # The quantiser logs advice through the root logger.
    try:
        with tempfile.TemporaryDirectory(prefix="edgenet-") as folder:
            source, result = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
            onnx.save(model, source)
            q.quantize_static(
                source,
                result,
                _Examples([example]),
                op_types_to_quantize=list(operators),
                per_channel=per_channel,
                reduce_range=True,
                activation_type=q.QuantType.QUInt8,
                nodes_to_exclude=list(skipped),
                extra_options={"TensorQuantOverrides": overrides},
            )
            return onnx.load(result)
    except Exception as error:  # The quantiser has no error class of its own.
        raise RunFailed(" ".join(str(error).split())[:200]) from None
    finally:
        logging.disable(logging.NOTSET)
