"""The range check of class labels, which the ops and their launchers share."""

from torch import Tensor


def check_labels(target: Tensor, classes: int, ignore_index: int) -> None:
    """Raises if a label on the host is out of range. On a GPU, the kernel asserts the same."""
    bad = target[((target < 0) | (target >= classes)) & (target != ignore_index)]
    if bad.numel():
        raise IndexError(f"target must be in [0, {classes - 1}] or be ignore_index ({ignore_index}), got {int(bad[0])}")
