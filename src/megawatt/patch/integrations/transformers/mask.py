"""The mask function that transformers calls for us: padding, packing and windows become intervals of keys."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from megawatt.ops.attention.problem import UNBOUNDED
from megawatt.ops.attention.reference import spans_to_mask
from megawatt.patch.deferred import Deferred
from megawatt.patch.integrations.transformers.config import unviewed
from megawatt.runtime.device import why_no_triton
from megawatt.runtime.forcing import forcing


class SpanMask(Deferred):
    """The [B, 1, Sq, Sk] mask that stock attention would get. It is built only if something computes with it."""

    spans: Tensor  # [B, 2, Sq]
    unpadded: Tensor | None  # [B, 1, 1, Sk], if the padding may have holes
    may_be_blind: bool  # False if every query is known to see a key

    @staticmethod
    def __new__(cls, spans: Tensor, unpadded: Tensor | None, may_be_blind: bool, keys: int, dtype: Any) -> "SpanMask":  # noqa: ANN001
        return cls.shell((spans.shape[0], 1, spans.shape[2], keys), dtype, spans.device)

    def __init__(self, spans: Tensor, unpadded: Tensor | None, may_be_blind: bool, *_: Any) -> None:
        self.spans, self.unpadded, self.may_be_blind = spans, unpadded, may_be_blind

    def parts(self) -> tuple[Any, ...]:
        """Returns the arguments that make it again."""
        return self.spans, self.unpadded, self.may_be_blind, self.shape[3], self.dtype

    def compute(self) -> Tensor:
        mask = spans_to_mask(self.spans, self.shape[3])
        mask = mask if self.unpadded is None else mask & self.unpadded
        if self.dtype == torch.bool:
            return mask
        return torch.zeros_like(mask, dtype=self.dtype).masked_fill_(~mask, torch.finfo(self.dtype).min)

    def converted(self, dtype: torch.dtype, device: torch.device, alias: bool) -> Deferred | None:
        if dtype != self.dtype:
            return None
        unpadded = None if self.unpadded is None else self.unpadded.to(device)
        return SpanMask(self.spans.to(device), unpadded, *self.parts()[2:])

    def __repr__(self) -> str:  # type: ignore[override]
        return f"SpanMask(shape={list(self.shape)})"

    # These two let a layer that is compiled by itself take one.
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["spans"] if self.unpadded is None else ["spans", "unpadded"], (self.may_be_blind, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], facts: Any, shape: Any, _: Any) -> "SpanMask":
        return SpanMask(inner["spans"], inner.get("unpadded"), facts[0], shape[3], facts[1])


@dataclass
class MaskRule:
    left: int = UNBOUNDED
    right: int = UNBOUNDED
    documents: Tensor | None = None  # [B, S], never falling along a row
    by_position: bool = False  # distances are between position ids, which within a document is the same

    def narrow_by(self, function: Callable[..., Any]) -> bool:
        """Takes in one of transformers' mask functions, which are closures. False for one that is not known."""
        if function is masking_utils.causal_mask_function:
            self.right = 0
            return True
        if function is masking_utils.bidirectional_mask_function:
            return True
        code = getattr(function, "__code__", None)
        maker = None if code is None or code.co_filename != _FILE else _MAKERS.get(code.co_qualname.split(".")[0])
        if maker is None:
            return False
        held = function.__closure__[0].cell_contents  # type: ignore[index]
        if maker == "and":
            return all(self.narrow_by(part) for part in held)
        if maker == "by position":
            self.by_position = True
            return self.narrow_by(held)
        if maker == "packed":
            known, self.documents = self.documents is None, held
            return known
        self.left = min(self.left, held - 1 if maker == "window" else held)
        self.right = self.right if maker == "window" else min(self.right, held)
        return True


_STARTS = "_megawatt_starts"
_FILE = masking_utils.and_masks.__code__.co_filename
_MAKERS = {
    "and_masks": "and",
    "remap_positions_for_packed_sequence": "by position",
    "packed_sequence_mask_function": "packed",
    "sliding_window_overlay": "window",
    "sliding_window_bidirectional_overlay": "two-sided window",
}


def left_padding(starts: Tensor, length: int) -> Tensor:
    """Returns a model's attention_mask, with a note that spares `describe_mask` from looking into it."""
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
    rule, is_eager = MaskRule(), unviewed(options["config"])._attn_implementation == "eager"
    known = rule.narrow_by(mask_function) and (rule.documents is not None or not rule.by_position)
    beside = torch.empty(0, device=options.get("device", "cpu")) if attention_mask is None else attention_mask
    no_kernel = why_no_triton(beside) and not any(forcing())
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
    padded = holes = blind = padding is not None
    if starts is not None:
        low, high, holes = starts[:, None], torch.full_like(starts[:, None], kv_length), False
    elif padding is not None:
        padding = padding.expand(batch_size, -1)
        low = (padding.cumsum(1) == 0).sum(1, keepdim=True)
        high = torch.maximum(kv_length - (padding.flip(1).cumsum(1) == 0).sum(1, keepdim=True), low)
        if not masking_utils.is_tracing(padding):
            sighted = padding.any(1) if rule.right == UNBOUNDED else padding[:, 0]
            holes, blind = torch.stack((padding.sum() != (high - low).sum(), ~sighted.all())).tolist()
    options |= {"allow_is_causal_skip": False} if is_eager else {}
    if not padded and _needs_no_mask(rule, q_length, kv_length, q_offset - kv_offset, options):
        return None

    aligned = torch.arange(q_length, device=options.get("device", "cpu")) + (q_offset - kv_offset)
    first, end = (aligned - rule.left).expand(batch_size, -1), (aligned + rule.right + 1).expand(batch_size, -1)
    if rule.documents is not None:
        documents = rule.documents.contiguous()
        first = torch.maximum(first, torch.searchsorted(documents, documents))
        end = torch.minimum(end, torch.searchsorted(documents, documents, right=True))
    spans = torch.stack((first.clamp(low, high), end.clamp(low, high)), 1).int()
    blind = blind or (padded and (rule.left < UNBOUNDED or rule.documents is not None))
    unpadded = padding[:, None, None] if holes and padding is not None else None
    return SpanMask(spans, unpadded, blind, kv_length, options["dtype"] if is_eager else torch.bool)


def _needs_no_mask(rule: MaskRule, queries: int, keys: int, offset: Any, options: dict[str, Any]) -> bool:
    if rule.documents is not None or isinstance(offset, Tensor) or rule.left < max(keys, offset + queries) - 1:
        return False
    if rule.right == 0:
        return bool(options.get("allow_is_causal_skip", True) and offset == keys - queries and queries in (1, keys))
    return bool(options.get("allow_is_bidirectional_skip") and rule.right >= keys - 1 - offset)
