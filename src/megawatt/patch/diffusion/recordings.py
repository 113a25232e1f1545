"""What has been made of a module's recorded calls. It is all dropped when the module changes."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megawatt.engines.fusion.program import Program
from megawatt.engines.fusion.recorder import Unrecordable, record
from megawatt.engines.fusion.tidy import tidied
from megawatt.patch.call import Call
from megawatt.patch.watch import Watch
from megawatt.runtime.remake import checkpointing

# A recording costs a few calls, so a caller who never repeats one must not pay that each time.
_MOST_CREDIT, _CALLS_FOR_ONE = 16, 16


class Recordings:
    def __init__(self, module: nn.Module, most: int) -> None:
        self.module, self.most = module, most
        self.watch = Watch(module)
        self.made: dict[Hashable, Any] = {}  # the latest used last; a string is the reason that there is nothing
        self._credit = float(_MOST_CREDIT)

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Raises Unrecordable if there is nothing for this call."""
        self._credit = min(self._credit + 1 / _CALLS_FOR_ONE, _MOST_CREDIT)
        if not self.watch.is_current():
            self.made.clear()
            self.spend()
            self.watch = Watch(self.module)
        if (found := self.made.pop(key, None)) is None and (found := self.watch.why_unrecordable()) is None:
            self.spend()
            try:
                found = make()
            except Unrecordable as refusal:
                found = str(refusal)
        self.made[key] = found
        if len(self.made) > self.most:
            del self.made[next(iter(self.made))]
        if isinstance(found, str):
            raise Unrecordable(found)
        return found

    def spend(self) -> None:
        # A checkpoint's recomputation must take the path that its forward took.
        if self._credit < 1 and not checkpointing():
            raise Unrecordable("its shapes or its settings change too often")
        self._credit = max(self._credit - 1, 0)

    def record(self, call: Call, function: Callable[..., Sequence[Tensor]], keeps_layout: bool) -> Program:
        """`function` gets the call's arguments."""
        if call.tensors and call.tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
            raise Unrecordable("it first came within a CUDA graph")
        # An argument may also be a part of the module, this time only.
        aliases = [x.view_as(x) for x in call.tensors]
        with self.watch.unchanging():
            program = record(
                lambda *given: function(*call.with_tensors(given)), aliases, self.watch.tensors, keeps_layout
            )
        return tidied(program)
