"""The experiments' Triton kernels, each as simple as its experiment allows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.launch import launch

BLOCK = 1024


def launch_elementwise(kernel, *tensors: Tensor, **constants) -> Tensor:
    """Launches one program per BLOCK elements, and returns the first tensor, which the kernel fills."""
    count = tensors[0].numel()
    launch(kernel, (ceil_div(count, BLOCK),), *tensors, count, BLOCK=BLOCK, **constants)
    return tensors[0]


@triton.jit
def _offsets_and_mask(count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    return offsets, offsets < count


@triton.jit
def lab_vector_add_kernel(sum_ptr, a_ptr, b_ptr, count, BLOCK: tl.constexpr):
    """Each program adds BLOCK elements."""
    offsets, mask = _offsets_and_mask(count, BLOCK)
    tl.store(sum_ptr + offsets, tl.load(a_ptr + offsets, mask) + tl.load(b_ptr + offsets, mask), mask)


@triton.jit
def lab_fma_kernel(y_ptr, x_ptr, count, BLOCK: tl.constexpr, FMAS: tl.constexpr):
    """Each program keeps BLOCK elements in registers through FMAS multiply-adds: 2 * FMAS FLOPs per 8 bytes."""
    offsets, mask = _offsets_and_mask(count, BLOCK)
    y = tl.load(x_ptr + offsets, mask)
    for _ in tl.range(FMAS, loop_unroll_factor=16):
        y = y * 0.999 + 0.001
    tl.store(y_ptr + offsets, y, mask)


@triton.jit
def lab_sin_cos_kernel(y_ptr, x_ptr, count, BLOCK: tl.constexpr):
    """Each program computes sin(x)^2 + cos(x)^2 for BLOCK elements, with every intermediate in registers."""
    offsets, mask = _offsets_and_mask(count, BLOCK)
    x = tl.load(x_ptr + offsets, mask)
    tl.store(y_ptr + offsets, tl.sin(x) * tl.sin(x) + tl.cos(x) * tl.cos(x), mask)


@triton.jit
def lab_sigmoids_forward_kernel(y_ptr, x_ptr, first_ptr, second_ptr, count, BLOCK: tl.constexpr, STORE: tl.constexpr):
    """Each program applies three sigmoids to BLOCK elements. With STORE, it saves the first two for the backward."""
    offsets, mask = _offsets_and_mask(count, BLOCK)
    first = tl.sigmoid(tl.load(x_ptr + offsets, mask))
    second = tl.sigmoid(first)
    tl.store(y_ptr + offsets, tl.sigmoid(second), mask)
    if STORE:
        tl.store(first_ptr + offsets, first, mask)
        tl.store(second_ptr + offsets, second, mask)


@triton.jit
def lab_sigmoids_backward_kernel(
    dx_ptr, dy_ptr, x_ptr, first_ptr, second_ptr, count, BLOCK: tl.constexpr, STORE: tl.constexpr
):
    """Each program computes dx for BLOCK elements. It loads the first two sigmoids with STORE, or recomputes them."""
    offsets, mask = _offsets_and_mask(count, BLOCK)
    first = tl.load(first_ptr + offsets, mask) if STORE else tl.sigmoid(tl.load(x_ptr + offsets, mask))
    second = tl.load(second_ptr + offsets, mask) if STORE else tl.sigmoid(first)
    third = tl.sigmoid(second)
    derivative = first * (1 - first) * second * (1 - second) * third * (1 - third)
    tl.store(dx_ptr + offsets, tl.load(dy_ptr + offsets, mask) * derivative, mask)


@triton.jit
def lab_gemm_kernel(c_ptr, a_ptr, b_ptr, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    """Each program computes one [BLOCK_M, BLOCK_N] tile of C = A @ B.T, with an fp32 accumulator in registers.

    A and B are both [N, K] and row-major, and K is a multiple of BLOCK_K. The kernel is not persistent, so its time
    shows wave quantization.
    """
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    k_offsets, acc = tl.arange(0, BLOCK_K)[None, :], tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for k in range(0, K, BLOCK_K):
        a = tl.load(a_ptr + (rows % N)[:, None] * K + k + k_offsets)
        b = tl.load(b_ptr + (cols % N)[:, None] * K + k + k_offsets)
        acc = tl.dot(a, b.T, acc)  # [BLOCK_M, BLOCK_K] @ [BLOCK_K, BLOCK_N] -> [BLOCK_M, BLOCK_N]
    mask = (rows < N)[:, None] & (cols < N)[None, :]
    tl.store(c_ptr + rows[:, None] * N + cols[None, :], acc.to(c_ptr.dtype.element_ty), mask)


def tiled_gemm(a: Tensor, b: Tensor, rows: int, cols: int) -> Tensor:
    """Returns a @ b.T for two matrices of one shape, with one program per output tile of `rows` x `cols`."""
    n, k = a.shape
    c = torch.empty((n, n), dtype=a.dtype, device=a.device)
    grid = ceil_div(n, rows), ceil_div(n, cols)
    launch(lab_gemm_kernel, grid, c, a, b, n, k, BLOCK_M=rows, BLOCK_N=cols, BLOCK_K=64, num_warps=8, num_stages=3)
    return c
