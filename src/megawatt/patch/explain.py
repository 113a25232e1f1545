"""Reports what optimize changed, what it left alone, and what has run since."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from megawatt.patch.accounting import account_for
from megawatt.patch.base import peek_record
from megawatt.patch.integrations.sharding import whole_shapes
from megawatt.patch.optimize import PATTERNS, as_module, patches_of
from megawatt.runtime.backend_log import FALLBACK


@dataclass(frozen=True, repr=False)
class Explanation:
    patched: dict[str, str]  # module path to pattern
    skipped: dict[str, str]  # module path to reason
    backends: dict[str, list[str]]  # op to the backends that have run it
    fallbacks: dict[str, str]  # module path to why a patched module ran stock code in some call
    share: float  # of the matmul weights, which lie in fused parts
    stock: dict[str, str]  # module path to why its weights do not
    engines: dict[str, str]  # module path to why its generate did not choose the megakernel

    def __repr__(self) -> str:
        if not self.patched and not (self.skipped.keys() - self.stock.keys()):
            return "Nothing is fused: optimize has not been called, or recognised no part of this model."
        sections = {
            "Fused": _grouped(self.patched),
            "Left alone": _grouped(self.stock | self.skipped),
            "Backends": [(op, ", ".join(names)) for op, names in self.backends.items()],
            "Not the megakernel": _grouped(self.engines),
            "Ran stock code in some calls": _grouped(self.fallbacks),
        }
        width = max(len(left) for rows in sections.values() for left, _ in rows)
        lines = (
            line
            for title, rows in sections.items()
            if rows
            for line in (title, *(f"  {left:<{width}}  {right}" for left, right in rows))
        )
        return "\n".join([f"{self.share:.0%} of the matmul weights are in fused parts", *lines])


def explain(model: Any) -> Explanation:
    """Returns a printable report on an optimized model. Calls under torch.compile do not add to its backends."""
    root = as_module(model)
    paths = {module: path for path, module in root.named_modules()}
    patched, skipped, backends, fallbacks, engines = (defaultdict[str, set[str]](set) for _ in range(5))
    patches = patches_of(root, helpers=True)
    for patch in patches:
        own = paths.get(patch.module, "")  # a shallow copy of a model has the patches of the original
        path = paths.get(patch.site, own)
        if patch.why_never is not None:
            skipped[own].add(f"{patch.pattern}: {patch.why_never}")
        elif patch.pattern in PATTERNS:
            patched[path].add(patch.pattern)
        for reason in patch.why_stock():
            fallbacks[path].add(reason)
        for op, backend in patch.backend_log.entries:
            (fallbacks[path] if op == FALLBACK else backends[op]).add(backend)
        for reason in getattr(patch, "why_no_megakernel", ()):
            engines[path].add(reason)
    for module, path in paths.items():
        if (record := peek_record(module)) is not None:
            for pattern, reason in record.refusals.items():
                skipped[path].add(f"{pattern}: {reason}")
    with whole_shapes(root):
        account = account_for(root)
    for path, reason in account.notable.items() if patches else ():
        skipped[path].add(reason)
    by_op = {op: sorted(names) for op, names in sorted(backends.items())}
    share = account.ours / max(account.total, 1)
    return Explanation(
        _joined(patched), _joined(skipped), by_op, _joined(fallbacks), share, account.stock, _joined(engines)
    )


def _joined(entries: dict[str, set[str]]) -> dict[str, str]:
    return {path: "; ".join(sorted(words)) for path, words in entries.items()}


def _grouped(entries: dict[str, str]) -> list[tuple[str, str]]:
    """Returns one row for the layers that differ only in their number."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for path, text in entries.items():
        groups[re.sub(r"(?<![^.])\d+(?![^.])", "*", path), text].append(path)
    return [
        (f"{shared} ({len(paths)})" if len(paths) > 1 else paths[0] or "(the model)", text)
        for (shared, text), paths in groups.items()
    ]
