"""Writes new keys and values into their pages."""

import torch
from torch import Tensor

from megawatt.engines.decode.append_inputs import NewRope, PageSlots
from megawatt.engines.decode.page_pool import PAGE_TOKENS
from megawatt.ops.rope.op import rotate_heads
from megawatt.runtime.backend_log import BackendLog
from megawatt.runtime.device import why_no_kernel
from megawatt.runtime.forcing import forced_backend


def append(slots: PageSlots, k: Tensor, v: Tensor, rope: NewRope | None = None) -> Tensor | None:
    """Stores k and v, [B, kv_heads, T, width]. Given a rope, it rotates k first and returns the rotated queries."""
    if why_no_kernel(k, v) is not None or "reference" in map(forced_backend, ("decode", "rope")):
        return append_reference(slots, k, v, rope)
    from megawatt.engines.decode.append_kernel import append_to_pages

    BackendLog.note(set() if rope is None else {("rope", "triton")})
    return append_to_pages(slots, k, v, rope)


def append_reference(slots: PageSlots, k: Tensor, v: Tensor, rope: NewRope | None = None) -> Tensor | None:
    q = None
    if rope is not None:
        q, k = rotate_heads(rope.q, k, *rope[1:])
    positions = slots.positions.clamp(min=0)
    page = torch.where(slots.positions < 0, 0, slots.table.gather(1, positions // PAGE_TOKENS))
    for pages, x in ((slots.keys, k), (slots.values, v)):
        pages[page, :, positions % PAGE_TOKENS] = x.transpose(1, 2).to(pages.dtype)
    return q
