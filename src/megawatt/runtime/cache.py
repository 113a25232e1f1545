"""Where megawatt keeps files for the user."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if folder := os.environ.get("MEGAWATT_CACHE_DIR"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "megawatt")


def write_whole(path: Path, content: bytes) -> None:
    """Another process never sees half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}.part")
    draft.write_bytes(content)
    draft.replace(path)
