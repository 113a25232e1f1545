"""The rows of a fine-tuning benchmark, and the check of each one's first step against stock's."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from megawatt.harness.bench import why_missing
from megawatt.harness.contenders import Selection, role_of
from megawatt.harness.results import Row


class FirstStep(NamedTuple):
    loss: float
    grad_norm: float


class Tolerance(NamedTuple):
    """Allowed error of the first step against stock's. LoRA's B starts at zero, so dropout does not move the loss."""

    loss: float = 0.02  # absolute, since GRPO's loss is zero
    grad_norm: float = 0.05  # relative


def contender_rows(selection: Selection, packages: Iterable[str]) -> list[Row]:
    """Returns a row for each selected contender, stock first. One that lacks a package has a note that says so."""
    rows = [Row(name, role_of(name)) for name in ("stock", "megawatt", "Liger") if selection.selects(name)]
    for row in rows:
        needed = (*packages, *["liger_kernel"] * (row.contender == "Liger"))
        row.note = next(filter(None, map(why_missing, needed)), "")
    return rows


class FirstStepCheck:
    def __init__(self, tolerance: Tolerance) -> None:
        self._tolerance = tolerance
        self._stock: FirstStep | None = None

    def passes(self, row: Row, first: FirstStep) -> bool:
        """Notes how a first step compares with stock's, and returns whether the row may be measured."""
        row.note = f"first loss {first.loss:.4f}, gradient norm {first.grad_norm:.4g}"
        if row.contender == "stock":
            self._stock = first
        if self._stock is None:
            row.add_note("not checked, since stock did not run")
            return True
        norms_agree = math.isclose(first.grad_norm, self._stock.grad_norm, rel_tol=self._tolerance.grad_norm)
        if abs(first.loss - self._stock.loss) <= self._tolerance.loss and norms_agree:
            return True
        row.mark_wrong("its first step is not stock's")
        return False
