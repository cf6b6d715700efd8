"""Equal-sized arrays in a file, so that a data set of any size costs one batch of memory."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


class Rows:
    """Rows are only appended, so the file's length says where an interrupted job goes on."""

    def __init__(self, path: Path, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.path = path
        self.shape = shape
        self._dtype = np.dtype(dtype)
        self._row_bytes = math.prod(shape) * self._dtype.itemsize
        path.touch()

    def __len__(self) -> int:
        return self.path.stat().st_size // self._row_bytes

    def truncate(self, count: int) -> None:
        with self.path.open("r+b") as file:
            file.truncate(count * self._row_bytes)

    def append(self, rows: NDArray[Any]) -> None:
        with self.path.open("ab") as file:
            file.write(rows.astype(self._dtype).tobytes())

    def read(self, indices: Iterable[int]) -> NDArray[Any]:
        wanted = list(indices)
        rows = np.empty((len(wanted), self._row_bytes), np.uint8)
        with self.path.open("rb", buffering=0) as file:
            for row, index in zip(rows, wanted, strict=True):
                file.seek(int(index) * self._row_bytes)
                file.readinto(row.data)
        return rows.view(self._dtype).reshape(len(wanted), *self.shape)
