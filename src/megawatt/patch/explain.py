"""What optimize changed, what it left alone, and what has run since."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from megawatt.patch.base import peek_record
from megawatt.patch.optimize import as_module, patches_of


@dataclass(frozen=True, repr=False)
class Explanation:
    patched: dict[str, str]  # module path to pattern
    skipped: dict[str, str]  # module path to reason
    backends: dict[str, list[str]]  # op to the backends that have run it
    fallbacks: dict[str, str]  # module path to why a patched module ran stock code in some call

    def __repr__(self) -> str:
        if not self.patched and not self.skipped:
            return "Nothing is fused: optimize has not been called, or recognised no part of this model."
        sections = {
            "Fused": _grouped(self.patched),
            "Left alone": _grouped(self.skipped),
            "Backends": [(op, ", ".join(names)) for op, names in self.backends.items()],
            "Ran stock code in some calls": _grouped(self.fallbacks),
        }
        width = max(len(left) for rows in sections.values() for left, _ in rows)
        return "\n".join(
            line
            for title, rows in sections.items()
            if rows
            for line in (title, *(f"  {left:<{width}}  {right}" for left, right in rows))
        )


def explain(model: Any) -> Explanation:
    """A printable report on an optimized model. Calls under torch.compile do not add to its backends."""
    root = as_module(model)
    paths = {module: path for path, module in root.named_modules()}
    patched, skipped, backends, fallbacks = (defaultdict[str, set[str]](set) for _ in range(4))
    for patch in patches_of(root):
        patched[paths.get(patch.site, paths[patch.module])].add(patch.pattern)
    for patch in patches_of(root, helpers=True):
        for reason in patch.why_stock():
            fallbacks[paths.get(patch.site, paths[patch.module])].add(reason)
        for op, backend in patch.ledger.entries:
            backends[op].add(backend)
    for module, path in paths.items():
        if (record := peek_record(module)) is not None:
            for pattern, reason in record.refusals.items():
                skipped[path].add(f"{pattern}: {reason}")
    by_op = {op: sorted(names) for op, names in sorted(backends.items())}
    return Explanation(_joined(patched), _joined(skipped), by_op, _joined(fallbacks))


def _joined(entries: dict[str, set[str]]) -> dict[str, str]:
    return {path: "; ".join(sorted(words)) for path, words in entries.items()}


def _grouped(entries: dict[str, str]) -> list[tuple[str, str]]:
    """One row for the layers that differ only in their number."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for path, text in entries.items():
        groups[re.sub(r"(?<![^.])\d+(?![^.])", "*", path), text].append(path)
    return [
        (f"{shared} ({len(paths)})" if len(paths) > 1 else paths[0] or "(the model)", text)
        for (shared, text), paths in groups.items()
    ]
