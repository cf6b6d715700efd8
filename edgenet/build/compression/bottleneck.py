"""Trains the bottlenecks after the first exit, so that the later exits answer as they do without a bottleneck.

Training uses the float network, which gradients can pass through. The result is exported in the token's real precision.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from onnx import ModelProto
from torch import Tensor
from torch.nn import functional

from edgenet.build.backbones.chain import Step, run_all, step_of
from edgenet.build.backbones.network import Network, Stages
from edgenet.build.backbones.replica import Replica, unsupported
from edgenet.build.backbones.survey import survey
from edgenet.build.compression.autoencoder import MAX_PATCH_VALUES, Autoencoder, Moments, PatchGrid
from edgenet.build.compression.codec_models import decoder_of, encoder_of
from edgenet.build.data.pictures import DataSet, Indices
from edgenet.build.exits.training import Hyperparameters, best_device, train
from edgenet.build.progress import track
from edgenet.build.recipe import Recipe
from edgenet.bundle.manifest import PICTURE_INPUT
from edgenet.errors import InputError
from edgenet.fabric.wire.tensors import Tensors
from edgenet.model.cut.flow import Flow
from edgenet.model.engine.stages import TENSOR

# The thesis's token is 13.3 KB at 224 px. Some of that goes to the token's other fields.
BYTES_PER_PIXEL = 13_300 / 224**2
HEADER_BYTES = 320
MIN_BYTES = 256
# A quick code has one byte for each pixel, up to a limit. Its encoder gets this share of the first stage's
# multiply-adds. The encoder is one dense convolution, so that is about a tenth of the stage's time.
MAX_QUICK_BYTES, ENCODER_SHARE = 16_384, 0.15

BATCH = 8
LEARNING_RATE = 0.0003
COVARIANCE_PICTURES, GRADIENT_PICTURES = 768, 192


@dataclass(frozen=True)
class TrainedBottleneck:
    tensor: str
    encoder: ModelProto
    decoder: ModelProto
    # The size of the code, in bytes.
    size: int

    def round_trip(self) -> Step:
        encode, decode = step_of(self.encoder), step_of(self.decoder)

        def step(known: Tensors) -> Tensors:
            return {self.tensor: decode(encode({TENSOR: known[self.tensor]}))[TENSOR]}

        return step


def require_trainable(backbone: ModelProto, data: DataSet) -> None:
    if lacking := unsupported(backbone):
        raise InputError(f"--bottleneck cannot be trained through this backbone's {', '.join(lacking)}. Leave it out.")
    flow = Flow(backbone)
    try:
        Replica(flow, torch.device("cpu"))({PICTURE_INPUT: torch.from_numpy(data.batch(data.train[:2]))}, flow.outputs)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise InputError(
            f"--bottleneck cannot be trained through this backbone: {str(error)[:120]}. Leave it out."
        ) from None


class BottleneckTrainer:
    def __init__(self, network: Network, stages: Stages, float_stages: Stages, data: DataSet) -> None:
        self._data, self._device, picture = data, best_device(), {PICTURE_INPUT: data.batch(data.train[:1])}
        self._first, passes = step_of(float_stages.parts[0].model), float_stages.parts[0].passes
        example = self._first(picture)
        self._first_compute = survey(float_stages.parts[0].model, picture)[1].up_to(passes)
        self._floats = [name for name in passes if example[name].dtype.kind == "f"]
        self._tensor = max(self._floats, key=lambda name: example[name].size)
        self._shape = example[self._tensor].shape
        # Where an exit sits inside a block, int8 stages may pass the tensor on after it is dequantised.
        held, token = network.holding(self._tensor).name, step_of(stages.parts[0].model)(picture)
        self._in_token = held if held in token else max(stages.parts[0].passes, key=lambda name: token[name].size)
        self._scale = stages.scales.get(self._in_token)
        self._replica = Replica(Flow(network.float_model), self._device)
        self._logits = stages.logits[1:]

    def _tokens(self, rows: Indices) -> dict[str, Tensor]:
        columns = run_all([self._first], self._floats, self._data, rows)
        return {
            name: torch.from_numpy(column).to(self._device) for name, column in zip(self._floats, columns, strict=True)
        }

    def _later_logits(self, tokens: dict[str, Tensor], rows: Indices, tensor: Tensor) -> list[Tensor]:
        # The later stages read only the picture's shape.
        given = tokens | {
            self._tensor: tensor,
            PICTURE_INPUT: torch.from_numpy(self._data.batch(rows)).to(self._device),
        }
        logits: list[Tensor] = self._replica(given, self._logits)
        return logits

    def _batches(self, count: int, title: str) -> Iterator[tuple[Indices, dict[str, Tensor]]]:
        rows = self._data.train[:count]
        for start in track(range(0, len(rows), BATCH), title):
            yield rows[start : start + BATCH], self._tokens(rows[start : start + BATCH])

    def _gradients(self) -> Iterator[Tensor]:
        """Yields gradients of the later exits' logits along random directions, normalised for each picture."""
        for rows, tokens in self._batches(GRADIENT_PICTURES, "Measuring what the later stages need"):
            tensor = tokens[self._tensor].requires_grad_()
            logits = torch.cat(self._later_logits(tokens, rows, tensor), 1)
            (gradient,) = torch.autograd.grad(logits, tensor, torch.randn_like(logits))
            yield functional.normalize(gradient.flatten(1)).view(gradient.shape)

    def _layouts(self, given_bytes: int | None) -> dict[str, tuple[PatchGrid, bool]]:
        """Maps each codec to its patch grid and whether it is quick. A size below the default gets a trained code."""
        pixels = self._data.preprocess.height * self._data.preprocess.width
        usual = max(MIN_BYTES, min(MAX_QUICK_BYTES, pixels))
        if given_bytes and given_bytes < usual:
            return {"bottleneck": (PatchGrid(self._shape, given_bytes), False)}
        size = given_bytes or usual
        # Each byte costs a multiply-add for each value in its patch.
        patch_values = min(MAX_PATCH_VALUES, int(ENCODER_SHARE * self._first_compute / size))
        layouts = {"bottleneck": (PatchGrid(self._shape, size, patch_values), True)}
        if (small := max(MIN_BYTES, int(BYTES_PER_PIXEL * pixels) - HEADER_BYTES)) < size:
            layouts["bottleneck_small"] = PatchGrid(self._shape, small), False
        return layouts

    def fit(self, recipe: Recipe, saved: Path) -> dict[str, TrainedBottleneck]:
        """Returns the bottlenecks by codec name."""
        torch.manual_seed(recipe.seed)
        layouts, made = self._layouts(recipe.bottleneck_bytes), {}
        values, slopes = ({codec: Moments(layout) for codec, (layout, _) in layouts.items()} for _ in range(2))
        tensors = (tokens[self._tensor] for _, tokens in self._batches(COVARIANCE_PICTURES, "Measuring the tokens"))
        for batches, sums in ((tensors, values), (self._gradients(), slopes)):
            for batch in batches:
                for moments in sums.values():
                    moments.add(batch)
        for codec, (_, is_quick) in layouts.items():
            coder = Autoencoder(values[codec], slopes[codec], is_quick)
            if not is_quick:
                self._train(coder.to(self._device), recipe, saved)
            halves = encoder_of(coder.cpu(), self._scale), decoder_of(coder, self._scale)
            made[codec] = TrainedBottleneck(self._in_token, *halves, size=math.prod(coder.code_shape))
        return made

    def _train(self, coder: Autoencoder, recipe: Recipe, saved: Path) -> None:
        def loss_of(rows: Indices) -> Tensor:
            tokens = self._tokens(rows)
            with torch.no_grad():
                wanted = self._later_logits(tokens, rows, tokens[self._tensor])
            got = self._later_logits(tokens, rows, coder(tokens[self._tensor]))
            return torch.stack(
                [functional.mse_loss(one, other) / other.var() for one, other in zip(got, wanted, strict=True)]
            ).mean()

        rows = np.resize(self._data.train, recipe.bottleneck_steps * BATCH)
        train(
            "Training the bottleneck",
            coder,
            loss_of,
            rows,
            Hyperparameters(1, BATCH, LEARNING_RATE, 0.0),
            recipe.seed,
            saved,
        )
