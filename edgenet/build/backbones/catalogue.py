"""Loads a torchvision or timm network by name, with hub weights, the user's own weights, or random ones."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import timm.data
import torch
import torchvision
from torch import Tensor, nn

from edgenet.build.backbones.checkpoints import read_checkpoint
from edgenet.build.data.labels import Labels
from edgenet.build.data.preprocessing import IMAGENET
from edgenet.build.recipe import Recipe
from edgenet.errors import EdgenetError, InputError, names, suggest
from edgenet.formats.files import expanded


@dataclass
class TorchBackbone:
    network: nn.Module
    # The `Preprocess` fields that the network's publisher specifies.
    published: dict[str, Any]
    labels: Labels
    # False if the loaded weights did not include the classifier head.
    has_own_head: bool = True

    def scores(self, images: Tensor) -> Tensor:
        try:
            with torch.no_grad():
                scores = self.network.eval()(images)
        except (RuntimeError, AssertionError, ValueError) as error:
            shape = " x ".join(map(str, images.shape[1:]))
            raise InputError(f"The backbone does not take pictures of {shape}: {error}. See --size.") from None
        if not isinstance(scores, Tensor) or scores.ndim != 2:
            raise InputError(
                "The backbone is no classifier. Export it to ONNX, and `edgenet model split` gives its tensors."
            )
        return scores

    def renew_head(self, classes: int) -> None:
        if hasattr(self.network, "reset_classifier"):  # timm's method also handles networks with two heads.
            self.network.reset_classifier(classes)  # type: ignore[operator]
            return
        name, old = _classifier(self.network)
        new = (
            nn.Linear(old.in_features, classes)
            if isinstance(old, nn.Linear)
            else nn.Conv2d(old.in_channels, classes, 1)
        )
        self.network.set_submodule(name, new)


def load_backbone(recipe: Recipe) -> TorchBackbone:
    library, name = _identify(recipe.backbone)
    torch.manual_seed(recipe.seed)
    create = _from_timm if library == "timm" else _from_torchvision
    choice = recipe.weights.lower()
    try:
        backbone = create(name, recipe, choice == "hub")
    except (TypeError, ValueError, AssertionError) as error:
        raise InputError(f"{recipe.backbone} cannot be made with these options: {error}") from None
    if choice not in ("hub", "none"):
        _load_own(backbone, expanded(recipe.weights), recipe.backbone)
    backbone.network.eval()
    return backbone


def _identify(text: str) -> tuple[str, str]:
    library, _, name = text.replace(":", "/", 1).rpartition("/")
    listed = {"torchvision": torchvision.models.list_models(torchvision.models), "timm": timm.list_models()}
    libraries = [one for one in listed if library.lower() in ("", one)]
    for one in libraries:
        if (name if one == "torchvision" else name.partition(".")[0]).lower() in listed[one]:
            return one, name.lower()
    if Path(text).is_file():
        raise InputError(f"--backbone {text}: is not an .onnx file. Name the network, and give this as --weights.")
    choices = [f"{one}/{known}" for one in libraries or listed for known in listed[one]]
    nearest = suggest(f"{(libraries or ['timm'])[0]}/{name}", choices)
    raise InputError(f"--backbone {text}: is neither an .onnx file nor a torchvision or timm classifier. {nearest}")


@contextlib.contextmanager
def _downloading(name: str) -> Iterator[None]:
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (TypeError, ValueError, AssertionError):
        raise
    except Exception as error:  # Each hub's client has errors of its own.
        why = " ".join(str(error).split())[:200]
        raise EdgenetError(f"The weights of {name} cannot be loaded: {why}. Give --weights FILE.") from None


def _from_timm(name: str, recipe: Recipe, pretrained: bool) -> TorchBackbone:
    try:
        about = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        raise InputError(f"--backbone {recipe.backbone}: {error}") from None
    options: dict[str, Any] = {"img_size": recipe.size} if about.fixed_input_size and recipe.size else {}
    options |= {"in_chans": 1} if recipe.channels == "gray" else {}
    with _downloading(name):
        network = timm.create_model(name, pretrained=pretrained, **(options | recipe.backbone_options))
    published = {"mean": about.mean, "std": about.std, "height": about.input_size[1], "width": about.input_size[2]}
    published |= {"resize": "crop", "crop_fraction": min(1.0, about.crop_pct), "interpolation": about.interpolation}
    is_imagenet = pretrained and about.num_classes == 1000
    return TorchBackbone(
        network, published, _imagenet(is_imagenet), not pretrained or bool(network.num_classes == about.num_classes)
    )


def _from_torchvision(name: str, recipe: Recipe, pretrained: bool) -> TorchBackbone:
    weights = torchvision.models.get_model_weights(name).DEFAULT
    options = dict(recipe.backbone_options)
    if name in ("googlenet", "inception_v3") and not pretrained:
        # Match the published networks, which users' weights nearly always start from. State dicts omit these options.
        options = {"transform_input": True, "aux_logits": False, "init_weights": False} | options
    with _downloading(name):
        network = torchvision.models.get_model(name, weights=weights if pretrained else None, **options)
    about = weights.transforms()
    side = about.crop_size[0]
    published = IMAGENET | {"mean": about.mean, "std": about.std, "height": side, "width": side, "resize": "crop"}
    published |= {"crop_fraction": min(1.0, side / about.resize_size[0]), "interpolation": about.interpolation.value}
    return TorchBackbone(network, published, _imagenet(pretrained))


def _imagenet(is_wanted: bool) -> Labels:
    if not is_wanted:
        return Labels([], [])
    categories = torchvision.models.ResNet18_Weights.DEFAULT.meta["categories"]
    return Labels(list(categories), list(timm.data.ImageNetInfo().label_names()))  # type: ignore[attr-defined,no-untyped-call]


def _classifier(network: nn.Module) -> tuple[str, nn.Linear | nn.Conv2d]:
    return [(name, layer) for name, layer in network.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)][-1]


def _load_own(backbone: TorchBackbone, path: Path, title: str) -> None:
    state = read_checkpoint(path)
    first = next(iter(backbone.network.state_dict()))
    # DataParallel, torch.compile and Lightning each put a prefix on every name.
    prefix = min((key.removesuffix(first) for key in state if f".{key}".endswith(f".{first}")), key=len, default="")
    state = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
    name = _classifier(backbone.network)[0]
    state = {key: value for key, value in state.items() if not key.lower().startswith("aux")}
    own_head = [key for key in state if key.startswith(f"{name}.")]
    if len(own_head) == 2 and state[max(own_head)].ndim > 1:  # The head is one layer, perhaps after a dropout.
        head = {f"{name}.{key.rpartition('.')[2]}": state.pop(key) for key in own_head}
        state |= head
        backbone.renew_head(len(state[f"{name}.weight"]))
    elif f"{name}.weight" not in state:
        backbone.has_own_head = False
        state = {key: value for key, value in state.items() if key not in own_head}
        state |= backbone.network.get_submodule(name).state_dict(prefix=f"{name}.")
    wanted = {key: value for key, value in backbone.network.state_dict().items() if "num_batches_tracked" not in key}
    faults = [f"{key} is missing" for key in wanted if key not in state]
    faults += [f"{key} has the wrong shape" for key in wanted if key in state and state[key].shape != wanted[key].shape]
    faults += [f"{key} has no place" for key in state if key not in wanted and "num_batches_tracked" not in key]
    if faults:
        raise InputError(f"--weights {path}: does not fit {title}: {names(faults, 3)}.")
    backbone.network.load_state_dict(state, strict=False)
