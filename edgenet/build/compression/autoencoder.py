"""The bottleneck's autoencoder, which encodes a feature map in a fixed number of bytes and decodes it again.

Its initial weights are computed directly, as the best linear code for what the later stages are sensitive to. Training
only improves on that code. A *quick* autoencoder is the untrained linear code, with one byte for each component of a
small patch.
"""

import heapq
import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgenet.build.exits.taps import as_map, has_channels_last

MAX_PATCH_VALUES = 4096
MIN_CODE_SIDE = 4
HIDDEN = 256
# By bit count, for a normally distributed value: the best uniform step (STEP), and the share of variance lost (LOST).
STEP = {1: 1.596, 2: 0.996, 4: 0.335, 8: 0.031}
# The step of a quick code. Real components have long tails, so at 8 bits clipping costs more than rounding.
QUICK_STEP = 0.0625
LOST = {0: 1.0, 1: 0.363, 2: 0.119, 4: 0.0115, 8: 0.0001}


class PatchGrid:
    """Divides a tensor into patches, each of which gets the same number of bytes."""

    def __init__(self, shape: tuple[int, ...], budget: int, max_values: int = MAX_PATCH_VALUES) -> None:
        self.shape, self.channels_last = shape, has_channels_last(shape)
        self.channels, *self.sides = as_map(torch.zeros(shape), self.channels_last).shape[1:]
        self.side = max(1, min(math.isqrt(max_values // self.channels), min(self.sides) // MIN_CODE_SIDE))
        while self.side < min(self.sides) and math.prod(self.cells) > budget // 4:
            self.side += 1
        self.values = self.channels * self.side**2
        self.patch_bytes = max(1, min(budget // math.prod(self.cells), self.values))
        # The padding below and to the right of the feature map.
        self.padding = [-length % self.side for length in self.sides]

    @property
    def cells(self) -> list[int]:
        """The number of patches along each side."""
        return [-(-length // self.side) for length in self.sides]

    def patches(self, tensor: Tensor) -> Tensor:
        """Returns the patches as batch x values x rows x columns."""
        below, right = self.padding
        whole = as_map(tensor, self.channels_last)
        return functional.pixel_unshuffle(
            functional.pad(whole, (0, right, 0, below)) if below or right else whole, self.side
        )

    def tensor(self, patches: Tensor) -> Tensor:
        whole = functional.pixel_shuffle(patches, self.side)[:, :, : self.sides[0], : self.sides[1]]
        whole = whole if len(self.shape) == 4 else whole.squeeze(3)
        return whole.movedim(1, -1) if self.channels_last else whole


class Moments:
    """Accumulates the mean, the covariance and the minimum of the patches of many tensors."""

    def __init__(self, layout: PatchGrid) -> None:
        self.layout, self._count, self.least = layout, 0, math.inf
        self._total = torch.zeros(layout.values).double()
        self._products = torch.zeros(layout.values, layout.values).double()

    def add(self, batch: Tensor) -> None:
        rows = self.layout.patches(batch).movedim(1, -1).flatten(0, 2)
        self._count, self.least = self._count + len(rows), min(self.least, float(batch.min()))
        self._total += rows.sum(0).cpu()
        self._products += (rows.T @ rows).cpu()

    @property
    def mean(self) -> Tensor:
        return self._total / self._count

    @property
    def covariance(self) -> Tensor:
        return self._products / self._count - torch.outer(self.mean, self.mean)


def share_bits(variances: list[float], bits: int) -> list[int]:
    """Allocates each bit to the component whose error it lowers most. `variances` must be in descending order."""
    shares, left = [0] * len(variances), bits
    offers = [(-variance * (LOST[0] - LOST[1]), index) for index, variance in enumerate(variances)]
    while offers and left:
        _, index = heapq.heappop(offers)
        now = max(1, 2 * shares[index])
        if now - shares[index] <= left:
            left, shares[index] = left - (now - shares[index]), now
            if now < 8:
                heapq.heappush(offers, (-variances[index] * (LOST[now] - LOST[2 * now]) / now, index))
    return sorted(filter(None, shares), reverse=True)


class Autoencoder(nn.Module):
    mean: Tensor
    tops: Tensor
    steps: Tensor
    places: Tensor
    bytes_of: Tensor
    weigh: Tensor
    unweigh: Tensor
    spread: Tensor

    def __init__(self, tokens: Moments, gradients: Moments, is_quick: bool) -> None:
        """`gradients` holds the moments of the task's gradients with respect to the tokens."""
        super().__init__()
        layout, mean, covariance, sensitivity = tokens.layout, tokens.mean, tokens.covariance, gradients.covariance
        self.layout, self.is_quick, self.is_rectified = layout, is_quick, tokens.least >= 0
        identity = torch.eye(layout.values, dtype=torch.float64)
        root = torch.linalg.cholesky(sensitivity / (sensitivity.diagonal().mean() + 1e-30) + 0.1 * identity)
        variances, axes = (part.flip(-1) for part in torch.linalg.eigh(root.T @ covariance @ root))
        variances = variances.clamp(min=1e-6 * float(variances[0]) + 1e-12)
        size = layout.patch_bytes
        bits = torch.tensor([8] * size if is_quick else share_bits(variances.tolist(), 8 * size))
        width, deviations = len(bits), variances.sqrt()
        # Wider values come first and each width divides 8, so none straddles two bytes.
        starts = bits.cumsum(0) - bits
        fixed = {
            "mean": mean.view(-1, 1, 1),
            "tops": (2**bits - 1).view(-1, 1, 1),
            "steps": torch.tensor([QUICK_STEP if is_quick else STEP[int(count)] for count in bits]).view(-1, 1, 1),
            "places": (2 ** (starts % 8)).view(-1, 1, 1),
            "bytes_of": functional.one_hot(starts // 8),
            # These map patches to and from a space where all errors matter equally, so one learning rate suffices.
            "weigh": (root @ axes).T / deviations[:width].mean(),
            "unweigh": torch.linalg.solve_triangular(root.T, axes, upper=True) * deviations[:width].mean(),
            "spread": deviations / deviations[:width].mean(),
        }
        for name, value in fixed.items():
            self.register_buffer(name, value.float())
        self.analyse = nn.Parameter(torch.eye(width, layout.values))
        hidden = 0 if is_quick else min(HIDDEN, 2 * width)
        self.context = nn.Conv2d(width, hidden, 3, padding=1) if hidden else None
        self.synthesise = nn.Parameter(torch.eye(layout.values, width + hidden))
        self.synthesise.data[:, width:] = 0
        self.offset = nn.Parameter(torch.zeros(layout.values))

    @property
    def code_shape(self) -> tuple[int, ...]:
        return 1, *self.layout.cells, self.bytes_of.shape[1]

    def matrices(self) -> tuple[Tensor, Tensor, Tensor]:
        width = len(self.analyse)
        into = (self.analyse / self.spread[:width, None]) @ self.weigh
        back = self.unweigh @ (self.synthesise * self.spread[:, None])
        return (
            into[..., None, None],
            back[..., None, None],
            self.mean.flatten() + self.unweigh @ (self.offset * self.spread),
        )

    def forward(self, tensor: Tensor) -> Tensor:
        into, back, bias = self.matrices()
        exact = functional.conv2d(self.layout.patches(tensor) - self.mean, into) / self.steps + self.tops / 2
        exact = exact.clamp(min=0).minimum(self.tops)
        # Gradients pass through the rounding as if it were not there.
        code = (exact + (exact.round() - exact).detach() - self.tops / 2) * self.steps
        code = torch.cat([code, self.context(code).relu()], 1) if self.context else code
        tensor = self.layout.tensor(functional.conv2d(code, back, bias))
        return tensor.relu() if self.is_rectified else tensor
