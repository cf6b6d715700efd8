"""Equal-sized arrays in a file, so that a data set of any size costs one batch of memory."""

import errno
import math
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


class Rows:
    """Rows are only appended, so the file's length tells an interrupted build where to resume."""

    def __init__(self, path: Path, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.path = path
        self.shape = shape
        self._dtype = np.dtype(dtype)
        self.row_bytes = math.prod(shape) * self._dtype.itemsize
        path.touch()

    def __len__(self) -> int:
        return self.path.stat().st_size // self.row_bytes

    def truncate(self, count: int) -> None:
        with self.path.open("r+b") as file:
            file.truncate(count * self.row_bytes)

    def append(self, rows: NDArray[Any]) -> None:
        with self.path.open("ab") as file:
            file.write(rows.astype(self._dtype).tobytes())

    def read(self, indices: Iterable[int]) -> NDArray[Any]:
        wanted = list(indices)
        rows = np.empty((len(wanted), self.row_bytes), np.uint8)
        with self.path.open("rb", buffering=0) as file:
            for row, index in zip(rows, wanted, strict=True):
                file.seek(int(index) * self.row_bytes)
                file.readinto(row.data)
        return rows.view(self._dtype).reshape(len(wanted), *self.shape)


def resume(files: Sequence[Rows], count: int, what: str) -> int:
    """Truncates files that grow together to the shortest, and returns its length. Checks that `count` rows will fit."""
    done, folder = min(map(len, files)), files[0].path.parent
    for file in files:
        file.truncate(done)
    needed = (count - done) * sum(file.row_bytes for file in files)
    if needed > shutil.disk_usage(folder).free:
        raise OSError(errno.ENOSPC, f"{what} need {needed / 1e9:.1f} GB here", str(folder))
    return done
