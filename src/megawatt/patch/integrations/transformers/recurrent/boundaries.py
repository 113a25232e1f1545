"""The boundaries of packed documents, as `starts`: a bool [B, T] that marks the first token of each."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megawatt.graph.origin import closure_of
from megawatt.graph.tracer import active_tracer
from megawatt.runtime.settings import ThreadSetting

STARTS = "document_starts"  # the keyword by which they go from the model to its layers, mixers and functions
BOUNDARIES = ("cu_seq_lens_q", "seq_idx")  # the keywords of transformers for the same
LEAKS = "so packed documents leak into each other there"
is_packed = ThreadSetting(False)  # the model that is running has handed out starts


def keyword_for(mixers: Iterable[nn.Module]) -> str:
    """Returns the keyword by which the starts reach some mixers."""
    forwards = (inspect.unwrap(type(mixer).forward) for mixer in mixers)
    return STARTS if all(inspect.getfullargspec(forward).varkw for forward in forwards) else "seq_idx"


def starts_of_indices(documents: Tensor) -> Tensor:
    """Returns the starts, given the index of each token's document."""
    return F.pad(documents[:, 1:] != documents[:, :-1], (1, 0))


def starts_of_offsets(offsets: Tensor, rows: int, length: int) -> Tensor:
    """Returns the starts, given the offset of each document in the flattened batch."""
    marks = offsets.new_zeros(rows * length + 1, dtype=torch.bool).index_fill_(0, offsets.long(), True)
    return F.pad(marks[:-1].view(rows, length)[:, 1:], (1, 0))


def starts_for(library: Callable[..., Any], x: Tensor, kwargs: Mapping[str, Any], name: str) -> Any:
    """Returns the starts for one call of a function: the model's, or else those that the library's would go by."""
    if (starts := kwargs.get(STARTS)) is not None or (given := kwargs.get(name)) is None:
        return starts
    if given.dtype == torch.bool:  # the model's, for a mixer that takes no other keyword
        return given
    if not _heeds(library, name):
        return None
    if (tracer := active_tracer.value) is None:
        return _convert(name, given, x)
    return tracer.leaf(_convert, _like_starts, name, given, x)


def _heeds(library: Any, name: str) -> bool:
    """Returns whether the library's function passes that argument to a kernel, or else rejects it."""
    return name in (closure_of(library).get("applicable_params", (name,)) + library.__code__.co_consts)


def _convert(name: str, given: Tensor, x: Tensor) -> Tensor:
    return starts_of_indices(given) if name == "seq_idx" else starts_of_offsets(given, *x.shape[:2])


def _like_starts(name: str, given: Any, x: Any) -> Tensor:
    return torch.zeros(x.shape[:2], dtype=torch.bool, device=x.device)
