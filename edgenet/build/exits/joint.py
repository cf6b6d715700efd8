"""The thesis's training: backbone and exits together, on the weighted sum of every exit's cross-entropy."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from edgenet.build.backbones.catalogue import TorchBackbone
from edgenet.build.backbones.chain import Columns, run_all, step_of
from edgenet.build.backbones.export import export
from edgenet.build.backbones.network import OWN_HEAD, ExitNetwork, Network, exit_costs
from edgenet.build.backbones.tapped import Tapped, spread_blocks
from edgenet.build.backbones.timing import Stopwatch
from edgenet.build.data.pictures import DataSet, Indices
from edgenet.build.exits.frontier import Exit, fit_temperature
from edgenet.build.exits.selection import last_useful, place
from edgenet.build.exits.taps import as_map, flat_grid, has_channels_last, pooling
from edgenet.build.exits.training import best_device, hyperparameters_of, train
from edgenet.build.recipe import Heads, Recipe, Training
from edgenet.build.settings import LearningTask
from edgenet.build.work import fingerprint
from edgenet.bundle.manifest import PICTURE_INPUT
from edgenet.errors import InputError
from edgenet.model.cut.flow import Flow
from edgenet.model.cut.graft import Graft
from edgenet.model.cut.parts import split

EPOCHS = 20
FROM_SCRATCH_RATE, FINE_TUNING_RATE = 0.004, 0.0005
SPARE_EXITS = 2


class _Head(nn.Module):
    def __init__(self, shape: tuple[int, ...], classes: int, design: Heads) -> None:
        super().__init__()
        self._channels_last = has_channels_last(shape)
        channels, *sides = as_map(torch.zeros(shape), self._channels_last).shape[1:]
        grid = flat_grid(channels, sides, design.grid)
        kernel, strides = pooling(sides, grid)
        width = channels * grid**2
        layers: list[nn.Module] = [nn.AvgPool2d(kernel, strides), nn.Flatten(), nn.BatchNorm1d(width)]
        if design.hidden:
            layers += [nn.Linear(width, design.hidden), nn.ReLU()]
        self.layers = nn.Sequential(*layers, nn.Linear(design.hidden or width, classes))

    def forward(self, tap: Tensor) -> Tensor:
        logits: Tensor = self.layers(as_map(tap, self._channels_last))
        return logits


class WithExits(nn.Module):
    """Returns every exit's class scores. The backbone's own scores come last."""

    def __init__(self, tapped: Tapped, example: Tensor, classes: int, design: Heads) -> None:
        super().__init__()
        self.tapped = tapped.eval()
        with torch.no_grad():
            taps = tapped(example)[:-1]
        self.heads = nn.ModuleList(_Head(tuple(tap.shape), classes, design) for tap in taps)

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        *taps, scores = self.tapped(image)
        return (*(head(tap) for head, tap in zip(self.heads, taps, strict=True)), scores)


def joint_loss(scores: Sequence[Tensor], truth: Tensor, weights: Sequence[float]) -> Tensor:
    """The thesis's equation 4.2, with the multi-class cross-entropy."""
    terms = [weight * functional.cross_entropy(exit, truth) for weight, exit in zip(weights, scores, strict=True)]
    return torch.stack(terms).sum()


def train_jointly(
    backbone: TorchBackbone, task: LearningTask, data: DataSet, recipe: Recipe, stopwatch: Stopwatch, work: Path
) -> ExitNetwork:
    torch.manual_seed(recipe.seed)
    if not task.keeps_head:
        backbone.renew_head(len(task.labels))
    example = torch.from_numpy(data.batch(data.train[:2]))
    names = recipe.exits or spread_blocks(backbone.network, example, recipe.max_exits + SPARE_EXITS)
    tapped = Tapped(backbone.network, names, example)
    network = WithExits(tapped, example, len(task.labels), recipe.heads)
    key = fingerprint(task.key, data.key, names, recipe.heads, recipe.training)
    _fit(network, data, recipe, work / f"joint-{key}.safetensors")
    logits = [f"exit{index}" for index in range(len(tapped.names) + 1)]
    model = export(network, {PICTURE_INPUT: example}, logits)
    kept = list(range(len(logits)))
    if not recipe.exits:
        truth = data.truth[data.validation]
        scores = run_all([step_of(model)], logits, data, data.validation, "Measuring each exit")
        exits = [Exit.of(one, truth, fit_temperature(one, truth)) for one in scores]
        depths, heads = exit_costs(Network(model, model), stopwatch)
        last = kept[-1] if task.keeps_head else last_useful(exits)
        kept = place(exits, depths, heads, recipe.max_exits, last, recipe.allowed_loss)

    def expected(images: NDArray[np.float32]) -> Columns:
        with torch.no_grad():
            scores = network(torch.from_numpy(images))
        return [scores[index].numpy() for index in kept]

    places = [[*tapped.names, OWN_HEAD][index] for index in kept]
    chosen, (plain,) = Graft(model).giving([logits[index] for index in kept]), split(Flow(model), [logits[-1:]])
    return ExitNetwork(Network(chosen, chosen), plain.model, places, expected)


def _fit(network: WithExits, data: DataSet, recipe: Recipe, saved: Path) -> None:
    exits = len(network.heads) + 1
    weights = recipe.training.exit_weights or [1.0] * exits
    if len(weights) != exits:
        raise InputError(f"training.exit_weights has {len(weights)} values, but there are {exits} exits with the last.")
    device = best_device()
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def loss_of(rows: Indices) -> Tensor:
        images = _augment(torch.from_numpy(data.batch(rows)), recipe.training)
        images = images.to(device, memory_format=torch.channels_last)
        return joint_loss(network(images), torch.from_numpy(data.truth[rows]).to(device), weights)

    rate = FROM_SCRATCH_RATE if recipe.weights.lower() == "none" else FINE_TUNING_RATE
    hyper = hyperparameters_of(recipe.training, len(data.train), EPOCHS, rate)
    train("Training", network, loss_of, data.train, hyper, recipe.seed, saved)
    network.to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]


def _augment(images: Tensor, training: Training) -> Tensor:
    count, _, height, width = images.shape
    if training.flip:
        images = torch.where(torch.rand(count, 1, 1, 1) < 0.5, images.flip(3), images)
    if training.shift_px:
        padded = functional.pad(images, (training.shift_px,) * 4, mode="replicate")
        corners = torch.randint(2 * training.shift_px + 1, (count, 2)).tolist()
        images = torch.stack([padded[i, :, y : y + height, x : x + width] for i, (y, x) in enumerate(corners)])
    return images
