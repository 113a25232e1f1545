"""The backends that the user has forced, through `use_backend` or the environment."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

from megawatt.runtime import private

BACKENDS = ("reference", "triton", "sm90", "cuda", "vendor")
_ENV_VAR = "MEGAWATT_BACKEND"
_RAW_ENV_VAR = private.raw_name(_ENV_VAR)
# Not thread-local, since checkpointing recomputes a forward on an autograd thread.
_forced: dict[str, str] = {}


@contextlib.contextmanager
def forced_to(name: str, ops: Iterable[str]) -> Iterator[None]:
    global _forced
    previous, _forced = _forced, _forced | dict.fromkeys(ops, name)
    try:
        yield
    finally:
        _forced = previous


def forced_backend(op: str) -> str | None:
    if op in _forced:
        return _forced[op]
    return check_backend_name(os.environ[_ENV_VAR], _ENV_VAR) if private.raw_environment.get(_RAW_ENV_VAR) else None


def forcing() -> tuple[Any, ...]:
    """Returns a key that changes whenever a result of `forced_backend` does."""
    return *_forced.items(), private.raw_environment.get(_RAW_ENV_VAR)


def forces_reference() -> bool:
    """Returns whether the reference backend is forced for any op."""
    return "reference" in _forced.values() or forced_backend("") == "reference"


def check_backend_name(name: str, argument: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{argument} is {name!r}, and must be one of: {', '.join(BACKENDS)}")
    return name
