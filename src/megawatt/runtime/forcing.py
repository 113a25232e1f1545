"""The backends that the user has forced, through `use_backend` or the environment."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

from megawatt.runtime import private

BACKENDS = ("reference", "triton", "sm90", "cuda", "vendor")
_VARIABLE = "MEGAWATT_BACKEND"
_RAW_VARIABLE = private.raw_name(_VARIABLE)
# Not per thread: checkpointing recomputes a forward on autograd's own threads.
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
    return known_backend(os.environ[_VARIABLE], _VARIABLE) if private.raw_environment.get(_RAW_VARIABLE) else None


def forcing() -> tuple[Any, ...]:
    """Changes whenever `forced_backend` does."""
    return *_forced.items(), private.raw_environment.get(_RAW_VARIABLE)


def forces_reference() -> bool:
    """For any op."""
    return "reference" in _forced.values() or forced_backend("") == "reference"


def known_backend(name: str, argument: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{argument} is {name!r}, and must be one of: {', '.join(BACKENDS)}")
    return name
