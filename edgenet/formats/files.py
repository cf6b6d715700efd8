"""Files as users name and save them, and as edgenet writes them for users."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from edgenet.errors import InputError

# Of every file that has a `format` key, except a manifest.
FORMAT = 1


def expanded(path: str | os.PathLike[str]) -> Path:
    """Unlike `Path.expanduser`, it leaves a name such as `~notes` alone if there is no such user."""
    return Path(os.path.expanduser(path))


def output_path(name: str, folder: Path) -> Path:
    """Where an agent writes `name`. A service may not write in its topology's `folder`, so its unit names another."""
    return Path(os.environ.get("EDGENET_OUTPUT_FOLDER") or folder) / expanded(name)


def name_after(path: Path, otherwise: str) -> str:
    """The file's name, as far as a topic may hold it."""
    return re.sub(r"[^\w-]+", "-", path.stem).strip("-_")[:64] or otherwise


def read_text(path: Path, max_bytes: int) -> str:
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path}: is larger than the limit of {max_bytes >> 20} MiB.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from None


def require_format(source: object, version: object, newest: int = FORMAT) -> None:
    """Before any other check, which would blame the user for the keys of a later release."""
    if isinstance(version, int) and version > newest:
        raise InputError(f"{source}: has format {version}, but this release reads format {newest}. Upgrade edgenet.")


def json_text(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode() + "\n"


def write_json(path: Path, value: object) -> None:
    path.write_text(json_text(value), encoding="utf-8")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a file to write, which takes the place of `path` only when it is whole. A failure removes it.

    A power cut leaves either the old file or the new one. Once the block has ended, it leaves the new one.
    """
    draft = path.with_name(f".{path.name}.partial")
    try:
        yield draft
        sync(draft)
        draft.replace(path)
        sync(path.parent)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def make_lasting_folder(folder: Path, mode: int = 0o777) -> None:
    """Makes the folder and any missing parents, so that they outlive a power cut. The parents get the default mode."""
    missing = [one for one in (folder, *folder.parents) if not one.exists()]
    folder.mkdir(mode, parents=True, exist_ok=True)
    for one in missing:
        sync(one.parent)


def sync(path: Path) -> None:
    """Returns when a file's content, or the names in a folder, are on the disk."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Some network mounts cannot sync a folder, and a user may be allowed to write to one but not to read it.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
            raise


def make_results_folder(out: Path) -> None:
    """Now, so that a long run does not fail at its end."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        (out / ".writable").touch()
        (out / ".writable").unlink()
    except OSError as error:
        raise InputError(f"--out {out}: cannot be a folder for results: {error.strerror}.") from None
