"""The kernel that casts many weights into one buffer."""

import triton
import triton.language as tl
from torch import Tensor

from megawatt.ops.matmul.casts import BLOCK, offsets_of
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.launch import launch
from megawatt.runtime.replay.cache import planned

_MAX_WEIGHTS = 256  # in one launch, whose arguments may take 4 KB


@triton.jit
def cast_weights_kernel(out_ptr, weight_ptrs, FIRST_BLOCKS: tl.constexpr, SIZES: tl.constexpr, BLOCK: tl.constexpr):
    """One program casts BLOCK elements of one weight."""
    block = tl.program_id(0).to(tl.int64)
    ptr, left = weight_ptrs[0] + block * BLOCK, SIZES[0] - block * BLOCK
    for i in tl.static_range(1, len(weight_ptrs)):
        start = (block - FIRST_BLOCKS[i]) * BLOCK
        ptr, left = tl.where(start >= 0, weight_ptrs[i] + start, ptr), tl.where(start >= 0, SIZES[i] - start, left)
    offsets = tl.arange(0, BLOCK)
    # Without a mask, the loads are vectors whatever the sizes.
    values = tl.load(ptr + offsets) if left >= BLOCK else tl.load(ptr + offsets, offsets < left, 0.0)
    tl.store(out_ptr + block * BLOCK + offsets, values.to(out_ptr.dtype.element_ty))


def _cast_into(buffer: Tensor, *weights: Tensor) -> Tensors:
    offsets = offsets_of([x.numel() for x in weights])
    for first in range(0, len(weights), _MAX_WEIGHTS):
        some = weights[first : first + _MAX_WEIGHTS]
        *starts, blocks = ((offset - offsets[first]) // BLOCK for offset in offsets[first : first + len(some) + 1])
        launch(
            cast_weights_kernel, (blocks,), buffer[offsets[first] :], tuple(x.contiguous() for x in some),
            FIRST_BLOCKS=tuple(starts), SIZES=tuple(x.numel() for x in some), BLOCK=BLOCK, num_warps=4,
        )  # fmt: skip
    return ()


cast_into = planned(_cast_into)
