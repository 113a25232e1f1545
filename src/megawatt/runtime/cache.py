"""The user's cache folder, and atomic writes of files."""

import atexit
import contextlib
import errno
import importlib
import os
import shutil
import tempfile
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path

_CANNOT_WRITE = (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR)
_fallback_folder: str | None = None


def cache_folder() -> Path:
    if folder := os.environ.get("MEGAWATT_CACHE_DIR"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "megawatt")


def write_atomically(path: Path, content: bytes) -> None:
    """Writes through a rename, so that another process never sees a partial file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_suffix(f".{uuid.uuid4().hex}.part")  # containers that share a folder may also share a pid
    try:
        temporary.write_bytes(content)
        with contextlib.suppress(OSError):  # there may be no earlier file
            shutil.copymode(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Holds an advisory lock on a file beside `path`, which the system releases if the process dies."""
    import fcntl  # which Windows lacks

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def save_file(path: Path, content: bytes) -> None:
    """Writes to a path that the user named, following links. A failure leaves an earlier file intact.

    What cannot be replaced is written in place: a pipe, a device, or a file in a read-only folder.
    """
    target = Path(os.path.realpath(path))
    replaceable = not path.exists() or (target.is_file() and os.access(target, os.W_OK))
    if replaceable and os.access(target.parent, os.W_OK):
        write_atomically(target, content)
    else:
        path.write_bytes(content)


def relocate_triton_cache(error: OSError) -> bool:
    """Moves Triton's cache to a temporary folder if `error` says it cannot be written. Returns whether it moved."""
    global _fallback_folder
    if _fallback_folder is not None or error.errno not in _CANNOT_WRITE:
        return False
    knobs, _fallback_folder = importlib.import_module("triton").knobs, tempfile.mkdtemp(prefix="megawatt-")
    atexit.register(shutil.rmtree, _fallback_folder, ignore_errors=True)
    warnings.warn(f"{knobs.cache.dir} cannot be written ({error.strerror}), so kernels are not kept", stacklevel=2)
    knobs.cache.dir = _fallback_folder
    return True
