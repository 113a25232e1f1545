"""What the kernels over a head's logits share: a precise logarithm, tiles, and the scaling of an early gradient."""

import triton
import triton.language as tl
from torch import Tensor

from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.device import INTERPRETER, device_info
from megawatt.runtime.launch import launch
from megawatt.tiles.rows import RowTile, load_tile, row_tile, store_tile, tile_rows


@triton.jit
def log1p(x):
    """Divides out the rounding of 1 + x, after Kahan. Triton's interpreter has no log1p."""
    rounded = 1.0 + x
    return tl.where(rounded == 1.0, x, tl.log(rounded) * (x / (rounded - 1.0)))


@triton.jit
def finite(exponent):
    """Bounds a factor of its own exponential, which is zero by then, so that a logit of -inf gives no NaN."""
    return tl.maximum(exponent, -200.0)


@triton.jit
def own_tile(width, ROWS: tl.constexpr, COLS: tl.constexpr):
    """Returns the rows [ROWS, 1] and the columns [1, COLS] of this program's tile."""
    col_blocks = tl.cdiv(width, COLS)
    cols = tl.program_id(0) % col_blocks * COLS + tl.arange(0, COLS)[None, :]
    return tile_rows(tl.program_id(0) // col_blocks, ROWS), cols


def tiles_of(matrix: Tensor) -> tuple[RowTile, tuple[int]]:
    """Returns the tile and the grid of a kernel that calls `own_tile`."""
    (count, width), elements = matrix.shape, 1 << 14 if device_info(matrix) is INTERPRETER else 2048
    # One tile for all widths on a GPU, since a slice's width follows the token count.
    tile = row_tile(
        width if device_info(matrix) is INTERPRETER else 512, max_cols=512, elements=elements, per_thread=16
    )
    return tile, (ceil_div(count, tile.rows) * ceil_div(width, tile.cols),)


@triton.jit(do_not_specialize=["count", "stride_upstream"])
def head_scale_rows_kernel(
    out_ptr, source_ptr, stride_source, upstream_ptr, stride_upstream, factors_ptr, stride_factors, count, width, scale,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """A program owns one tile, and multiplies each row by its upstream gradient and by any factor of its own.

    A factor of zero marks an ignored token, whose upstream gradient may be infinite.
    """
    rows, cols = own_tile(width, ROWS, COLS)
    mask = (rows < count) & (cols < width)
    coef = tl.load(upstream_ptr + rows * stride_upstream, rows < count, 0.0) * tl.cast(scale, tl.float32)
    if factors_ptr is not None:
        factors = tl.load(factors_ptr + rows * stride_factors, rows < count, 0.0)
        coef = tl.where(factors == 0.0, 0.0, coef * factors)
    store_tile(out_ptr, width, rows, cols, mask, load_tile(source_ptr, stride_source, rows, cols, mask) * coef)


def scale_rows(like: Tensor, source: Tensor, upstream: Tensor, scale: float, factors: Tensor | None = None) -> Tensor:
    """Returns the rows of `source`, scaled, in the shape and dtype of `like`. `factors` counts by its first column."""
    out, upstream = like.new_empty(like.shape), upstream.reshape(-1)
    tile, grid = tiles_of(source)
    launch(
        head_scale_rows_kernel, grid, out, source, source.stride(0), upstream, upstream.stride(0),
        factors, 0 if factors is None else factors.stride(0), *source.shape, scale, **tile.constants(),
    )  # fmt: skip
    return out
