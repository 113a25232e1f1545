"""The mask function that transformers calls for us: padding, packing and windows become intervals of keys."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from megawatt.graph.proxy import target_of
from megawatt.ops.attention.problem import UNBOUNDED
from megawatt.ops.attention.reference import spans_to_mask
from megawatt.patch.deferred import Deferred
from megawatt.patch.flat.batch import active_batch
from megawatt.patch.flat.layout import FlatLayout, Ranges
from megawatt.runtime import private
from megawatt.runtime.device import why_no_triton
from megawatt.runtime.forcing import forcing
from megawatt.runtime.refusal import Refusal


class SpanMask(Deferred):
    """The [B, 1, Sq, Sk] mask that stock attention would get. It is built only if something computes with it."""

    spans: Tensor  # [B, 2, Sq]
    unpadded: Tensor | None  # [B, 1, 1, Sk], if the padding may have holes
    may_have_empty_rows: bool  # False if every query whose output is read is known to see a key
    ranges: Ranges | None = None  # of each row's real tokens, if the queries are the keys and the padding has no holes
    _aliased: "SpanMask | None" = None
    _is_exposed = False  # through `.data`, whose writes leave no trace

    @staticmethod
    def __new__(
        cls: type["SpanMask"],
        spans: Tensor,
        unpadded: Tensor | None,
        may_have_empty_rows: bool,
        keys: int,
        dtype: torch.dtype,
    ) -> "SpanMask":
        return cls.shell((spans.shape[0], 1, spans.shape[2], keys), dtype, spans.device)

    def __init__(self, spans: Tensor, unpadded: Tensor | None, may_have_empty_rows: bool, *_: Any) -> None:
        self.spans, self.unpadded, self.may_have_empty_rows = spans, unpadded, may_have_empty_rows

    @property
    def is_edited(self) -> bool:
        """Returns whether something may have written into the built mask, which the spans then no longer describe."""
        return self._value is not None and (self._is_exposed or self.is_inference() or private.version_of(self) > 0)

    @property
    def data(self) -> Tensor:  # type: ignore[override]
        self._is_exposed = True
        return self.value().data

    def parts(self) -> tuple[Any, ...]:
        """Returns the arguments that rebuild this mask."""
        return self.spans, self.unpadded, self.may_have_empty_rows, self.shape[3], self.dtype

    def flattened(self, layout: FlatLayout) -> "SpanMask":
        return SpanMask(layout.gather_spans(self.spans), None, self.may_have_empty_rows, layout.bucket, self.dtype)

    def compute(self) -> Tensor:
        if self._aliased is not None:
            return self._aliased.value()
        mask = spans_to_mask(self.spans, self.shape[3])
        mask = mask if self.unpadded is None else mask & self.unpadded
        if self.dtype == torch.bool:
            return mask
        return torch.zeros_like(mask, dtype=self.dtype).masked_fill_(~mask, torch.finfo(self.dtype).min)

    def converted(self, dtype: torch.dtype, device: torch.device, alias: bool) -> Deferred | None:
        if dtype != self.dtype:
            return None
        unpadded = None if self.unpadded is None else self.unpadded.to(device)
        mask = SpanMask(self.spans.to(device), unpadded, self.may_have_empty_rows, self.shape[3], self.dtype)
        if alias:
            mask._aliased, mask.ranges = self, self.ranges
        return mask

    def __repr__(self) -> str:  # type: ignore[override]
        return f"SpanMask(shape={list(self.shape)})"

    # These two let a layer that is compiled by itself take one.
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["spans"] if self.unpadded is None else ["spans", "unpadded"], (self.may_have_empty_rows, self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], metadata: tuple[bool, torch.dtype], shape: Sequence[int], _: Any
    ) -> "SpanMask":
        may_have_empty_rows, dtype = metadata
        return SpanMask(inner["spans"], inner.get("unpadded"), may_have_empty_rows, shape[3], dtype)


@dataclass
class MaskRule:
    left: int = UNBOUNDED
    right: int = UNBOUNDED
    documents: Tensor | None = None  # [B, S], non-decreasing along a row
    by_position: bool = False  # distances are between position ids, which within a document is the same

    def narrow_by(self, function: Callable[..., Any]) -> bool:
        """Intersects the rule with a mask function of transformers, a closure. Returns False if it is unknown."""
        if function is masking_utils.causal_mask_function:
            self.right = 0
            return True
        if function is masking_utils.bidirectional_mask_function:
            return True
        code = getattr(function, "__code__", None)
        factory = None if code is None or code.co_filename != _FILE else _FACTORIES.get(code.co_qualname.split(".")[0])
        if factory is None:
            return False
        captured = function.__closure__[0].cell_contents  # type: ignore[index]
        if factory == "and":
            return all(self.narrow_by(part) for part in captured)
        if factory == "by position":
            self.by_position = True
            return self.narrow_by(captured)
        if factory == "packed":
            known, self.documents = self.documents is None, captured
            return known
        self.left = min(self.left, captured - 1 if factory == "window" else captured)
        self.right = self.right if factory == "window" else min(self.right, captured)
        return True


class RowOffsets:
    """Stands for the length of a cache whose rows each have their own. Only `describe_mask` can compute with it.

    `mask_for` takes a causal mask's window, its dtype and the model's 2-D mask.
    """

    def __init__(self, mask_for: Callable[[int | None, torch.dtype, Tensor | None], Tensor]) -> None:
        self.mask_for = mask_for


_MAX_BUCKETED = 1 << 14  # tokens; more keep the GPU busy with no launch plan
_STARTS = "_megawatt_starts"
_FILE = masking_utils.and_masks.__code__.co_filename
_FACTORIES = {
    "and_masks": "and",
    "remap_positions_for_packed_sequence": "by position",
    "packed_sequence_mask_function": "packed",
    "sliding_window_overlay": "window",
    "sliding_window_bidirectional_overlay": "two-sided window",
}


def left_padding(starts: Tensor, length: int) -> Tensor:
    """Returns a model's attention_mask, tagged so that `describe_mask` need not read its values."""
    mask = torch.arange(length, device=starts.device) >= starts[:, None]
    vars(mask)[_STARTS] = starts
    return mask


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    **options: Any,
) -> Tensor | None:
    """Returns what `sdpa_mask` would, or `eager_mask` for a model of eager attention, so any attention can take it."""
    rule, is_eager = MaskRule(), target_of(options["config"])._attn_implementation == "eager"
    known = rule.narrow_by(mask_function) and (rule.documents is not None or not rule.by_position)
    if type(q_offset) is RowOffsets:
        if not known or rule.right != 0 or rule.documents is not None:
            raise Refusal("its mask is not a causal one, with or without a sliding window")
        window = None if rule.left == UNBOUNDED else rule.left + 1
        return q_offset.mask_for(window, options["dtype"] if is_eager else torch.bool, attention_mask)
    on_device = torch.empty(0, device=options.get("device", "cpu")) if attention_mask is None else attention_mask
    no_kernel = why_no_triton(on_device) and not any(forcing())
    if options.get("use_vmap") or not known or 0 in (q_length, kv_length) or no_kernel:
        mask: Tensor | None = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS["eager" if is_eager else "sdpa"](
            batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask, **options
        )
        return mask

    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    low: Any = 0
    high: Any = kv_length
    starts = getattr(attention_mask, _STARTS, None)
    if padding is not None:
        padding = padding[:, kv_offset : kv_offset + kv_length].bool()
        # The stock mask waits for the GPU here too.
        padding = None if starts is None and not masking_utils.is_tracing(padding) and padding.all() else padding
    if starts is not None:
        low, high = starts[:, None], torch.full_like(starts[:, None], kv_length)
    elif padding is not None:
        padding = padding.expand(batch_size, -1)
        low = (padding.cumsum(1) == 0).sum(1, keepdim=True)
        high = torch.maximum(kv_length - (padding.flip(1).cumsum(1) == 0).sum(1, keepdim=True), low)
    options |= {"allow_is_causal_skip": False} if is_eager else {}
    batch = None if torch.compiler.is_compiling() or q_length != kv_length else active_batch.value
    # Lengths that vary can run in buckets only with a mask.
    wants_mask = batch is not None and batch.varies and batch_size * q_length <= _MAX_BUCKETED
    if padding is None and not wants_mask and _needs_no_mask(rule, q_length, kv_length, q_offset - kv_offset, options):
        return None

    aligned = torch.arange(q_length, device=options.get("device", "cpu")) + (q_offset - kv_offset)
    first, end = (aligned - rule.left).expand(batch_size, -1), (aligned + rule.right + 1).expand(batch_size, -1)
    if rule.documents is not None:
        documents = rule.documents.contiguous()
        first = torch.maximum(first, torch.searchsorted(documents, documents))
        end = torch.minimum(end, torch.searchsorted(documents, documents, right=True))
    first, end = first.clamp(low, high), end.clamp(low, high)
    unpadded, empty_rows, ranges = None, False, [(0, q_length)] * batch_size if padding is None else None
    if padding is not None and starts is None:
        holes = empty_rows = True
        if not masking_utils.is_tracing(padding):
            flags = torch.stack((padding.sum() != (high - low).sum(), (first >= end).any())).long()
            (holes, empty_rows), *bounds = torch.cat((flags[None], torch.cat((low, high), 1))).tolist()
            ranges = None if holes else list(map(tuple, bounds))
        empty_rows = bool(empty_rows or (holes and (rule.left < UNBOUNDED or rule.documents is not None)))
        unpadded = padding[:, None, None].clone() if holes else None  # the caller may reuse its own before the backward
    spans = torch.stack((first, end), 1).int()
    mask = SpanMask(spans, unpadded, empty_rows, kv_length, options["dtype"] if is_eager else torch.bool)
    if not torch.compiler.is_compiling() and q_length == kv_length:
        mask.ranges = ranges
    if batch is not None:
        batch.mask = mask
    # For a query that sees no key, the eager function averages all values. A sink takes all the weight instead.
    return mask.compute() if is_eager and empty_rows and not getattr(options["config"], "has_sinks", False) else mask


