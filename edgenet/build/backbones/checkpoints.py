"""Reads the weights in a checkpoint, and runs none of the code that a pickle may name."""

import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from edgenet.build.progress import say
from edgenet.errors import InputError

# The keys under which training scripts store weights. The moving average comes first, as in timm's own loader.
STATE_KEYS = ("state_dict_ema", "state_dict", "model_state_dict", "model_state", "model", "net", "module", "weights")


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise InputError(f"--weights {path}: is not a file. Give one, or `hub` or `none`.")
    why = "A pickled model could run code, so it is not loaded"
    try:
        saved: Any = load_file(path) if path.suffix.lower() == ".safetensors" else _unpickled(path)
    except (
        SafetensorError,
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        ValueError,
        LookupError,
        TypeError,
    ) as error:
        saved, cause = None, re.search(r"Unsupported [^.\n]*\S*|Can only [^\n]*", str(error))
        why = f"torch cannot read it without running its code ({cause[0][:150]})" if cause else "It may be damaged"
    for key in STATE_KEYS:
        if isinstance(saved, dict) and isinstance(saved.get(key), dict) and saved[key]:
            say(f"Weights: from the checkpoint's {key}")
            saved = saved[key]
    state = {key: value for key, value in saved.items() if isinstance(value, Tensor)} if isinstance(saved, dict) else {}
    if len(state) < 2:
        raise InputError(
            f"--weights {path}: gives no state dict. {why}. Save it with torch.save(model.state_dict(), FILE)."
        )
    return state


def _unpickled(path: Path) -> Any:
    """Loads a pickle safely. Other classes in it, such as a script's arguments or callbacks, become inert stubs."""
    foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    with torch.serialization.safe_globals([(_stand_in(name), name) for name in {*foreign, "argparse.Namespace"}]):
        return torch.load(path, map_location="cpu", weights_only=True)


def _stand_in(name: str) -> Callable[..., object]:
    # torch's safe unpickler can add items only to a plain dict or list.
    is_table = re.search(r"(?i)dict|cfg|config|param|arg|munch|box", kind := name.rpartition(".")[2])

    class Inert:
        def __new__(cls, *_: object) -> Any:
            return [] if kind == "deque" else OrderedDict() if is_table else super().__new__(cls)

        def __setstate__(self, _: object) -> None:
            pass

    return Inert
