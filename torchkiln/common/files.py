"""Writing a file so that readers see all of it or none, and naming one."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from torchkiln.errors import ResourceError

StrPath = str | os.PathLike[str]

_CLAIMED_WITHIN_SECONDS, _DAY_SECONDS = 10, 24 * 3600


@contextlib.contextmanager
def system_errors(failure: str) -> Iterator[None]:
    """Explains a full disk and the like. A missing file and a denied one keep Python's own errors, which say it all."""
    try:
        yield
    except OSError as error:
        if type(error) not in (OSError, BlockingIOError):
            raise
        explained = ResourceError(f"{failure}: {error.strerror or error}")
        explained.errno = error.errno
        raise explained from None


@contextlib.contextmanager
def replacing(path: StrPath, durable: bool = True) -> Iterator[Path]:
    """Yields an empty scratch file, which takes the place of `path` if the block succeeds."""
    with system_errors(f"cannot write {os.fspath(path)!r}"), _staged(path, durable) as scratch:
        yield scratch


@contextlib.contextmanager
def _staged(path: StrPath, durable: bool) -> Iterator[Path]:
    if os.path.exists(path) and not os.path.isfile(path):
        # A pipe or a device must be written to, not replaced.
        with open(path, "wb") as stream, tempfile.NamedTemporaryFile() as staged:
            yield Path(staged.name)
            with open(staged.name, "rb") as written:
                shutil.copyfileobj(written, stream)
        return
    final = Path(os.path.realpath(path))
    _remove_abandoned(final.parent)
    scratch = final.with_name(f".{final.name[:64]}.{secrets.token_hex(6)}.partial")
    try:
        scratch.touch(exist_ok=False)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
    try:
        with _claimed(scratch):
            mode = (final if final.exists() else scratch).stat().st_mode
            yield scratch
            if durable:
                with open(scratch, "rb+") as written:
                    os.fsync(written.fileno())
            scratch.chmod(mode)
            os.replace(scratch, final)
    finally:
        scratch.unlink(missing_ok=True)


@contextlib.contextmanager
def _claimed(scratch: Path) -> Iterator[bool]:
    """Yields whether this process got the file's lock, which the system releases when a process is killed."""
    if sys.platform == "win32":
        yield time.time() - scratch.stat().st_mtime > _DAY_SECONDS  # It has no such locks, so age decides.
        return
    import fcntl

    with open(scratch, "rb+") as file:
        is_ours = False
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = True
        yield is_ours


def _remove_abandoned(folder: Path) -> None:
    """Removes the scratch files of writers that were killed. A new, empty one may not have been claimed yet."""
    with contextlib.suppress(OSError):
        for scratch in folder.glob(f".*.{'[0-9a-f]' * 12}.partial"):
            with contextlib.suppress(OSError):
                status = scratch.stat()
                if status.st_size or time.time() - status.st_mtime > _CLAIMED_WITHIN_SECONDS:
                    with _claimed(scratch) as is_abandoned:
                        if is_abandoned:
                            scratch.unlink()


@functools.cache
def portable_path(file: str) -> str:
    """A source file's name from its top package down, which says nothing of the machine that it is on."""
    path = Path(file)
    packages = itertools.takewhile(lambda folder: folder.name and (folder / "__init__.py").exists(), path.parents)
    return "/".join(path.parts[-1 - len(list(packages)) :])
