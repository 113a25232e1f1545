"""Memory that is kept between calls of generate, and that a training pass takes back."""

import weakref
from typing import Protocol

from torch import nn


class Holder(Protocol):
    def free_for_training(self, part: nn.Module) -> None:
        """Frees what it keeps, if `part` belongs to its model."""


holders = weakref.WeakSet[Holder]()


def free_for_training(part: nn.Module) -> None:
    for holder in list(holders):
        holder.free_for_training(part)
