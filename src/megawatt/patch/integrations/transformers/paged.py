"""Keys and values that lie in pages, as a model's forward gets them from our cache."""

from typing import Any

import torch
from torch import Tensor

from megawatt.engines.decode.views import StepView
from megawatt.ops.attention.backends import solve
from megawatt.ops.attention.op import check_options
from megawatt.ops.attention.problem import AttentionProblem
from megawatt.ops.precision import cast_for_matmul
from megawatt.patch.deferred import Deferred
from megawatt.patch.integrations.transformers.mask import SpanMask


class PagedKV(Deferred):
    """A layer's keys or values, [C, kv_heads, length, width]. They are gathered only for code other than attention."""

    @staticmethod
    def __new__(cls: type["PagedKV"], step: StepView, layer: int, pages: Tensor, dtype: torch.dtype) -> "PagedKV":
        return cls.shell((len(step.positions), pages.shape[1], step.length, pages.shape[3]), dtype, pages.device)

    def __init__(self, step: StepView, layer: int, pages: Tensor, dtype: torch.dtype) -> None:
        self.step, self.layer, self.pages = step, layer, pages

    def compute(self) -> Tensor:
        return self.step.gather(self.layer, self.pages).to(self.dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PagedKV(shape={list(self.shape)})"


def paged_pair(step: StepView, layer: int, k: Tensor, v: Tensor) -> tuple[PagedKV, PagedKV]:
    """Returns a layer's keys and values, in the dtypes of `k` and `v`."""
    keys, values = step.cache.pages[layer]
    return PagedKV(step, layer, keys, k.dtype), PagedKV(step, layer, values, v.dtype)


def attend_to_pages(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any]) -> Tensor | None:
    """Returns attention's output, [C, 1, H, Dv], or None if the pages cannot be read where they lie."""
    if not (type(k) is PagedKV and type(v) is PagedKV and type(mask) is SpanMask and k.layer == v.layer):
        return None
    q = cast_for_matmul(q)
    fits = (q.shape[0], *q.shape[2:], q.dtype) == (k.shape[0], 1, k.shape[3], k.pages.dtype)
    may_be_edited = k._value is not None or v._value is not None
    if not fits or may_be_edited or q.shape[1] % k.shape[1] or options.get("position_bias") is not None:
        return None
    checked = check_options(
        q, scale=options.get("scaling"), softcap=options.get("softcap"), dropout=options.get("dropout", 0.0)
    )
    spans, table = k.step.spans_for(k.layer, mask.spans), k.step.table(k.layer)
    out, _ = solve(AttentionProblem(q, k.pages, v.pages, checked, options.get("s_aux"), spans=spans, block_table=table))
    return out.transpose(1, 2).contiguous()
