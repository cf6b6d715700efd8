"""Out-of-distribution checks: at each exit, a score for how unlike the training pictures a picture is.

The score adds two distances of the backbone's pooled features. The Mahalanobis distance from the nearest class finds
pictures that are strange in any way. The relative Mahalanobis distance (Ren et al., 2021) subtracts the distance from
all classes together, and finds ordinary pictures that fall between the classes.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from edgenet.build.backbones.chain import run_all, step_of
from edgenet.build.backbones.network import ExitNetwork, Network
from edgenet.build.backbones.survey import survey, with_outputs
from edgenet.build.data.pictures import DataSet
from edgenet.build.exits.frontier import MARGIN_ERRORS
from edgenet.build.exits.taps import Tap, add_features, find_taps
from edgenet.build.recipe import Heads
from edgenet.fabric.wire.tensors import Tensors
from edgenet.model.cut.flow import Flow
from edgenet.model.cut.graft import Graft

MAX_PICTURES = 8000
# The number of principal components that keep their own variance. All other components share one variance.
MAX_COMPONENTS = 256
# Added to each variance, as a share of the mean variance.
SHRINKAGE = 0.3


def add_checks(
    network: Network, trained: ExitNetwork, data: DataSet, example: Tensors, passing: float
) -> tuple[Network, list[str]]:
    """Returns the network with checks, and the name of each exit's score. A score above 0 means unfamiliar.

    At least the `passing` share of the validation pictures pass each check.
    """
    graft = Graft(network.model)
    taps = trained.taps or find_taps(*survey(trained.backbone, example), [])
    features = [_pooled(graft, network, own) for own in _taps_by_exit(network, taps)]
    held, rows = len(data.validation), np.concatenate([data.validation, data.train[:MAX_PICTURES]])
    wanted = [*features, network.logits[-1]]
    *columns, logits = run_all(
        [step_of(with_outputs(graft.model, wanted))], wanted, data, rows, "Learning what is familiar"
    )
    truth = data.truth[rows[held:]]
    classes = torch.from_numpy(np.where(truth < 0, logits[held:].argmax(axis=1), truth))
    # Add a margin for sampling error.
    level = min(1.0, passing + MARGIN_ERRORS * math.sqrt(passing * (1 - passing) / held))
    names = []
    for index, (feature, column) in enumerate(zip(features, map(torch.from_numpy, columns), strict=True)):
        fitted = _Gaussians(column[held:].double(), classes)
        names.append(fitted.add_to(graft, feature, column[:held].double(), level, f"ood{index}"))
    return Network(graft.model, network.float_model, network.quantised), names


def _taps_by_exit(network: Network, taps: Sequence[Tap]) -> list[list[Tap]]:
    """Picks each stage's last tap, and the last one of another shape in the same stage, so that no token grows."""
    flow, chosen, earlier = Flow(network.float_model), [], set[int]()
    for logits in network.logits:
        needed = flow.ancestors([logits])
        before = [tap for tap in taps if flow.producer.get(tap.tensor) in needed] or list(taps[:1])
        others = [tap for tap in before if tap.shape != before[-1].shape and flow.producer[tap.tensor] not in earlier]
        chosen.append([*others[-1:], before[-1]])
        earlier |= needed
    return chosen


def _pooled(graft: Graft, network: Network, taps: Sequence[Tap]) -> str:
    """Adds nodes that average each tap's channels, normalise each vector to length 1, and join the vectors."""
    rows = []
    for tap in taps:
        row = graft.add("Flatten", add_features(graft, tap, network.holding(tap.tensor), Heads(grid=1, hidden=0)).name)
        rows.append(graft.add("LpNormalization", row, axis=1))
    return graft.add("Concat", *rows, axis=1)


def _sum_of_squares(graft: Graft, row: str, weights: Tensor) -> str:
    return graft.add("MatMul", graft.add("Mul", row, row), graft.constant(weights[:, None]))


class _Gaussians:
    """One Gaussian for each class, with a shared covariance, and one Gaussian for all pictures together."""

    def __init__(self, features: Tensor, classes: Tensor) -> None:
        (count, width), self._mean = features.shape, features.mean(0)
        centred, kept = features - self._mean, max(1, min(MAX_COMPONENTS, width, count // 4))
        torch.manual_seed(0)
        self._components = torch.svd_lowrank(centred, kept, niter=4)[2]
        projected = centred @ self._components
        numbers, members = map(torch.from_numpy, np.unique(classes, return_inverse=True))
        means = torch.stack([projected[members == place].mean(0) for place in range(len(numbers))])
        variance = float(centred.square().mean()) + 1e-12
        floor, spread = SHRINKAGE * variance, projected - means[members]
        within = spread.T @ spread / count + floor * torch.eye(kept)
        self._whitening = torch.linalg.cholesky(torch.linalg.inv(within))
        self._centres = means @ self._whitening
        self._overall = projected.square().mean(0) + floor
        self._rest = max(0.0, width * variance - float(projected.square().sum()) / count) / max(1, width - kept) + floor

    def _distances(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the squared Mahalanobis distance and the squared relative distance."""
        centred = features - self._mean
        squares = (projected := centred @ self._components).square()
        nearest = torch.cdist(projected @ self._whitening, self._centres).square().amin(1)
        return nearest + (centred.square().sum(1) - squares.sum(1)) / self._rest, nearest - (
            squares / self._overall
        ).sum(1)

    def add_to(self, graft: Graft, feature: str, held_out: Tensor, level: float, output: str) -> str:
        """Adds the score's nodes. `held_out` sets each distance's scale, and a limit that a `level` share passes."""
        distances = self._distances(held_out)
        plain, relative = (1 / (float(one.std(correction=0)) + 1e-3) for one in distances)
        limit = float((plain * distances[0] + relative * distances[1]).quantile(level, interpolation="higher")) + 1e-2
        centred = graft.add("Sub", feature, graft.constant(self._mean))
        projected = graft.add("MatMul", centred, graft.constant(self._components))
        whitened, centres = graft.add("MatMul", projected, graft.constant(self._whitening)), self._centres
        # The squared distance from a centre is the row's squared length minus this closeness.
        closeness = graft.add("Gemm", whitened, graft.constant(2 * centres.T), graft.constant(-centres.square().sum(1)))
        closest = graft.add(
            "GlobalMaxPool", graft.add("Reshape", closeness, graft.constant([-1, 1, len(centres), 1], np.int64))
        )
        terms = [
            _sum_of_squares(graft, centred, torch.full_like(self._mean, plain / self._rest)),
            _sum_of_squares(graft, projected, -plain / self._rest - relative / self._overall),
            _sum_of_squares(graft, whitened, torch.full_like(self._overall, plain + relative)),
            graft.add("Mul", graft.add("Flatten", closest), graft.constant(-plain - relative)),
        ]
        return graft.add("Sub", graft.add("Sum", *terms), graft.constant(limit), output=output)
