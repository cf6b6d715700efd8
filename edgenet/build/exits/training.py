"""The shared training loop. It is seeded, shows progress, and saves checkpoints between epochs for resuming."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from edgenet.build.progress import track
from edgenet.build.recipe import Training
from edgenet.errors import EdgenetError
from edgenet.formats.files import replacing

MIN_STEPS = 200
MAX_DEFAULT_EPOCHS = 60
SAVE_GAP_S = 20.0

BatchLoss = Callable[[NDArray[np.int64]], Tensor]


@dataclass(frozen=True)
class Hyperparameters:
    epochs: int
    batch: int
    learning_rate: float
    weight_decay: float


def hyperparameters_of(given: Training, rows: int, epochs: int, learning_rate: float) -> Hyperparameters:
    """Returns the recipe's values, or else these defaults. A small data set gets more epochs, for enough steps."""
    epochs = max(epochs, min(MAX_DEFAULT_EPOCHS, MIN_STEPS // max(1, rows // given.batch)))
    return Hyperparameters(
        given.epochs or epochs, given.batch, given.learning_rate or learning_rate, given.weight_decay
    )


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def train(
    title: str,
    module: nn.Module,
    loss_of: BatchLoss,
    rows: NDArray[np.int64],
    hyper: Hyperparameters,
    seed: int,
    saved: Path,
) -> None:
    """Trains `module` on `loss_of(batch of rows)`. A resumed run gives the same weights as an uninterrupted one."""
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": hyper.weight_decay},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    optimiser = torch.optim.AdamW(groups, fused=True)
    batches = max(1, len(rows) // hyper.batch)
    done = _restore(saved, module, optimiser)
    saved_s = time.monotonic()
    module.train()
    for step in track(range(done * batches, hyper.epochs * batches), title):
        epoch, batch = divmod(step, batches)
        if batch == 0:
            torch.manual_seed(seed * 100_003 + epoch)
            order = np.array_split(rows[torch.randperm(len(rows)).numpy()], batches)
        for group in optimiser.param_groups:
            group["lr"] = hyper.learning_rate * _schedule((step + 0.5) / (hyper.epochs * batches))
        optimiser.zero_grad()
        loss = loss_of(order[batch])
        if not loss.isfinite():
            raise EdgenetError(f"{title} diverged. Lower training.learning_rate, or check --mean and --std.")
        torch.autograd.backward(loss)
        optimiser.step()
        if batch == batches - 1 and (epoch + 1 == hyper.epochs or time.monotonic() - saved_s > SAVE_GAP_S):
            _save(saved, epoch + 1, module, optimiser)
            saved_s = time.monotonic()
    module.eval()


def _schedule(progress: float, warm_up: float = 0.1) -> float:
    if progress < warm_up:
        return progress / warm_up
    return (1 + math.cos(math.pi * (progress - warm_up) / (1 - warm_up))) / 2


def _save(path: Path, epochs: int, module: nn.Module, optimiser: torch.optim.Optimizer) -> None:
    tensors = {f"module/{name}": value for name, value in module.state_dict().items()}
    for index, state in optimiser.state_dict()["state"].items():
        tensors |= {f"optimiser/{index}/{name}": value for name, value in state.items()}
    tensors["epochs"] = torch.tensor(epochs)
    with replacing(path) as draft:
        save_file({name: value.contiguous() for name, value in tensors.items()}, draft)


def _restore(path: Path, module: nn.Module, optimiser: torch.optim.Optimizer) -> int:
    if not path.exists():
        return 0
    tensors = load_file(path)
    module.load_state_dict({name: tensors[f"module/{name}"] for name in module.state_dict()})
    parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
    state: dict[int, dict[str, Tensor]] = {}
    for key, value in tensors.items():
        if key.startswith("optimiser/"):
            _, index, name = key.split("/")
            # The fused optimiser reads raw memory, so a moment needs the same memory layout as its parameter.
            laid_out = torch.empty_like(parameters[int(index)]).copy_(value) if value.ndim else value
            state.setdefault(int(index), {})[name] = laid_out
    optimiser.load_state_dict({"state": state, "param_groups": optimiser.state_dict()["param_groups"]})
    return int(tensors["epochs"])
