"""The thesis's training: backbone and exits together, on the weighted sum of every exit's cross-entropy."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from edgenet.build.data import DataSet
from edgenet.build.recipe import Heads, Recipe, Training
from edgenet.build.training import best_device, train
from edgenet.errors import InputError, suggest


class Tapped(nn.Module):
    """A backbone that also returns the outputs of the named modules, ahead of its own."""

    def __init__(self, backbone: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        modules = dict(backbone.named_modules())
        for name in names:
            if name not in modules:
                raise InputError(f"exits: the backbone has no module {name}. {suggest(name, filter(None, modules))}")
        self.backbone = backbone
        self.names = list(names)

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        taps: list[Tensor] = []
        hooks = [
            self.backbone.get_submodule(name).register_forward_hook(lambda _m, _i, output: taps.append(output))
            for name in self.names
        ]
        try:
            scores = self.backbone(image)
        finally:
            for hook in hooks:
                hook.remove()
        return (*taps, scores)


class WithExits(nn.Module):
    """Returns every exit's class scores, the backbone's own last."""

    def __init__(self, tapped: Tapped, example: Tensor, classes: int, design: Heads) -> None:
        super().__init__()
        self.tapped = tapped.eval()
        with torch.no_grad():
            taps = tapped(example)[:-1]
        self.heads = nn.ModuleList(_head(tap.shape[1], classes, design) for tap in taps)

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        *taps, scores = self.tapped(image)
        return (*(head(tap) for head, tap in zip(self.heads, taps, strict=True)), scores)


def _head(channels: int, classes: int, design: Heads) -> nn.Module:
    width = channels * design.grid**2
    layers: list[nn.Module] = [nn.AdaptiveAvgPool2d(design.grid), nn.Flatten(), nn.BatchNorm1d(width)]
    if design.hidden:
        layers += [nn.Linear(width, design.hidden), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(design.hidden or width, classes))


def joint_loss(scores: Sequence[Tensor], truth: Tensor, weights: Sequence[float]) -> Tensor:
    """Equation 4.2, with the multi-class cross-entropy."""
    terms = [weight * functional.cross_entropy(exit, truth) for weight, exit in zip(weights, scores, strict=True)]
    return torch.stack(terms).sum()


def train_jointly(network: WithExits, data: DataSet, recipe: Recipe, work: Path) -> None:
    exits = len(network.heads) + 1
    weights = recipe.training.exit_weights or [1.0] * exits
    if len(weights) != exits:
        raise InputError(f"training.exit_weights has {len(weights)} values, but there are {exits} exits with the last.")
    device = best_device()
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def loss_of(rows: NDArray[np.int64]) -> Tensor:
        images = _augment(torch.from_numpy(data.batch(rows)), recipe.training)
        images = images.to(device, memory_format=torch.channels_last)
        return joint_loss(network(images), torch.from_numpy(data.truth[rows]).to(device), weights)

    train("Training", network, loss_of, data.train, recipe.training, recipe.seed, work / "joint.safetensors")
    network.to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]


def _augment(images: Tensor, plan: Training) -> Tensor:
    count, _, height, width = images.shape
    if plan.flip:
        images = torch.where(torch.rand(count, 1, 1, 1) < 0.5, images.flip(3), images)
    if plan.shift_px:
        padded = functional.pad(images, (plan.shift_px,) * 4, mode="replicate")
        corners = torch.randint(2 * plan.shift_px + 1, (count, 2)).tolist()
        images = torch.stack([padded[i, :, y : y + height, x : x + width] for i, (y, x) in enumerate(corners)])
    return images
