"""Reaches the outputs of a torch backbone's inner modules."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from edgenet.errors import InputError, suggest


class Tapped(nn.Module):
    """A backbone that returns the outputs of the named modules, in the order that they run, and then its own."""

    def __init__(self, backbone: nn.Module, names: Sequence[str], example: Tensor) -> None:
        super().__init__()
        modules = dict(backbone.named_modules())
        for name in names:
            if not name or name not in modules:
                raise InputError(f"exits: the backbone has no module {name}. {suggest(name, filter(None, modules))}")
        self.backbone = backbone
        self.names = list(_depths(backbone, names, example))
        if unfit := [name for name in names if name not in self.names]:
            raise InputError(f"exits: the module {unfit[0]} gives no feature map.")

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        taps: dict[str, Tensor] = {}
        # Copy the output, because the next layer may work in place.
        scores = _run(self.backbone, self.names, image, lambda name, output: taps.update({name: output.clone()}))
        # In training, GoogLeNet and Inception add the scores of side heads.
        return (*(taps[name] for name in self.names), scores if isinstance(scores, Tensor) else scores[0])


def spread_blocks(backbone: nn.Module, example: Tensor, count: int) -> list[str]:
    """Returns up to `count` of the backbone's blocks, spaced about evenly by compute."""
    names = []
    for name, child in backbone.named_children():
        is_list = isinstance(child, nn.Sequential | nn.ModuleList)
        names += [f"{name}.{inner}" for inner, _ in child.named_children()] if is_list else [name]
    # If several modules have no compute between them, keep the last one.
    blocks = {depth: name for name, depth in _depths(backbone, names, example).items() if 0 < depth < 0.95}
    if not blocks:
        raise InputError("The backbone has no blocks to put exits after. Name some modules in `exits`.")
    nearest = [min(blocks, key=lambda depth: abs(depth - (step + 1) / (count + 1))) for step in range(count)]
    return [blocks[depth] for depth in dict.fromkeys(nearest)]


def _depths(backbone: nn.Module, names: Sequence[str], example: Tensor) -> dict[str, float]:
    """Maps each named module that gives a feature map to the share of the compute that is done when it ends."""
    flops: dict[str, int] = {}
    counter = FlopCounterMode(display=False)

    def note(name: str, output: Tensor) -> None:
        if isinstance(output, Tensor) and output.ndim in (3, 4):
            flops.pop(name, None)
            flops[name] = counter.get_total_flops()

    with counter, torch.no_grad():
        _run(backbone.eval(), names, example, note)
    return {name: done / max(1, counter.get_total_flops()) for name, done in flops.items()}


def _run(backbone: nn.Module, names: Sequence[str], image: Tensor, note: Callable[[str, Tensor], None]) -> Tensor:
    def hook(name: str, _module: nn.Module, _inputs: object, output: Tensor) -> None:
        note(name, output)

    hooks = [backbone.get_submodule(name).register_forward_hook(partial(hook, name)) for name in names]
    try:
        scores: Tensor = backbone(image)
    finally:
        for handle in hooks:
            handle.remove()
    return scores
