"""A build's work folder, beside the bundle. A stopped build resumes there, and a failed one spares the bundle."""

import contextlib
import fcntl
import hashlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import msgspec

from edgenet.bundle.manifest import MANIFEST, Bundle, open_bundle, write_manifest
from edgenet.errors import InputError
from edgenet.formats.files import expanded

_MARK = ".edgenet-work"


class _OldManifest(msgspec.Struct):
    stages: list[object]
    files: dict[str, str]


def fingerprint(*parts: object) -> str:
    """Hashes all that a step depends on. File names include the hash, so a changed option never reuses a stale file."""
    return hashlib.sha256(msgspec.msgpack.encode(parts, enc_hook=str)).hexdigest()[:12]


class WorkFolder:
    def __init__(self, out: Path) -> None:
        self._out = out = expanded(out).resolve()
        self.folder = out.with_name(f"{out.name}.work")
        self.staging = self.folder / "bundle"
        if out.is_file() or (out.is_dir() and any(out.iterdir()) and self._old_files() is None):
            raise InputError(f"--out {out}: exists and is not a bundle. Choose a new or empty folder.")
        if self.folder.exists() and not (self.folder / _MARK).exists():
            raise InputError(
                f"{self.folder}: is in the way of the build's own files. Move it, or choose another --out."
            )

    def _old_files(self) -> set[str] | None:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            return set(msgspec.json.decode((self._out / MANIFEST).read_bytes(), type=_OldManifest).files)
        return None

    @contextlib.contextmanager
    def open(self, keep: bool = False) -> Iterator["WorkFolder"]:
        """Locks the folder for a build. After a failure, the folder is kept if it holds files to resume from."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / _MARK).open("w") as mark:
            try:
                fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"{self._out} is being built by another process.") from None
            shutil.rmtree(self.staging, ignore_errors=True)
            self.staging.mkdir()
            try:
                yield self
            except BaseException:
                keep = len(list(self.folder.iterdir())) > 2
                raise
            finally:
                shutil.rmtree(self.staging if keep else self.folder, ignore_errors=True)

    def install(self, staged: Bundle) -> Bundle:
        """Replaces an older bundle's files and leaves any other files. The manifest is moved last."""
        write_manifest(staged)
        self._out.mkdir(exist_ok=True)
        stale = (self._old_files() or set()) - set(staged.manifest.files)
        for name in (*staged.manifest.files, MANIFEST):
            shutil.move(self.staging / name, self._out / name)
        for path in self._out.iterdir():
            if path.name in stale:
                path.unlink()
        return open_bundle(self._out)
