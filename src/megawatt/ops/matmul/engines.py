"""The backends of an op that is built on products, and the choice among them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.ops.matmul.configs import FEW_ROWS
from megawatt.runtime.autograd import needs_gradient
from megawatt.runtime.backends import Backend, Unsupported
from megawatt.runtime.cuda import why_no_hopper
from megawatt.runtime.device import INTERPRETER, device_info, why_no_kernel
from megawatt.runtime.modes import launches_are_free

# Below these FLOPs a launch of ours costs the host more than it saves the card: where it is level with cuBLAS,
# where it saves a pass, and where it is a multiple as fast.
_WORTH_A_PRODUCT, _WORTH_AN_EPILOGUE, _WORTH_A_MULTIPLE = 1 << 37, 1 << 34, 1 << 31
_WORTH_A_REPLAY = 1 << 30  # where a graph pays for the launch, and the kernel's set-up is all that is left

# A tile of ours has this many rows, where cuBLAS fits its own to the problem. For each element of the result, the pass
# that an epilogue saves is worth about this many multiplications.
_TILE_ROWS, _WORTH_OF_A_PASS = 256, 400


class GemmWork(NamedTuple):
    """What the choice depends on. The sizes are those of the op's first product."""

    tensors: tuple[Any, ...]
    dtype: torch.dtype
    rows: int
    cols: int
    depth: int
    fused: bool = False  # an epilogue would save a pass over memory
    fp8: bool = False
    products: int = 1  # of this size in the forward, which share the cost of a call
    narrow: bool = False  # an MLP whose forward can be one kernel
    pads: bool = False  # the op pads its columns for cuBLAS
    keeps_logits: bool = False  # a loss that chunks would make slower, and no smaller

    @property
    def first(self) -> Tensor:
        first: Tensor = self.tensors[0]
        return first

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.cols * self.depth

    @property
    def is_ragged(self) -> bool:
        """cuBLAS then runs at a sixth of its speed."""
        return (
            self.dtype.itemsize == 2
            and self.rows >= 256
            and (self.depth % 8 != 0 or (self.cols % 8 != 0 and not self.pads))
        )


def backends(run: Callable[..., Any], reference: Callable[..., Any]) -> tuple[Backend, ...]:
    """They take the `GemmWork`, then the op's arguments. `run` also gets the engine's name before them."""
    return (
        Backend("sm90", lambda *args: run("sm90", *args), _why_no_hopper, _why_hopper_is_slower),
        Backend("vendor", lambda *args: run("vendor", *args), _why_no_cublas, _why_cublas_is_slower),
        Backend("triton", lambda *args: run("triton", *args), lambda work, *_: why_no_kernel(*work.tensors)),
        Backend("reference", lambda _, *args: reference(*args)),
    )


def check_precision(precision: Any, x: Tensor | None = None) -> bool:
    """Whether it is FP8, which the card of `x` must then have."""
    if precision not in (None, "fp8"):
        raise ValueError(f"precision must be None or 'fp8', got {precision!r}")
    if precision and x is not None and not torch.compiler.is_compiling():
        card = device_info(x)
        if card != INTERPRETER and card.capability < 89:
            raise Unsupported(
                f"precision='fp8' needs an NVIDIA card with FP8 tensor cores, sm_89 or later, and this is {card.arch}"
            )
    return precision is not None


def _why_no_hopper(work: GemmWork, *_: Any) -> str | None:
    return why_no_hopper(work.first, work.dtype) or why_no_kernel(*work.tensors)


def _why_hopper_is_slower(work: GemmWork, *_: Any) -> str | None:
    if work.is_ragged and not work.fused and not work.fp8 and work.flops < _WORTH_AN_EPILOGUE:
        return "the portable kernel is faster on a small ragged product"  # by a fifth, at 1793³
    if work.fp8 or ((work.is_ragged or work.narrow) and work.flops >= _WORTH_A_MULTIPLE):
        return None
    if work.keeps_logits:
        return "its chunks would save no memory"
    if work.rows < _TILE_ROWS or -work.rows % _TILE_ROWS * work.depth > work.fused * _WORTH_OF_A_PASS * work.rows:
        return "too much of its last tiles would be empty"
    if work.fused and work.flops >= _WORTH_A_REPLAY and launches_are_free():
        return None
    if work.products * work.flops < (_WORTH_AN_EPILOGUE if work.fused else _WORTH_A_PRODUCT):
        return "cuBLAS is as fast on so little work, and cheaper to call"
    return None


def _why_no_cublas(work: GemmWork, *_: Any) -> str | None:
    if work.fp8:
        return "it takes no block scales"
    return why_no_kernel(*work.tensors) if work.first.is_cuda else "cuBLAS needs a GPU"


def _why_cublas_is_slower(work: GemmWork, *_: Any) -> str | None:
    if work.rows <= FEW_ROWS and work.dtype.itemsize == 2 and launches_are_free():
        return "ours streams the weights as fast, in fewer kernels"
    if work.flops < _WORTH_A_MULTIPLE:
        return None
    if work.narrow and work.dtype.itemsize == 2 and not needs_gradient(*work.tensors):
        return "one kernel of ours does all"
    return "its rows are not aligned" if work.is_ragged else None
