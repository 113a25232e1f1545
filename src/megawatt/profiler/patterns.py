"""Looks up which of the profiled modules `optimize` would patch, and what has kept a patched one from being fused."""

import functools

from megawatt.graph.obstacles import Obstacle
from megawatt.patch.base import Patch, peek_record
from megawatt.patch.fused import FusedPatch
from megawatt.patch.optimize import PATTERNS, findings_in
from megawatt.patch.own.traced import OwnPatch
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
                if isinstance(patch, OwnPatch) and finding == "attention":
                    return "attention"
        return None

    def obstacle_for(self, path: str) -> Obstacle | None:
        """Returns an obstacle of the innermost module around `path` that has one."""
        parts = path.split(".")
        around = (self.obstacles.get(".".join(parts[:end]), []) for end in range(len(parts), 0, -1))
        return next((found[0] for found in around if found), None)

    @functools.cached_property
    def obstacles(self) -> dict[str, list[Obstacle]]:
        """Maps each module's path to the obstacles that its patches have met."""
        patches = {path: getattr(peek_record(module), "patches", {}) for path, module in self.sites.modules.items()}
        return {
            path: sorted(each for patch in own.values() for each in getattr(patch, "obstacles", ()))
            for path, own in patches.items()
        }

    @functools.cached_property
    def _patches(self) -> dict[int, list[Patch]]:
        """Maps each module's id to the patches that `optimize` would apply to it, without installing them."""
        found: dict[int, list[Patch]] = {}
        for root in self.sites.roots:
            for patch in findings_in(root, PATTERNS):
                if isinstance(patch, Patch):
                    found.setdefault(id(patch.module), []).append(patch)
        return found
