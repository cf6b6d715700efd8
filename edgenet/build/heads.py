"""An exit's small classifier on cached features: trained in torch, and written into the backbone's graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from edgenet.build.data import Indices
from edgenet.build.recipe import Recipe
from edgenet.build.rows import Rows
from edgenet.build.training import Regime, best_device, train
from edgenet.cut.graft import Graft

DROPOUT = 0.2
SMOOTHING = 0.05
SAMPLE = 2048
# In distillation: of matching every logit, which says far more about a picture than its label does.
LOGIT_WEIGHT = 15.0


class Head(nn.Module):
    def __init__(self, sample: Tensor, hidden: int, classes: int, dropout: float) -> None:
        """Features are standardised by the `sample`. One that hardly varies there is not blown up."""
        super().__init__()
        self._dropout = dropout
        deviation = sample.std(0)
        self.mean = nn.Parameter(sample.mean(0), requires_grad=False)
        self.scale = nn.Parameter(1 / (deviation + 0.25 * deviation.mean() + 1e-6), requires_grad=False)
        widths = [sample.shape[1], *([hidden] if hidden else []), classes]
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))

    def forward(self, features: Tensor) -> Tensor:
        row = (features - self.mean) * self.scale
        for index, layer in enumerate(self.layers):
            row = layer(functional.dropout(row.relu() if index else row, self._dropout, self.training))
        return row

    def add_to(self, graft: Graft, features: Sequence[str], output: str) -> None:
        row = graft.add("Concat", *features, axis=1)
        row = graft.add("Mul", graft.add("Sub", row, graft.constant(self.mean)), graft.constant(self.scale))
        for index, layer in enumerate(self.layers):
            weight, bias = (graft.constant(tensor.numpy(force=True)) for tensor in layer.parameters())
            name = output if index == len(self.layers) - 1 else ""
            row = graft.add("Gemm", graft.add("Relu", row) if index else row, weight, bias, transB=1, output=name)


@dataclass(frozen=True)
class Lessons:
    """What heads learn from. Rows count within the files of features."""

    features: Sequence[Rows]
    truth: Indices
    classes: int
    # The backbone's own logits, when they are what is learnt.
    teacher: Rows | None

    def read(self, taps: Sequence[int], rows: Indices) -> Tensor:
        return torch.cat([torch.from_numpy(self.features[tap].read(rows)) for tap in taps], dim=1).float()

    def fit(self, title: str, taps: Sequence[int], rows: Indices, recipe: Recipe, regime: Regime, saved: Path) -> Head:
        torch.manual_seed(recipe.seed)
        device = best_device()
        head = Head(self.read(taps, rows[:SAMPLE]), recipe.heads.hidden, self.classes, 0 if self.teacher else DROPOUT)
        if self.teacher:
            usual = torch.from_numpy(self.teacher.read(rows[:SAMPLE])).float()
            head.get_parameter(f"layers.{len(head.layers) - 1}.bias").data.copy_(usual.mean(0))
            variance = float(usual.var(0).mean()) + 1e-6
        head.to(device)

        def loss_of(batch: Indices) -> Tensor:
            logits, truth = head(self.read(taps, batch).to(device)), torch.from_numpy(self.truth[batch]).to(device)
            if self.teacher is None:
                return functional.cross_entropy(logits, truth, label_smoothing=SMOOTHING)
            wanted = torch.from_numpy(self.teacher.read(batch)).to(device).float()
            labelling = functional.cross_entropy(logits, truth) + functional.cross_entropy(logits, wanted.softmax(1))
            return labelling / 2 + LOGIT_WEIGHT * functional.mse_loss(logits, wanted) / variance

        train(title, head, loss_of, rows, regime, recipe.seed, saved)
        return head.cpu()

    def logits(self, head: Head, taps: Sequence[int], rows: Indices) -> NDArray[np.float32]:
        with torch.no_grad():
            blocks = np.array_split(rows, 1 + len(rows) // 512)
            return np.concatenate([head(self.read(taps, block)).numpy() for block in blocks])
