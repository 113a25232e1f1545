"""Counts a batch's labels without stalling the GPU, so that the fused loss can skip the ignored tokens."""

import torch
from torch import Tensor

from megawatt.runtime.private import version_of

IGNORED = -100


class LabelCount:
    """The number of labels that count, sent to the host while the layers before the head are being queued.

    Reading it waits only until the GPU has begun this forward, so the GPU never idles for it.
    """

    def __init__(self, labels: Tensor, is_shifted: bool) -> None:
        self._source, self._version, self._is_shifted = labels, version_of(labels), is_shifted
        self._count = ((labels if is_shifted else labels[..., 1:]) != IGNORED).sum().to("cpu", non_blocking=True)
        self._arrived = torch.cuda.current_stream(labels.device).record_event()

    def of(self, labels: Tensor, is_shifted: bool, ignore_index: int) -> int | None:
        """Returns the count, or None if the loss was given other labels than the forward."""
        is_same = labels is self._source and version_of(labels) == self._version
        if not is_same or (is_shifted, ignore_index) != (self._is_shifted, IGNORED):
            return None
        self._arrived.synchronize()
        return int(self._count)
