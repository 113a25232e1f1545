"""The samples of the suite that `pytest --sample NAME` runs.

Selectors name folders, files, markers and parameters, and never a test function, so tests can be renamed freely.
"""

from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

TESTS = Path(__file__).parent


class Selector(NamedTuple):
    files: str  # a glob, relative to tests/
    marker: str | None = None
    parameters: str = "*"  # a glob for the part of a test's id between the brackets
    first_of: str | None = None  # "file" or "function": keeps only the first test of each


_FOLDERS = ("compat", "engines", "extend", "harness", "lab", "ops", "patch", "profiler", "runtime")
SAMPLES = {
    # Of the interpret tier, for `make quick`: every op and every layer.
    "quick": [
        Selector("ops/test_specs.py", marker="smoke"),
        Selector("*", marker="smoke", first_of="function"),
        *(Selector(f"{folder}/*", first_of="file") for folder in _FOLDERS),
        Selector("test_nn.py", first_of="function"),
        *map(Selector, ("test_docs.py", "test_layout.py", "test_public.py")),
    ],
    # Of the compile tier, for the newest torch: every kernel for sm_90, and the guards against compiler faults.
    "compile": [
        Selector("ops/test_compile_tier.py", marker="smoke"),
        Selector("runtime/test_ptxas.py"),
        Selector("engines/*", first_of="function"),
        Selector("engines/*", parameters="*sm_90*"),
        Selector("lab/*"),
    ],
}


def select(selector, items):
    """Returns the tests among `items` that a selector matches."""
    selected = {}
    for item in items:
        parameters = item.callspec.id if hasattr(item, "callspec") else ""
        if (
            fnmatch(item.path.relative_to(TESTS).as_posix(), selector.files)
            and fnmatch(parameters, selector.parameters)
            and (selector.marker is None or item.get_closest_marker(selector.marker))
        ):
            group = {"file": item.path, "function": (item.path, item.originalname), None: item}[selector.first_of]
            selected.setdefault(group, item)
    return list(selected.values())
