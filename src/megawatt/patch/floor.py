"""Decides when a call is so small that it is host-bound, and stock code costs the host less than ours."""

from collections import deque

import torch
from torch import Tensor, nn

from megawatt.ops.matmul.configs import FEW_ROWS
from megawatt.runtime.forcing import forcing
from megawatt.runtime.launch_modes import launches_are_free
from megawatt.runtime.modes import may_be_reentrant
from megawatt.runtime.private import pack_hook
from megawatt.runtime.settings import ProcessSetting

REASON = "stock code is cheaper to call for so small an input"
# With fewer multiply-adds in its forward, a layer ends on an H100 before the host has issued the next.
_MIN_WORK = 1 << 36
# A pipeline's text encoder runs once for an image. T5-XXL gains 10 ms there on an H200, and compiles for seconds.
_MIN_WORK_OF_A_RARE_CALL = 1 << 41
_MIN_WORK_OF_AN_ELEMENT = 1 << 13  # what a few passes over memory cost, in the same unit
_BACKOFF_CALLS = 256  # small calls in which a module that could not be traced does not try again
ignored = ProcessSetting(False)  # every patch runs its kernels however small the input, as checking them needs


class Floor:
    """The size below which a module's calls fall back to stock code.

    A small call is ours only where a replay makes it cheaper: in training on a shape that repeats if `replays`, and for
    a decoding step of few rows if `decodes`. Inference ignores earlier calls, so a result repeats bit for bit.
    """

    def __init__(self, module: nn.Module, replays: bool) -> None:
        self.weights = sum(x.numel() for x in module.parameters() if x.ndim > 1)
        self.replays, self.decodes, self.is_rare = replays, False, False
        self._recent, self._backoff = deque[torch.Size](maxlen=3), 0

    def is_small(self, x: Tensor) -> bool:
        """Returns whether a call on x, of shape [..., tokens, width], would be host-bound."""
        if x.is_nested or len(shape := self.shape_of_tokens(x)) < 2:
            return False
        work_per_element = max(self.weights // (shape[-1] or 1) + 2 * shape[-2], _MIN_WORK_OF_AN_ELEMENT)
        min_work = _MIN_WORK_OF_A_RARE_CALL if self.is_rare and not torch.is_grad_enabled() else _MIN_WORK
        return shape.numel() * work_per_element < min_work and is_on(x)

    def shape_of_tokens(self, x: Tensor) -> torch.Size:
        return x.shape

    def applies(self, x: Tensor, training: bool) -> bool:
        if not self.is_small(x):
            return False
        # Under a checkpoint a small call is always stock's, so that the recomputation takes its forward's path.
        is_observed = pack_hook() is not None or torch.is_anomaly_enabled()
        if self._backoff or not self.replays or is_observed or may_be_reentrant(training):
            self._backoff = max(self._backoff - 1, 0)
            return True
        if not (training and torch.is_grad_enabled()):
            return not (self.decodes and is_small_decode(x.shape))
        may_repeat = len(self._recent) < 3 or x.shape in self._recent
        self._recent.append(x.shape)
        return not may_repeat

    def back_off(self) -> None:
        self._backoff = _BACKOFF_CALLS


def is_small_decode(shape: torch.Size) -> bool:
    """Returns whether the shape is that of a decoding step of few rows.

    With more rows a step takes cuBLAS's GEMMs, and its replay saves less than its guard costs.
    """
    return shape[1] == 1 and shape[0] <= FEW_ROWS


def is_on(x: Tensor) -> bool:
    """Returns whether the host's time counts in a call on x, and we are free to choose."""
    return is_on_gpu(x) and not (ignored.value or launches_are_free() or any(forcing()))


def is_on_gpu(x: Tensor) -> bool:
    return x.is_cuda
