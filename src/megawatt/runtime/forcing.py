"""The backends that the user has forced, through `use_backend` or the environment."""

import contextlib
import os
from collections.abc import Iterable
from typing import Any

from megawatt.runtime import private
from megawatt.runtime.settings import ProcessSetting

BACKENDS = ("reference", "triton", "sm90", "cuda", "vendor")
_ENV_VAR = "MEGAWATT_BACKEND"
_RAW_ENV_VAR = private.raw_name(_ENV_VAR)
# Not thread-local, since checkpointing recomputes a forward on an autograd thread.
_forced = ProcessSetting[dict[str, str]]({})


def forced_to(name: str, ops: Iterable[str]) -> contextlib.AbstractContextManager[None]:
    return _forced.set_to(_forced.value | dict.fromkeys(ops, name))


def forced_backend(op: str) -> str | None:
    if op in (forced := _forced.value):
        return forced[op]
    return check_backend_name(os.environ[_ENV_VAR], _ENV_VAR) if private.raw_environment.get(_RAW_ENV_VAR) else None


def forcing() -> tuple[Any, ...]:
    """Returns a key that changes whenever a result of `forced_backend` does."""
    return *_forced.value.items(), private.raw_environment.get(_RAW_ENV_VAR)


def forces_reference() -> bool:
    """Returns whether the reference backend is forced for any op."""
    return "reference" in _forced.value.values() or forced_backend("") == "reference"


def check_backend_name(name: str, argument: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{argument} is {name!r}, and must be one of: {', '.join(BACKENDS)}")
    return name
