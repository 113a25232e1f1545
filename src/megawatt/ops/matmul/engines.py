"""The backends of an op that is built on GEMMs, and the heuristics that choose among them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.ops.matmul.configs import FEW_ROWS, is_streaming
from megawatt.runtime.autograd import needs_gradient
from megawatt.runtime.backends import Backend, Unsupported
from megawatt.runtime.cuda import why_no_hopper
from megawatt.runtime.device import INTERPRETER, device_info, why_no_kernel
from megawatt.runtime.launch_modes import launches_are_free

# Below these FLOPs, our launch costs the host more than it saves the GPU. They apply where our kernel matches cuBLAS,
# where its epilogue saves a pass over memory, and where it is several times as fast.
_MIN_FLOPS_PLAIN, _MIN_FLOPS_FUSED, _MIN_FLOPS_MUCH_FASTER = 1 << 37, 1 << 34, 1 << 31
_MIN_FLOPS_IN_GRAPH = 1 << 30  # a CUDA graph hides the launch, which leaves only the kernel's prologue

# Our tiles have a fixed M, whereas cuBLAS fits its tiles to the problem. The pass that an epilogue saves is worth about
# this many multiply-adds for each element of the result.
_TILE_M, _MACS_PER_SAVED_PASS = 256, 400

# Up to this M, a graph's GEMM is bound by its weights, and our fewer kernels win. Past this N, one kernel is so long
# that only its rate counts, and cuBLAS's multicast reads less from L2.
_MAX_M_IN_GRAPH, _MAX_N_IN_GRAPH = 128, 1 << 15


class GemmWork(NamedTuple):
    """The facts that the choice of backend depends on. M, N and K are those of the op's first GEMM."""

    tensors: tuple[Any, ...]  # a Tensor, and then Tensors or Nones
    dtype: torch.dtype
    m: int
    n: int
    k: int
    fused: bool = False  # an epilogue would save a pass over memory
    fp8: bool = False
    gemms: int = 1  # the forward's GEMMs of this size, which share the cost of a call
    narrow: bool = False  # an MLP whose forward can be one kernel
    pads: bool = False  # the op pads its columns for cuBLAS
    keeps_logits: bool = False  # a loss that chunking would slow down without saving memory
    is_layer: bool = False  # B is a weight [N, K] with contiguous rows

    @property
    def first(self) -> Tensor:
        first: Tensor = self.tensors[0]
        return first

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def is_unaligned(self) -> bool:
        """Returns whether rows are not 16-byte aligned, which slows cuBLAS to a sixth of its speed."""
        return self.dtype.itemsize == 2 and self.m >= 256 and (self.k % 8 != 0 or (self.n % 8 != 0 and not self.pads))


def backends(run: Callable[..., Any], reference: Callable[..., Any]) -> tuple[Backend, ...]:
    """Returns backends that take a `GemmWork` and then the op's arguments. `run` gets the engine's name first."""
    return (
        Backend("sm90", lambda *args: run("sm90", *args), _why_no_hopper, _why_hopper_is_slower),
        Backend("vendor", lambda *args: run("vendor", *args), _why_no_cublas, _why_cublas_is_slower),
        Backend("triton", lambda *args: run("triton", *args), lambda work, *_: why_no_kernel(*work.tensors)),
        Backend("reference", lambda _, *args: reference(*args)),
    )


def check_precision(precision: object, x: Tensor | None = None) -> bool:
    """Returns whether `precision` is FP8, and raises if the device of `x` does not support it."""
    if precision not in (None, "fp8"):
        raise ValueError(f"precision must be None or 'fp8', got {precision!r}")
    if precision and x is not None and not torch.compiler.is_compiling():
        device = device_info(x)
        if device != INTERPRETER and device.capability < 89:
            raise Unsupported(
                f"precision='fp8' needs an NVIDIA GPU with FP8 tensor cores, sm_89 or later, and this is {device.arch}"
            )
    return precision is not None


def _why_no_hopper(work: GemmWork, *_: object) -> str | None:
    return why_no_hopper(work.first, work.dtype) or why_no_kernel(*work.tensors)


def _why_hopper_is_slower(work: GemmWork, *_: object) -> str | None:
    if work.is_unaligned and not work.fused and not work.fp8 and work.flops < _MIN_FLOPS_FUSED:
        return "the portable kernel is faster on a small unaligned GEMM"  # by a fifth, at 1793³
    if work.fp8 or ((work.is_unaligned or work.narrow) and work.flops >= _MIN_FLOPS_MUCH_FASTER):
        return None
    if work.keeps_logits:
        return "its chunks would save no memory"
    if work.m < _TILE_M or -work.m % _TILE_M * work.k > work.fused * _MACS_PER_SAVED_PASS * work.m:
        return "too much of its last tiles would be empty"
    if work.fused and work.flops >= _MIN_FLOPS_IN_GRAPH and launches_are_free():
        return None
    if work.gemms * work.flops < (_MIN_FLOPS_FUSED if work.fused else _MIN_FLOPS_PLAIN):
        return "cuBLAS is as fast on so little work, and cheaper to call"
    return None


def _why_no_cublas(work: GemmWork, *_: object) -> str | None:
    if work.fp8:
        return "it takes no block scales"
    return why_no_kernel(*work.tensors) if work.first.is_cuda else "cuBLAS needs a GPU"


def _streams_its_weights(work: GemmWork) -> bool:
    is_small = work.is_layer and work.m <= _MAX_M_IN_GRAPH and work.n <= _MAX_N_IN_GRAPH
    return is_small and is_streaming(device_info(work.first), work.m, work.n, work.k)


def _why_cublas_is_slower(work: GemmWork, *_: object) -> str | None:
    if work.dtype.itemsize == 2 and launches_are_free() and (work.m <= FEW_ROWS or _streams_its_weights(work)):
        return "ours streams the weights as fast, in fewer kernels"
    if work.flops < _MIN_FLOPS_MUCH_FASTER:
        return None
    if work.narrow and work.dtype.itemsize == 2 and not needs_gradient(*work.tensors):
        return "one fused kernel runs the whole MLP"
    return "its rows are not aligned" if work.is_unaligned else None
