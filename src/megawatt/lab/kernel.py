"""The experiments' Triton kernels, each as plain as its point allows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.launch import launch

BLOCK = 1024


def over_elements(kernel, *tensors: Tensor, **constants) -> Tensor:
    """Returns the first tensor, which the kernel fills."""
    count = tensors[0].numel()
    launch(kernel, (ceil_div(count, BLOCK),), *tensors, count, BLOCK=BLOCK, **constants)
    return tensors[0]


@triton.jit
def _own(count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    return places, places < count


@triton.jit
def add(sum_ptr, a_ptr, b_ptr, count, BLOCK: tl.constexpr):
    at, live = _own(count, BLOCK)
    tl.store(sum_ptr + at, tl.load(a_ptr + at, live) + tl.load(b_ptr + at, live), live)


@triton.jit
def multiply_and_add(y_ptr, x_ptr, count, BLOCK: tl.constexpr, TIMES: tl.constexpr):
    """2 TIMES FLOPs for every 8 bytes."""
    at, live = _own(count, BLOCK)
    y = tl.load(x_ptr + at, live)
    for _ in tl.range(TIMES, loop_unroll_factor=16):
        y = y * 0.999 + 0.001
    tl.store(y_ptr + at, y, live)


@triton.jit
def sine_and_cosine(y_ptr, x_ptr, count, BLOCK: tl.constexpr):
    at, live = _own(count, BLOCK)
    x = tl.load(x_ptr + at, live)
    tl.store(y_ptr + at, tl.sin(x) * tl.sin(x) + tl.cos(x) * tl.cos(x), live)


@triton.jit
def sigmoids(y_ptr, x_ptr, first_ptr, second_ptr, count, BLOCK: tl.constexpr, STORE: tl.constexpr):
    at, live = _own(count, BLOCK)
    first = tl.sigmoid(tl.load(x_ptr + at, live))
    second = tl.sigmoid(first)
    tl.store(y_ptr + at, tl.sigmoid(second), live)
    if STORE:
        tl.store(first_ptr + at, first, live)
        tl.store(second_ptr + at, second, live)


@triton.jit
def sigmoids_backward(dx_ptr, dy_ptr, x_ptr, first_ptr, second_ptr, count, BLOCK: tl.constexpr, STORE: tl.constexpr):
    at, live = _own(count, BLOCK)
    first = tl.load(first_ptr + at, live) if STORE else tl.sigmoid(tl.load(x_ptr + at, live))
    second = tl.load(second_ptr + at, live) if STORE else tl.sigmoid(first)
    third = tl.sigmoid(second)
    slope = first * (1 - first) * second * (1 - second) * third * (1 - third)
    tl.store(dx_ptr + at, tl.load(dy_ptr + at, live) * slope, live)


@triton.jit
def lab_gemm_kernel(c_ptr, a_ptr, b_ptr, side, depth, ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr):
    rows, cols = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLS + tl.arange(0, COLS)
    lanes, sums = tl.arange(0, DEPTH)[None, :], tl.zeros([ROWS, COLS], tl.float32)
    for start in range(0, depth, DEPTH):
        a = tl.load(a_ptr + (rows % side)[:, None] * depth + start + lanes)
        b = tl.load(b_ptr + (cols % side)[:, None] * depth + start + lanes)
        sums = tl.dot(a, b.T, sums)
    live = (rows < side)[:, None] & (cols < side)[None, :]
    tl.store(c_ptr + rows[:, None] * side + cols[None, :], sums.to(c_ptr.dtype.element_ty), live)


def tiled_product(a: Tensor, b: Tensor, rows: int, cols: int) -> Tensor:
    """a @ b.T, for two matrices of one shape, with a program for each tile."""
    side, depth = a.shape
    c = torch.empty((side, side), dtype=a.dtype, device=a.device)
    grid = ceil_div(side, rows), ceil_div(side, cols)
    launch(lab_gemm_kernel, grid, c, a, b, side, depth, ROWS=rows, COLS=cols, DEPTH=64, num_warps=8, num_stages=3)
    return c
