"""The bottleneck's network: a feature map to a fixed number of bytes, and back.

It starts as the best linear code for what the later stages are sensitive to, which is worked out directly, so training
only has to improve on that.
"""

import heapq
import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgenet.build.taps import has_channels_last

MAX_PATCH_VALUES = 4096
MIN_CODE_SIDE = 4
HIDDEN = 256
# For a normal value in so many bits: the best even step between levels, and the share of its variance that is lost.
STEP = {1: 1.596, 2: 0.996, 4: 0.335, 8: 0.031}
LOST = {0: 1.0, 1: 0.363, 2: 0.119, 4: 0.0115, 8: 0.0001}


class Layout:
    """How a tensor is seen as patches, each of which gets the same number of bytes."""

    def __init__(self, shape: tuple[int, ...], budget: int) -> None:
        self._rank, self._channels_last = len(shape), has_channels_last(shape)
        self.channels, *self._sides = self._as_map(torch.zeros(shape)).shape[1:]
        side = max(1, min(math.isqrt(MAX_PATCH_VALUES // self.channels), min(self._sides) // MIN_CODE_SIDE))
        while side < min(self._sides) and self._count(side) > budget // 4:
            side += 1
        self._side = side
        self.values = self.channels * side * side
        self.patch_bytes = max(1, min(budget // self._count(side), self.values))

    def _count(self, side: int) -> int:
        return math.prod(-(-length // side) for length in self._sides)

    def _as_map(self, tensor: Tensor) -> Tensor:
        tensor = tensor.movedim(-1, 1) if self._channels_last else tensor
        return tensor if self._rank == 4 else tensor.unsqueeze(3)

    def patches(self, tensor: Tensor) -> Tensor:
        """Batch x values x rows x columns."""
        below, right = (-length % self._side for length in self._sides)
        whole = self._as_map(tensor)
        return functional.pixel_unshuffle(
            functional.pad(whole, (0, right, 0, below)) if below or right else whole, self._side
        )

    def tensor(self, patches: Tensor) -> Tensor:
        whole = functional.pixel_shuffle(patches, self._side)[:, :, : self._sides[0], : self._sides[1]]
        whole = whole if self._rank == 4 else whole.squeeze(3)
        return whole.movedim(1, -1) if self._channels_last else whole


def moments(layout: Layout, batches: Iterable[Tensor]) -> tuple[Tensor, Tensor, float]:
    """The mean and covariance of the patches, and the least value in any."""
    count, least = 0, math.inf
    total, products = torch.zeros(layout.values).double(), torch.zeros(layout.values, layout.values).double()
    for batch in batches:
        rows = layout.patches(batch).movedim(1, -1).flatten(0, 2)
        count, least = count + len(rows), min(least, float(batch.min()))
        total += rows.sum(0).cpu()
        products += (rows.T @ rows).cpu()
    mean = total / count
    return mean, products / count - torch.outer(mean, mean), least


def share_bits(variances: list[float], bits: int) -> list[int]:
    """Gives each further bit to the component whose error it lowers most. The variances must be falling."""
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

    def __init__(self, layout: Layout, mean: Tensor, covariance: Tensor, sensitivity: Tensor, least: float) -> None:
        """`sensitivity` is the covariance of the task's gradients. `least` is 0 for a tensor that a ReLU made."""
        super().__init__()
        self.layout, self._is_rectified = layout, least >= 0
        identity = torch.eye(layout.values, dtype=torch.float64)
        root = torch.linalg.cholesky(sensitivity / (sensitivity.diagonal().mean() + 1e-30) + 0.1 * identity)
        variances, axes = (part.flip(-1) for part in torch.linalg.eigh(root.T @ covariance @ root))
        variances = variances.clamp(min=1e-6 * float(variances[0]) + 1e-12)
        bits = torch.tensor(share_bits(variances.tolist(), 8 * layout.patch_bytes))
        width, deviations = len(bits), variances.sqrt()
        # Wider values come first and each width divides 8, so none straddles two bytes.
        starts = bits.cumsum(0) - bits
        fixed = {
            "mean": mean.view(-1, 1, 1),
            "tops": (2**bits - 1).view(-1, 1, 1),
            "steps": torch.tensor([STEP[int(count)] for count in bits]).view(-1, 1, 1),
            "places": (2 ** (starts % 8)).view(-1, 1, 1),
            "bytes_of": functional.one_hot(starts // 8),
            # Between patches and the space in which all errors matter alike, so that one learning rate fits all.
            "weigh": (root @ axes).T / deviations[:width].mean(),
            "unweigh": torch.linalg.solve_triangular(root.T, axes, upper=True) * deviations[:width].mean(),
            "spread": deviations / deviations[:width].mean(),
        }
        for name, value in fixed.items():
            self.register_buffer(name, value.float())
        self.analyse = nn.Parameter(torch.eye(width, layout.values))
        self.context = nn.Conv2d(width, min(HIDDEN, 2 * width), 3, padding=1)
        self.synthesise = nn.Parameter(torch.eye(layout.values, width + self.context.out_channels))
        self.synthesise.data[:, width:] = 0
        self.offset = nn.Parameter(torch.zeros(layout.values))

    def matrices(self) -> tuple[Tensor, Tensor, Tensor]:
        width = len(self.analyse)
        into = (self.analyse / self.spread[:width, None]) @ self.weigh
        back = self.unweigh @ (self.synthesise * self.spread[:, None])
        return (
            into[..., None, None],
            back[..., None, None],
            self.mean.flatten() + self.unweigh @ (self.offset * self.spread),
        )

    def levels(self, tensor: Tensor, into: Tensor) -> Tensor:
        exact = functional.conv2d(self.layout.patches(tensor) - self.mean, into).float() / self.steps + self.tops / 2
        exact = exact.clamp(min=0).minimum(self.tops)
        return exact + (exact.round() - exact).detach() if self.training else exact.round()

    def restore(self, levels: Tensor, back: Tensor, bias: Tensor) -> Tensor:
        code = (levels - self.tops / 2) * self.steps
        tensor = self.layout.tensor(functional.conv2d(torch.cat([code, self.context(code).relu()], 1), back, bias))
        return tensor.relu() if self._is_rectified else tensor

    def forward(self, tensor: Tensor) -> Tensor:
        into, back, bias = self.matrices()
        return self.restore(self.levels(tensor, into), back, bias)


class Encoder(nn.Module):
    """For export: a trained autoencoder's first half, which also packs the levels into bytes."""

    def __init__(self, trained: Autoencoder) -> None:
        super().__init__()
        self.trained, self.into = trained, nn.Parameter(trained.matrices()[0].detach())
        self.pack = nn.Parameter((trained.bytes_of.T * trained.places.flatten())[..., None, None])

    def forward(self, tensor: Tensor) -> Tensor:
        return functional.conv2d(self.trained.levels(tensor, self.into), self.pack).round().to(torch.uint8)


class Decoder(nn.Module):
    def __init__(self, trained: Autoencoder) -> None:
        super().__init__()
        self.trained = trained
        self.back, self.bias = (nn.Parameter(matrix.detach()) for matrix in trained.matrices()[1:])
        self.byte_of = nn.Parameter(trained.bytes_of.argmax(1), requires_grad=False)

    def forward(self, code: Tensor) -> Tensor:
        shifted = (code.float().index_select(1, self.byte_of) / self.trained.places).floor()
        count = self.trained.tops + 1
        return self.trained.restore(shifted - (shifted / count).floor() * count, self.back, self.bias)
