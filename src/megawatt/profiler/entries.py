"""The rows of a profile. Their field names are keys of the saved JSON."""

import re
from dataclasses import dataclass

STORED_GEMM_KIND = "product"  # the name of the GEMMs' entry in `Profile.kinds`, which format version 1 fixes


@dataclass
class Entry:
    """The totals for an op at given shapes, a module with its children, a kind of op, or the whole call."""

    name: str
    detail: str  # an op's shapes, or a module's class
    calls: int
    ms: float
    flops: float
    bytes: float | None  # None where they could not be counted
    floor_ms: float  # the time at the roofline
    bound: str  # "compute-bound", "memory-bound", "launch-bound", or empty without counts

    @property
    def share(self) -> float | None:
        """Returns the fraction of the roofline that was reached. It can exceed 1 for data that stays in L2."""
        return self.floor_ms / self.ms if self.ms and self.bytes else None


@dataclass
class Finding:
    kind: str
    ms: float  # the estimated saving
    text: str
    where: str
    remedy: str
    count: int


def kind_label(kind: str) -> str:
    """Returns the name under which a report shows a stored kind of op."""
    return "GEMM" if kind == STORED_GEMM_KIND else kind


def fold_layer_indices(path: str) -> str:
    """Replaces layer indices with `*`, so that all layers of a stack have the same module path."""
    return re.sub(r"(?<=[s_h]\.)\d+(?=\.|$)", "*", path)