def with_spans(mask: Any, is_eager: bool) -> Any:
    """Returns a SpanMask that equals a dense mask of self-attention, or the mask itself if there is none."""
    is_square = type(mask) is Tensor and mask.ndim == 4 and mask.shape[1] == 1 and mask.shape[2] == mask.shape[3] > 0
    if not is_square or mask.requires_grad or not (mask.is_floating_point() if is_eager else mask.dtype == torch.bool):
        return mask
    length, seen = mask.shape[3], (mask[:, 0] == 0 if is_eager else mask[:, 0]).view(torch.uint8)
    (sees_any, first), end = seen.max(2), length - seen.flip(2).argmax(2)
    is_empty = sees_any == 0
    low = first.masked_fill(is_empty, length).amin(1, keepdim=True)
    so_far = torch.maximum(end.masked_fill(is_empty, 0).cummax(1).values, low)
    spans = torch.where(is_empty[:, None], so_far[:, None], torch.stack((first, end), 1))
    found = SpanMask(spans.int(), None, False, length, mask.dtype)
    flags = torch.stack(((found.compute() == mask).all() & (spans.diff() >= 0).all(), is_empty.any())).long()
    (is_same, empty_rows), *bounds = torch.cat((flags[None], torch.cat((low, so_far[:, -1:]), 1))).tolist()
    found.may_have_empty_rows, found.ranges = bool(empty_rows), list(map(tuple, bounds))
    return found if is_same and not (is_eager and empty_rows) else mask


def _needs_no_mask(rule: MaskRule, queries: int, keys: int, offset: Any, options: dict[str, Any]) -> bool:
    if rule.documents is not None or isinstance(offset, Tensor) or rule.left < max(keys, offset + queries) - 1:
        return False
    if rule.right == 0:
        return bool(options.get("allow_is_causal_skip", True) and offset == keys - queries and queries in (1, keys))
    return bool(options.get("allow_is_bidirectional_skip") and rule.right >= keys - 1 - offset)
