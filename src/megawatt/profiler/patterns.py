"""Which of the profiled modules `optimize` would take."""

import functools

from megawatt.patch.base import Patch
from megawatt.patch.fused import FusedPatch
from megawatt.patch.optimize import PATTERNS, findings_in
from megawatt.profiler.sites import Sites

# The findings that a pattern remedies in its own module, and in a child that has no children.
_REMEDIED = {
    "norm": {"fusion"},
    "rope": {"fusion"},
    "attention": {"attention", "layout", "padding"},
    "mlp": {"fusion", "padding"},
    "block": {"fusion"},
    "loss": {"fusion", "layout", "padding"},
}


class Patterns:
    def __init__(self, sites: Sites) -> None:
        self.sites, self.taking = sites, functools.cache(self._taking)

    def _taking(self, path: str, finding: str) -> str | None:
        """The pattern that would remedy a finding of that kind in the module at `path`."""
        modules, parts = self.sites.modules, path.split(".")
        if path not in modules or finding in ("precision", "wave"):
            return None
        lineage = [modules.get(".".join(parts[:end])) for end in range(len(parts), 0, -1)]
        near = lineage[: 1 if modules[path]._modules else 2]
        for module in lineage:
            for patch in self._patches.get(id(module), ()):
                is_denoising = (
                    isinstance(patch, FusedPatch) and patch.opened is None
                )  # its rules reach all of its parts
                if is_denoising or (module in near and finding in _REMEDIED.get(patch.pattern, ())):
                    return patch.pattern
        return None

    @functools.cached_property
    def _patches(self) -> dict[int, list[Patch]]:
        """None of them is installed."""
        found: dict[int, list[Patch]] = {}
        for root in self.sites.roots:
            for patch in findings_in(root, PATTERNS):
                if isinstance(patch, Patch):
                    found.setdefault(id(patch.module), []).append(patch)
        return found
