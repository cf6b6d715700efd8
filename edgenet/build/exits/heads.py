"""An exit's small classifier on cached features: trained in torch, and written into the backbone's graph."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from edgenet.build.compression.layers import Activation, add_conv, as_float, rounded, scale_over
from edgenet.build.data.pictures import Indices
from edgenet.build.exits.features import Features
from edgenet.build.exits.training import Hyperparameters, best_device, train
from edgenet.build.recipe import Heads, Recipe
from edgenet.model.cut.graft import Graft

DROPOUT = 0.15
SMOOTHING = 0.05
SAMPLE = 1024
# A map with fewer cells along a side gets only a 1 x 1 layer.
MIN_GRID = 3
MIN_WIDTH = 8
# In distillation, the weight of the loss on all logits. Logits say far more about a picture than its label does.
LOGIT_WEIGHT = 15.0


class _Layer(nn.Module):
    def __init__(self, inputs: int, outputs: int, side: int = 1, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, tensor: Tensor) -> Tensor:
        return functional.relu(self.norm(self.conv(tensor)))


class _Branch(nn.Module):
    """Turns one tap's pooled map into a vector. Convolutions need far fewer weights than a fully connected layer."""

    def __init__(self, sample: Tensor, design: Heads, dropout: float) -> None:
        """Standardises channels by `sample`. A floor on the deviation limits a nearly constant channel's gain."""
        super().__init__()
        deviation = sample.std((0, 2, 3), keepdim=True)
        self.mean = nn.Parameter(sample.mean((0, 2, 3), keepdim=True), requires_grad=False)
        self.scale = nn.Parameter(1 / (deviation + 0.25 * deviation.mean() + 1e-6), requires_grad=False)
        channels, grid = sample.shape[1:3]
        wide = design.hidden
        layers = [_Layer(channels, wide)] if wide else []
        self._dropout = dropout if grid < MIN_GRID else 0.0
        if wide and grid >= MIN_GRID:
            # A narrow backbone is fast, so its heads must be small too.
            wide = min(wide, 4 * max(channels, MIN_WIDTH))
            narrow = max(MIN_WIDTH, wide // 4)
            halving = [_Layer(narrow, narrow, 3, 2)] if grid > design.grid else []
            layers = [_Layer(channels, narrow), *halving, _Layer(narrow, wide, 3)]
        self._layers, self.layers = layers, nn.ModuleList(layers)
        self.width = wide or sample[0].numel()
        self._peaks: list[float] = []

    def _maps(self, features: Tensor) -> Iterator[Tensor]:
        """Yields each layer's output."""
        first, *others = self._layers
        # Fold the standardisation into the weights. Applying it to the features would take longer than the layer.
        weight = first.conv.weight * self.scale
        bias = -(weight * self.mean).sum((1, 2, 3))
        if self._dropout and self.training:
            features, bias = functional.dropout(features - self.mean, self._dropout), torch.zeros_like(bias)
        yield (tensor := functional.relu(first.norm(functional.conv2d(features, weight, bias))))
        for layer in others:
            yield (tensor := layer(tensor))

    def forward(self, features: Tensor) -> Tensor:
        if not self._layers:
            return ((features - self.mean) * self.scale).flatten(1)
        *_, last = self._maps(features)
        return last.mean((2, 3))

    @torch.no_grad()
    def calibrate(self, sample: Tensor) -> None:
        self._peaks = [float(tensor.max()) for tensor in self._maps(sample)] if self._layers else []

    @torch.no_grad()
    def add_to(self, graft: Graft, tensor: Activation) -> str:
        if not self._layers:
            centred = graft.add("Sub", as_float(graft, tensor), graft.constant(self.mean))
            return graft.add("Flatten", graft.add("Mul", centred, graft.constant(self.scale)))
        for index, (layer, peak) in enumerate(zip(self._layers, self._peaks, strict=True)):
            fused = nn.utils.fuse_conv_bn_eval(layer.conv, layer.norm)
            weight, bias = (one.detach().numpy() for one in fused.parameters())
            if index == 0:  # The first layer is 1 x 1, so the standardisation folds into it.
                weight = weight * self.scale.numpy()
                bias = bias - ((rounded(weight) if tensor.scale else weight) * self.mean.numpy()).sum(axis=(1, 2, 3))
            pads = [*layer.conv.padding] * 2
            tensor = add_conv(graft, tensor, weight, bias, scale_over(0, peak), strides=layer.conv.stride, pads=pads)
            # A quantised output needs no ReLU, because its range starts at 0.
            tensor = tensor if tensor.scale else Activation(graft.add("Relu", tensor.name))
        return graft.add("Flatten", graft.add("GlobalAveragePool", as_float(graft, tensor)))


class Head(nn.Module):
    def __init__(self, samples: Sequence[Tensor], design: Heads, classes: int, dropout: float) -> None:
        super().__init__()
        self._dropout = dropout
        self._branches = [_Branch(sample, design, dropout) for sample in samples]
        self.branches = nn.ModuleList(self._branches)
        self.classifier = nn.Linear(sum(branch.width for branch in self._branches), classes)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        row = torch.cat([branch(one) for branch, one in zip(self._branches, features, strict=True)], 1)
        logits: Tensor = self.classifier(functional.dropout(row, self._dropout, self.training))
        return logits

    def calibrate(self, samples: Sequence[Tensor]) -> None:
        """Measures the ranges that the head's layers need in int8."""
        for branch, sample in zip(self._branches, samples, strict=True):
            branch.calibrate(sample)

    def add_to(self, graft: Graft, features: Sequence[Activation], output: str) -> None:
        """The classifier stays in float32: eight bits are too coarse for logits, on which thresholds depend."""
        rows = [branch.add_to(graft, one) for branch, one in zip(self._branches, features, strict=True)]
        weight, bias = (graft.constant(tensor.numpy(force=True)) for tensor in self.classifier.parameters())
        graft.add("Gemm", graft.add("Concat", *rows, axis=1), weight, bias, transB=1, output=output)


@dataclass(frozen=True)
class HeadTrainer:
    """Trains heads on cached features. `rows` are always indices into the feature files."""

    features: Sequence[Features]
    truth: Indices
    classes: int
    # The backbone's own logits, which are the target in distillation. Otherwise None.
    teacher: Features | None

    def read(self, taps: Sequence[int], rows: Indices, device: torch.device | str = "cpu") -> list[Tensor]:
        return [self.features[tap].read(rows, device) for tap in taps]

    def fit(
        self, title: str, taps: Sequence[int], rows: Indices, recipe: Recipe, hyper: Hyperparameters, saved: Path
    ) -> Head:
        torch.manual_seed(recipe.seed)
        device, samples = best_device(), self.read(taps, rows[:SAMPLE])
        head = Head(samples, recipe.heads, self.classes, 0 if self.teacher else DROPOUT)
        if self.teacher:
            usual = self.teacher.read(rows[:SAMPLE])
            head.classifier.bias.data.copy_(usual.mean(0))
            variance = float(usual.var(0).mean()) + 1e-6
        head.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

        def loss_of(batch: Indices) -> Tensor:
            logits, truth = head(self.read(taps, batch, device)), torch.from_numpy(self.truth[batch]).to(device)
            if self.teacher is None:
                return functional.cross_entropy(logits, truth, label_smoothing=SMOOTHING)
            wanted = self.teacher.read(batch, device)
            labelling = functional.cross_entropy(logits, truth) + functional.cross_entropy(logits, wanted.softmax(1))
            return labelling / 2 + LOGIT_WEIGHT * functional.mse_loss(logits, wanted) / variance

        train(title, head, loss_of, rows, hyper, recipe.seed, saved)
        head.cpu().calibrate(samples)
        return head

    def logits(self, head: Head, taps: Sequence[int], rows: Indices) -> NDArray[np.float32]:
        with torch.no_grad():
            blocks = np.array_split(rows, 1 + len(rows) // 512)
            return np.concatenate([head(self.read(taps, block)).numpy() for block in blocks])
