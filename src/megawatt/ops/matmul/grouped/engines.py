"""The backends of an op that is built on grouped GEMMs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from megawatt.ops.matmul.configs import FEW_GROUP_ROWS
from megawatt.runtime.backends import Backend
from megawatt.runtime.cuda import why_no_hopper
from megawatt.runtime.device import why_no_kernel


class GroupedWork(NamedTuple):
    tensors: Sequence[Any]  # a floating-point Tensor, and then Tensors or Nones
    widths: Sequence[int]
    mean_rows: int  # of a group


def backends(run: Callable[..., Any], reference: Callable[..., Any]) -> tuple[Backend, ...]:
    """Returns backends that take a `GroupedWork` and then the op's arguments. `run` gets the engine's name instead."""
    return (
        Backend("sm90", lambda _, *args: run("sm90", *args), _why_no_hopper, _why_hopper_is_slower),
        Backend("triton", lambda _, *args: run("triton", *args), lambda work, *_: why_no_kernel(*work.tensors)),
        Backend("reference", lambda _, *args: reference(*args)),
    )


def _why_hopper_is_slower(work: GroupedWork, *_: object) -> str | None:
    return "narrow tiles stream the weights faster for so few rows" if work.mean_rows <= FEW_GROUP_ROWS else None


def _why_no_hopper(work: GroupedWork, *_: object) -> str | None:
    first: Tensor = work.tensors[0]
    if any(width % 8 for width in work.widths):
        return "it takes widths that are multiples of 8"
    return why_no_hopper(first, first.dtype) or why_no_kernel(*work.tensors)
