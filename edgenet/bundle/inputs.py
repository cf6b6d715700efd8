"""A user's pictures, in a folder or a zip file, with the truth that their class folders give."""

import os
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from edgenet.bundle.decoding import HEIC
from edgenet.errors import InputError, names
from edgenet.files import expanded

MAX_INPUT_BYTES = 32 << 20
SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm")
# Pillow cannot read these, and users are told so.
HEIC_SUFFIXES = (".heic", ".heif")
# What file systems, desktops and NAS boxes keep beside a user's files.
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "#recycle", "lost+found", "System Volume Information", "$RECYCLE.BIN")


class TooLarge(InputError):
    def __init__(self, size: int) -> None:
        super().__init__(f"the input has {size:,} bytes, but the limit is {MAX_INPUT_BYTES >> 20} MiB")


def read_input(path: Path) -> bytes:
    try:
        if (size := path.stat().st_size) > MAX_INPUT_BYTES:
            raise TooLarge(size)
        if not path.is_file():
            raise InputError("not a file")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None


def fold_label(text: str) -> str:
    """`Ankle boot`, `ankle-boot` and `ANKLE_BOOT` are one class, however the file system stores their accents."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", text)).strip().casefold()


class InputSet:
    def __init__(self, path: Path, labels: Sequence[str] = (), tensors: bool = False) -> None:
        """With `tensors`, NumPy's files count too."""
        suffixes = (*SUFFIXES, ".npz", ".npy") if tensors else SUFFIXES
        self.path = path = expanded(path)
        self._archive: zipfile.ZipFile | None = None
        self._root = path if path.is_dir() else path.parent
        self._labels = {fold_label(label): label for label in labels}
        if not path.exists():
            raise InputError(f"{path}: no such folder or file.")
        try:
            if path.is_dir():
                found = list(walk(path))
            elif path.suffix.lower() == ".zip":
                self._archive = zipfile.ZipFile(path)
                found = self._archive.namelist()
            else:
                found = [path.name]
        except (OSError, zipfile.BadZipFile) as error:
            raise InputError(f"{path}: cannot be read: {error}.") from None
        self.names = sorted(name for name in found if is_input(name, suffixes))
        self._heic = sum(is_input(name, HEIC_SUFFIXES) for name in found)
        if not self.names and self._heic:
            raise InputError(f"{path}: its pictures are {HEIC}.")
        if not self.names:
            raise InputError(f"{path}: holds no inputs. Their names must end in {', '.join(suffixes)}.")

    def read(self, name: str) -> bytes:
        if self._archive is None:
            return read_input(self._root / name)
        if (size := self._archive.getinfo(name).file_size) > MAX_INPUT_BYTES:
            raise TooLarge(size)
        try:
            return self._archive.read(name)
        except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"cannot be read: {error}") from None

    def stamp(self, name: str) -> tuple[int, int]:
        """Changes when the file does."""
        if self._archive:
            return self._archive.getinfo(name).file_size, self._archive.getinfo(name).CRC
        try:
            status = (self._root / name).stat()
        except OSError:
            return 0, 0
        return status.st_size, status.st_mtime_ns

    def truth(self, name: str) -> str | None:
        """The label that the nearest of its folders is named after."""
        folders = map(fold_label, reversed(PurePosixPath(name).parent.parts))
        return next((self._labels[folder] for folder in folders if folder in self._labels), None)

    def cautions(self) -> list[str]:
        strangers = sorted({name.rpartition("/")[0] for name in self.names if self.truth(name) is None} - {""})
        unread = [f"{self._heic} pictures are left out, because they are {HEIC}."] if self._heic else []
        if not strangers or not self._labels:
            return unread
        folders, labels = names(strangers), names(self._labels.values())
        return [*unread, f"Pictures in {folders} are not scored: the model has no such class. Its labels: {labels}."]


def is_input(name: str, suffixes: tuple[str, ...] = SUFFIXES) -> bool:
    return name.lower().endswith(suffixes) and not _is_hidden(name)


def _is_hidden(name: str) -> bool:
    return any(part.startswith(".") or part in _SYSTEM_FOLDERS for part in name.split("/"))


def _fail(error: OSError) -> None:
    raise error


def walk(root: Path, on_error: Callable[[OSError], None] = _fail) -> Iterator[str]:
    for folder, subfolders, files in os.walk(root, onerror=on_error, followlinks=True):
        here = Path(folder).relative_to(root)
        above = {(root / parent).resolve() for parent in (here, *here.parents)}
        # A link back to a folder above would never end.
        subfolders[:] = [
            name for name in subfolders if not _is_hidden(name) and Path(folder, name).resolve() not in above
        ]
        prefix = "".join(f"{part}/" for part in here.parts)
        yield from (prefix + name for name in files)


def printable(name: str) -> str:
    """A file's name as JSON can hold it, even if its bytes are not UTF-8."""
    return name.encode(errors="backslashreplace").decode()
