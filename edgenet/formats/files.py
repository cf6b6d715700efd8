"""Reads users' files, resolves their paths, and writes files safely."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from edgenet.errors import InputError

# The format version of every file that has a `format` key, except a manifest.
FORMAT = 1


def expanded(path: str | os.PathLike[str]) -> Path:
    """Expands `~`. Unlike `Path.expanduser`, this leaves a name such as `~notes` alone if there is no such user."""
    return Path(os.path.expanduser(path))


def output_path(name: str, folder: Path) -> Path:
    """Returns where an agent writes `name`. A service cannot write to the topology's `folder`, so it sets another."""
    return Path(os.environ.get("EDGENET_OUTPUT_FOLDER") or folder) / expanded(name)


def name_after(path: Path, otherwise: str) -> str:
    """Makes a name that is valid in an MQTT topic from the file's name. Returns `otherwise` if nothing is left."""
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
    """Refuses a file from a later release. Call this first: other checks would report the newer keys as mistakes."""
    if isinstance(version, int) and version > newest:
        raise InputError(f"{source}: has format {version}, but this release reads format {newest}. Upgrade edgenet.")


def json_text(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode() + "\n"


def write_json(path: Path, value: object) -> None:
    path.write_text(json_text(value), encoding="utf-8")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary file that replaces `path` atomically when the block ends. An error removes the temporary file.

    A power cut leaves either the old file or the new file. After the block has ended, a power cut leaves the new file.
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
    """Makes the folder and checks that it is writable, so that a long run does not fail at its end."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        (out / ".writable").touch()
        (out / ".writable").unlink()
    except OSError as error:
        raise InputError(f"--out {out}: cannot be a folder for results: {error.strerror}.") from None
