"""`apply_rotary_emb` of `flash_attn.layers.rotary`."""

import torch
from torch import Tensor

from megawatt.compat.arguments import check_axes, check_rotary_tables, sequence_of_each
from megawatt.ops.rope.op import rotate_heads
from megawatt.ops.rope.options import RopeOptions
from megawatt.ops.validate import INDEX_DTYPES, check_tensor


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotates the first columns of x, which is [B, S, H, D], or [tokens, H, D] with `cu_seqlens`.

    cos and sin are [positions, rotated columns / 2], and get no gradient. Each sequence starts at its offset in them.
    """
    check_axes("x", x, ("batch", "tokens", "heads", "D") if cu_seqlens is None else ("tokens", "heads", "D"))
    check_rotary_tables(cos, sin, x)
    cos, sin = _rows_for(x, (cos.detach(), sin.detach()), seqlen_offsets, cu_seqlens)
    heads = (x if cu_seqlens is None else x[None]).transpose(1, 2)
    options = RopeOptions(bool(interleaved), bool(interleaved), "pairs")
    rotated = rotate_heads(heads, heads[:, :0].detach(), cos, sin, None, None, options)[0].transpose(1, 2)
    rotated = rotated if cu_seqlens is None else rotated[0]
    return x.copy_(rotated) if inplace else rotated


def _rows_for(x: Tensor, tables: tuple[Tensor, ...], offsets: int | Tensor, cu_seqlens: Tensor | None) -> list[Tensor]:
    """Returns each table's rows for the tokens of x, as [B or 1, S, pairs]."""
    if cu_seqlens is not None:
        check_tensor("cu_seqlens", cu_seqlens, same_device_as=x, dtypes=INDEX_DTYPES, min_dims=1)
    if isinstance(offsets, Tensor):
        count = len(x) if cu_seqlens is None else len(cu_seqlens) - 1
        check_tensor("seqlen_offsets", offsets, same_device_as=x, shape=(count,), dtypes=INDEX_DTYPES)
    if cu_seqlens is not None:
        index, sequence = sequence_of_each(len(x), cu_seqlens)
        starts = offsets[sequence] if isinstance(offsets, Tensor) else offsets
        positions = ((index - cu_seqlens[sequence] + starts) * (index < cu_seqlens[-1]))[None]
    elif isinstance(offsets, Tensor):
        positions = offsets[:, None] + torch.arange(x.shape[1], device=x.device)
    elif 0 <= offsets <= len(tables[0]) - x.shape[1]:
        return [table[None, offsets : offsets + x.shape[1]] for table in tables]
    else:
        raise ValueError(f"cos has {len(tables[0])} positions, and x needs {offsets} to {offsets + x.shape[1] - 1}")
    # Unlike indexing, index_select refuses a negative position.
    return [table.index_select(0, positions.flatten()).unflatten(0, positions.shape) for table in tables]
