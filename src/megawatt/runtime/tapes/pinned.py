"""A tape that writes its results where it is told to, as a graph of it must."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megawatt.runtime.tapes.harmless import is_harmless
from megawatt.runtime.tapes.tape import Allocation, Call, Layout, Step, Tape, allocator_of, layout_of

# The allocator keeps blocks up to this size apart, and there every loss that a caller keeps moves all later ones.
_SMALL_BYTES = 1 << 20
STAGE_BYTES = 32 << 20
# A graph's scratch is held for good. A tape that needs more keeps the card busy without one.
_MOST_SCRATCH_BYTES = 256 << 20

_PRODUCTS = {torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default}


def suits_a_graph(tape: Tape) -> bool:
    results, live, most = _results_of(tape), dict[int, int](), 0
    for step, spent in zip(tape.steps, tape.spent, strict=True):
        if isinstance(step, Call):
            delivered = (layout for slot, layout in step.fills.items() if slot in results)
            if not is_harmless(step.op) or not all(map(_is_dense, delivered)):
                return False
        live |= {slot: _bytes_of(layout) for slot, layout in step.fills.items() if slot not in results}
        most = max(most, sum(live.values()))
        for slot in spent:
            live.pop(slot, None)
    return most <= _MOST_SCRATCH_BYTES


class Pinned:
    """`body` takes the tape's inputs and then its results. In both, a small tensor gives way to its twin in `stage`."""

    def __init__(self, tape: Tape, tensors: Sequence[Tensor], stage: Tensor) -> None:
        results, count = _results_of(tape), len(tensors)
        self._slots, self._outputs = [*tape.inputs, *results], tape.outputs
        self._allocators = [allocator_of(layout, stage.is_cuda) for layout in results.values()]
        steps = [step for step in tape.steps if not (isinstance(step, Allocation) and step.slot in results)]
        self.body = Tape([_Delivery.of(step, results) for step in steps], self._slots, ())
        # One copy of many tensors takes one dtype.
        self._twins, groups, used = dict[int, Tensor](), defaultdict(list), 0
        for at, layout in enumerate([*map(layout_of, tensors), *results.values()]):
            size, stays = _bytes_of(layout), at < count and isinstance(tensors[at], nn.Parameter)
            if 0 < size <= min(_SMALL_BYTES, len(stage) - used) and _is_dense(layout) and not stays:
                self._twins[at] = stage[used : used + size].view(layout[2]).as_strided(*layout[:2])
                groups[at < count, layout[2]].append(at)
                used += size + -size % 512
        self._copied_in = [group for (is_input, _), group in groups.items() if is_input]
        self._copied_out = [group for (is_input, _), group in groups.items() if not is_input]

    def replay(self, tensors: Sequence[Tensor], run_body: Callable[[Sequence[Tensor]], None]) -> tuple[Any, ...]:
        own, twins = [*tensors, *[allocate() for allocate in self._allocators]], self._twins
        for group in self._copied_in:
            torch._foreach_copy_([twins[at] for at in group], [own[at] for at in group])
        run_body([twins.get(at, x) for at, x in enumerate(own)])
        for group in self._copied_out:
            torch._foreach_copy_([own[at] for at in group], [twins[at] for at in group])
        slots: Any = dict(zip(self._slots, own, strict=True))
        return tuple([None if place is None else place.within(slots) for place in self._outputs])


class _Delivery(Step):
    """A call of PyTorch, some of whose results belong in tensors that their slots already hold."""

    def __init__(self, call: Call, slots: Sequence[int]) -> None:
        self.call, self.slots, self.reads, self.fills = call, slots, call.reads, call.fills

    @classmethod
    def of(cls, step: Step, results: dict[int, Layout]) -> Step:
        slots = [slot for slot in step.fills if slot in results]
        return cls(step, slots) if slots and isinstance(step, Call) else step

    def run(self, slots: list[Any], addresses: list[int], stream: int) -> None:
        call, places = self.call, [slots[slot] for slot in self.slots]
        if call.op in _PRODUCTS:
            args, kwargs = call.make(slots)  # type: ignore[misc]
            call.op.overloadpacket.out(*args, **kwargs, out=places[0])
            return
        call.run(slots, addresses, stream)
        for slot, place in zip(self.slots, places, strict=True):
            slots[slot], addresses[slot] = place.copy_(slots[slot]), place.data_ptr()


def _results_of(tape: Tape) -> dict[int, Layout]:
    """The slots that it fills, and that outlive a replay."""
    wanted = {place.slot for place in tape.outputs if place is not None}
    return {slot: layout for step in tape.steps for slot, layout in step.fills.items() if slot in wanted}


def _bytes_of(layout: Layout) -> int:
    return layout[0].numel() * layout[2].itemsize


def _is_dense(layout: Layout) -> bool:
    return bool(torch.ops.aten.is_non_overlapping_and_dense(torch.empty_strided(*layout[:2], device="meta")))
