"""Looks up which of the profiled modules `optimize` would patch."""

import functools

from megawatt.patch.base import Patch
from megawatt.patch.fused import FusedPatch
from megawatt.patch.optimize import PATTERNS, findings_in
from megawatt.profiler.sites import Sites

# The findings that a pattern remedies in its own module, and in a child that is a leaf.
_REMEDIED = {
    "norm": {"fusion"},
    "rope": {"fusion"},
    "attention": {"attention", "layout", "padding"},
    "mlp": {"fusion", "padding"},
    "recurrent": {"fusion", "layout"},
    "block": {"fusion"},
    "loss": {"fusion", "layout", "padding"},
}


class PatternLookup:
    def __init__(self, sites: Sites) -> None:
        self.sites, self.pattern_for = sites, functools.cache(self._pattern_for)

    def _pattern_for(self, path: str, finding: str) -> str | None:
        """Returns the pattern that would remedy a finding of that kind in the module at `path`, if any."""
        modules, parts = self.sites.modules, path.split(".")
        if path not in modules or finding in ("precision", "wave"):
            return None
        ancestors = [modules.get(".".join(parts[:end])) for end in range(len(parts), 0, -1)]
        near = ancestors[: 1 if modules[path]._modules else 2]
        for module in ancestors:
            for patch in self._patches.get(id(module), ()):
                # A denoiser's rewrite rules cover all of its submodules.
                is_denoiser = isinstance(patch, FusedPatch) and patch.dynamic is None
                if is_denoiser or (module in near and finding in _REMEDIED.get(patch.pattern, ())):
                    return patch.pattern
        return None

    @functools.cached_property
    def _patches(self) -> dict[int, list[Patch]]:
        """Maps each module's id to the patches that `optimize` would apply to it, without installing them."""
        found: dict[int, list[Patch]] = {}
        for root in self.sites.roots:
            for patch in findings_in(root, PATTERNS):
                if isinstance(patch, Patch):
                    found.setdefault(id(patch.module), []).append(patch)
        return found
