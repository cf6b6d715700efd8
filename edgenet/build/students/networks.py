"""The students' networks, their loss and their data augmentation."""

import torch
from torch import Tensor, nn
from torch.nn import functional

# A detector's student gives one box for each cell of STRIDE pixels. Its input's sides are multiples of COARSEST.
STRIDE, COARSEST = 4, 16
# The target score falls off around an object's centre over SPREAD of its size, and over at least LEAST_SPREAD cells.
SPREAD, LEAST_SPREAD = 0.16, 0.6


def _layer(inputs: int, outputs: int, stride: int = 1, side: int = 3) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )


class ClassifierStudent(nn.Sequential):
    def __init__(self, classes: int) -> None:
        layers = (
            _layer(3, 16, 2),
            _layer(16, 32, 2),
            _layer(32, 32),
            _layer(32, 64, 2),
            _layer(64, 64),
            _layer(64, 128, 2),
        )
        super().__init__(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, classes))


class DetectorStudent(nn.Module):
    """Predicts for each cell a box, and a logit for each class that an object's centre lies in the cell."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.fine = nn.Sequential(_layer(3, 16, 2), _layer(16, 32, 2))
        self.middle = nn.Sequential(_layer(32, 48, 2), _layer(48, 48))
        self.coarse = nn.Sequential(_layer(48, 64, 2), _layer(64, 64), _layer(64, 48, side=1))
        self.joined = _layer(48, 32)
        self.last, self.head = _layer(32, 32), nn.Conv2d(32, 4 + classes, 1)
        assert self.head.bias is not None
        self.head.bias.data[:4], self.head.bias.data[4:] = torch.tensor([0, 0, 1, 1]), -4

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each box's centre and size in pixels, and the logits."""
        middle = self.middle(fine := self.fine(images))
        middle = self.joined(middle + functional.interpolate(self.coarse(middle), scale_factor=2.0))
        cells = self.head(self.last(fine + functional.interpolate(middle, scale_factor=2.0)))
        centres = _centres(*cells.shape[2:]).to(cells.device) + STRIDE * cells[:, :2]
        return torch.cat([centres, STRIDE * cells[:, 2:4].clamp(max=6).exp()], 1), cells[:, 4:]


class Decoded(nn.Module):
    """A trained student whose output has YOLOv8's layout. Only an object's best cell keeps its score."""

    def __init__(self, student: DetectorStudent, shift: float) -> None:
        super().__init__()
        self.student, self._shift = student, shift

    def forward(self, images: Tensor) -> Tensor:
        boxes, logits = self.student(images)
        scores = (logits + self._shift).sigmoid()
        return torch.cat([boxes, scores * (scores >= functional.max_pool2d(scores, 3, 1, 1))], 1).flatten(2)


def _centres(rows: int, columns: int) -> Tensor:
    down, across = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    return STRIDE * (torch.stack([across, down]) + 0.5)


def detection_loss(boxes: Tensor, logits: Tensor, objects: Tensor) -> Tensor:
    """For each picture, `objects` has rows of class, score, centre and size. A row with a score of 0 is padding."""
    kinds, scores = objects[..., 0].long(), objects[..., 1, None, None]
    centres, sizes = objects[..., 2:4, None, None], objects[..., 4:, None, None].clamp(min=1)
    spreads = (SPREAD * sizes).clamp(min=LEAST_SPREAD * STRIDE)
    distances = ((_centres(*logits.shape[2:]).to(logits.device) - centres) / spreads).square().sum(2)
    # The nearest cell gets the whole score, unless the centre lies outside the picture.
    nearness = (-(distances - distances.amin((2, 3), keepdim=True).clamp(max=1.5)) / 2).exp()
    wanted = torch.zeros_like(logits).scatter_reduce(
        1, kinds[..., None, None].expand_as(nearness), nearness * scores, "amax"
    )
    errors = functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
    scoring = (errors * (logits.sigmoid() - wanted).abs()).sum()
    # Each cell learns the box of the object that is nearest.
    weights, owner = (nearness * scores).max(1)
    own = objects[torch.arange(len(objects))[:, None, None], owner].movedim(-1, 1)
    own_sizes = own[:, 4:].clamp(min=1)
    gaps = ((boxes[:, :2] - own[:, 2:4]).abs() / own_sizes).sum(1) + (boxes[:, 2:] / own_sizes).log().abs().sum(1) / 2
    weights = weights * (weights > 0.1)
    return scoring / scores.sum().clamp(min=1) + 4 * (gaps * weights).sum() / weights.sum().clamp(min=1)


def varied(images: Tensor, objects: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Augments pictures with a small shift, zoom and change of light. With `objects`, some are also mirrored."""
    count, _, height, width = images.shape
    scales = (1 + 0.2 * (2 * torch.rand(count, 1) - 1)).repeat(1, 2)
    scales[:, 0] *= torch.where((torch.rand(count) < 0.5) & (objects is not None), -1, 1)
    shifts = 0.2 * (2 * torch.rand(count, 2) - 1)
    is_same = torch.rand(count, 1) < 0.35
    scales, shifts = torch.where(is_same, 1, scales), torch.where(is_same, 0, shifts)
    grid = functional.affine_grid(torch.cat([scales.diag_embed(), shifts[..., None]], 2), list(images.shape), False)
    images = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    images = images * (1 + 0.1 * torch.randn(count, 1, 1, 1) + 0.03 * torch.randn(count, 3, 1, 1)) + 0.1 * torch.randn(
        count, 1, 1, 1
    )
    if objects is None:
        return images, None
    half, scales, shifts = torch.tensor([width, height]) / 2, scales[:, None], shifts[:, None]
    centres = ((objects[..., 2:4] / half - 1 - shifts) / scales + 1) * half
    return images, torch.cat([objects[..., :2], centres, objects[..., 4:] / scales.abs()], 2)
