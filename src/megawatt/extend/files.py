"""Runs a user's file for the ops that it defines."""

import functools
import hashlib
import importlib.util
import sys
from pathlib import Path

from megawatt.ops.spec import user_specs


def ops_of(path: Path) -> list[str]:
    return _ops_of(path.resolve(), path.read_bytes())


@functools.cache
def _ops_of(path: Path, _content: bytes) -> list[str]:
    # The same name in each process, since tuning sends the file's configurations to others.
    name = f"megawatt_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    spec, known = importlib.util.spec_from_file_location(name, path), dict(user_specs)
    assert spec is not None and spec.loader is not None  # noqa: PT018
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    return [op for op, defined in user_specs.items() if known.get(op) is not defined]
