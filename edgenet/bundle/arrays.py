"""Inputs that are already tensors, for a model that is not a classifier: NumPy arrays, .npy files or .npz files."""

import io
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from PIL import Image

from edgenet.bundle.pictures import Frame, Picture
from edgenet.errors import InputError

MAX_ARRAY_BYTES = 256 << 20
NUMPY_FILES = (b"PK\x03\x04", b"\x93NUMPY")

Arrays: TypeAlias = dict[str, NDArray[Any]]
Input: TypeAlias = Picture | Mapping[str, NDArray[Any]]


class TensorSpec(Struct, frozen=True, kw_only=True):
    name: str
    dtype: str
    # None for an axis of any length.
    shape: tuple[int | None, ...]

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype} [{', '.join('any' if size is None else str(size) for size in self.shape)}]"

    def fits(self, array: NDArray[Any]) -> bool:
        sizes = zip(self.shape, array.shape, strict=False)
        return array.ndim == len(self.shape) and all(wanted in (None, size) for wanted, size in sizes)


def is_picture(data: object) -> bool:
    """Whether a model that takes both pictures and tensors reads `data` as a picture."""
    if isinstance(data, bytes):
        return not data.startswith(NUMPY_FILES)
    if isinstance(data, np.ndarray):
        return data.dtype == np.uint8 and data.ndim <= 3
    return isinstance(data, Image.Image | Frame)


def held_bytes(data: object) -> int:
    """The memory that an input takes while it waits."""
    if isinstance(data, bytes):
        return len(data)
    if isinstance(data, np.ndarray | Frame):
        return data.nbytes
    if isinstance(data, Image.Image):  # Pillow keeps a colour pixel in four bytes.
        return data.width * data.height * (1 if data.mode in ("1", "L", "P") else 4)
    return sum(map(held_bytes, data.values())) if isinstance(data, Mapping) else 0


def given_arrays(data: Input, specs: Sequence[TensorSpec], takes_pictures: bool) -> Arrays | None:
    """Returns the model's inputs, checked and converted to their types, or None if `data` is a picture."""
    given: Any = _load(data) if isinstance(data, bytes) and not is_picture(data) else data
    if isinstance(given, np.ndarray) and not (takes_pictures and is_picture(given)):
        given = {specs[0].name: given}
    if not isinstance(given, Mapping):
        return None
    if len(given) == len(specs) == 1:
        given = {specs[0].name: next(iter(given.values()))}
    arrays = {}
    for spec in specs:
        array = given.get(spec.name)
        if array is None:
            raise InputError(f"the input {spec} is missing; there is only {', '.join(list(given)[:8]) or 'nothing'}")
        converted = array.astype(spec.dtype) if np.can_cast(array.dtype, spec.dtype, "same_kind") else None
        if converted is None or not spec.fits(array) or (converted.dtype.kind in "iu" and (converted != array).any()):
            raise InputError(f"the model takes {spec}, but was given {array.dtype} {list(array.shape)}")
        arrays[spec.name] = converted
    return arrays


def _load(data: bytes) -> Arrays | NDArray[Any]:
    try:
        if not data.startswith(b"PK"):
            return np.asarray(np.load(io.BytesIO(data), allow_pickle=False))
        with np.load(io.BytesIO(data), allow_pickle=False) as archive:
            if sum(member.file_size for member in archive.zip.infolist()) > MAX_ARRAY_BYTES:
                raise ValueError(f"it unpacks to more than {MAX_ARRAY_BYTES >> 20} MiB")
            return {name: np.asarray(archive[name]) for name in archive.files}
    except (ValueError, OSError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"unreadable NumPy file: {error}") from None
