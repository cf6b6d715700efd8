"""Trains the bottleneck after the first exit for the task: the later exits must answer as they do without it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from onnx import ModelProto
from torch import Tensor
from torch.nn import functional

from edgenet.build.autoencoder import Autoencoder, Decoder, Encoder, Layout, moments
from edgenet.build.chain import Step, run_all, step_of
from edgenet.build.data import DataSet, Indices
from edgenet.build.export import export
from edgenet.build.network import ExitNetwork, Stages
from edgenet.build.progress import track
from edgenet.build.recipe import Recipe
from edgenet.build.replica import Replica, unsupported
from edgenet.build.training import Regime, best_device, train
from edgenet.bundle.manifest import PICTURE_INPUT
from edgenet.cut.flow import Flow
from edgenet.engine.stages import CODE, TENSOR
from edgenet.errors import InputError
from edgenet.wire.tensors import Tensors

# The thesis's token is 13.3 KB at 224 px. Some of that goes to the token's other fields.
BYTES_PER_PIXEL = 13_300 / 224**2
HEADER_BYTES = 320
MIN_BYTES = 256

BATCH = 16
LEARNING_RATE = 0.0003
COVARIANCE_PICTURES, GRADIENT_PICTURES = 768, 192


@dataclass(frozen=True)
class TrainedBottleneck:
    tensor: str
    encoder: ModelProto
    decoder: ModelProto
    # Of the code, in bytes.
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
    def __init__(self, network: ExitNetwork, stages: Stages, data: DataSet) -> None:
        self._data, self._device = data, best_device()
        self._first = step_of(stages.parts[0].model)
        self._passes = stages.parts[0].passes
        self._example = self._first({PICTURE_INPUT: data.batch(data.train[:1])})
        self._tensor = max(self._passes, key=lambda name: self._example[name].size)
        flow = Flow(network.model)
        self._replica = Replica(flow, self._device)
        self._logits = stages.logits[1:]
        self._floats = [name for name in self._passes if self._example[name].dtype.kind == "f"]

    def _tokens(self, rows: Indices) -> dict[str, Tensor]:
        columns = run_all([self._first], self._floats, self._data, rows)
        return {
            name: torch.from_numpy(column).to(self._device) for name, column in zip(self._floats, columns, strict=True)
        }

    def _later_logits(self, tokens: dict[str, Tensor], rows: Indices, tensor: Tensor) -> list[Tensor]:
        # The picture is there only for its shape.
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
        """Of the later exits' logits, along random directions. Each picture counts alike."""
        for rows, tokens in self._batches(GRADIENT_PICTURES, "Measuring what the later stages need"):
            tensor = tokens[self._tensor].requires_grad_()
            logits = torch.cat(self._later_logits(tokens, rows, tensor), 1)
            (gradient,) = torch.autograd.grad(logits, tensor, torch.randn_like(logits))
            yield functional.normalize(gradient.flatten(1)).view(gradient.shape)

    def start(self, budget: int) -> Autoencoder:
        layout = Layout(self._example[self._tensor].shape, budget)
        tensors = (tokens[self._tensor] for _, tokens in self._batches(COVARIANCE_PICTURES, "Measuring the tokens"))
        mean, covariance, least = moments(layout, tensors)
        return Autoencoder(layout, mean, covariance, moments(layout, self._gradients())[1], least).to(self._device)

    def train(self, recipe: Recipe, saved: Path) -> TrainedBottleneck:
        torch.manual_seed(recipe.seed)
        pixels = self._data.preprocess.height * self._data.preprocess.width
        coder = self.start(recipe.bottleneck_bytes or max(MIN_BYTES, int(BYTES_PER_PIXEL * pixels) - HEADER_BYTES))

        def loss_of(rows: Indices) -> Tensor:
            tokens = self._tokens(rows)
            with torch.no_grad():
                wanted = self._later_logits(tokens, rows, tokens[self._tensor])
            got = self._later_logits(tokens, rows, coder(tokens[self._tensor]))
            return torch.stack(
                [functional.mse_loss(one, other) / other.var() for one, other in zip(got, wanted, strict=True)]
            ).mean()

        rows = np.resize(self._data.train, recipe.bottleneck_steps * BATCH)
        train("Training the bottleneck", coder, loss_of, rows, Regime(1, BATCH, LEARNING_RATE, 0.0), recipe.seed, saved)
        return self.exported(coder)

    def exported(self, coder: Autoencoder) -> TrainedBottleneck:
        coder = coder.cpu().eval()
        tensor = torch.from_numpy(self._example[self._tensor].repeat(2, axis=0))
        encoder = Encoder(coder)
        code = encoder(tensor)
        halves = export(encoder, {TENSOR: tensor}, [CODE]), export(Decoder(coder), {CODE: code}, [TENSOR])
        return TrainedBottleneck(self._tensor, *halves, size=code[0].numel())
