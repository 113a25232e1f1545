"""A tape and its steps. It holds no tensor: each has a slot, which is filled anew in every replay."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

# From the addresses of a kernel's tensors to a function that launches it on a stream.
Bind = Callable[[Sequence[int]], Callable[[int], None]]
Maker = Callable[[Sequence[Any]], Any]
Layout = tuple[torch.Size, tuple[int, ...], torch.dtype]


def layout_of(x: Tensor) -> Layout:
    return x.shape, x.stride(), x.dtype


def allocator_of(layout: Layout, is_cuda: bool) -> Callable[[], Tensor]:
    """Inductor's own, at a third of the cost of torch.empty."""
    guards: Any = torch._C._dynamo.guards
    allocate = guards._empty_strided_cuda if is_cuda else guards._empty_strided_cpu
    return functools.partial(allocate, tuple(layout[0]), *layout[1:])


def maker_of(value: Any, leaf: Callable[[Any], Maker | None]) -> Maker | None:
    """What quickly makes `value` again, with each part for which `leaf` has a maker made anew. None if it has none."""
    if (own := leaf(value)) is not None or not isinstance(value, tuple | list | dict):
        return own
    parts = dict(value.items() if isinstance(value, dict) else enumerate(value))
    makers = {at: maker for at, part in parts.items() if (maker := maker_of(part, leaf)) is not None}
    constants: Any = parts | dict.fromkeys(makers)
    constants = constants if isinstance(value, dict) else list(constants.values())
    finish = getattr(value, "_make", type(value))

    def make(source: Sequence[Any]) -> Any:
        items = constants.copy()
        for at, maker in makers.items():
            items[at] = maker(source)
        return finish(items)

    return make if makers else None


class Place(NamedTuple):
    """The tensor in a slot, or a view of it."""

    slot: int
    offset: int = 0  # in bytes
    layout: Layout | None = None

    def within(self, slots: Sequence[Any]) -> Tensor:
        base: Tensor = slots[self.slot]
        if self.layout is None:
            return base
        shape, strides, dtype = self.layout
        start = (int(base.storage_offset()) * base.itemsize + self.offset) // dtype.itemsize
        if dtype == base.dtype:
            return base.as_strided(shape, strides, start)
        return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), start, shape, strides)


class Step:
    reads: Sequence[int] = ()
    fills: Mapping[int, Layout] = MappingProxyType({})

    def run(self, slots: list[Any], addresses: list[int], stream: int) -> None:
        raise NotImplementedError


class Allocation(Step):
    def __init__(self, slot: int, like: Tensor) -> None:
        self.slot, self.fills = slot, {slot: layout_of(like)}
        self.make = allocator_of(layout_of(like), like.is_cuda)

    def run(self, slots: list[Any], addresses: list[int], stream: int) -> None:
        slots[self.slot] = made = self.make()
        addresses[self.slot] = made.data_ptr()


class Launch(Step):
    def __init__(self, bind: Bind, places: Sequence[Place]) -> None:
        self.bind, self.reads, self.offsets = bind, [place.slot for place in places], [place.offset for place in places]
        self.pick = operator.itemgetter(*self.reads, self.reads[0])  # a tuple, even of one

    def run(self, slots: list[Any], addresses: list[int], stream: int) -> None:
        _bound(self, self.pick(addresses))(stream)


@functools.lru_cache(8192)
def _bound(launch: Launch, bases: tuple[int, ...]) -> Callable[[int], None]:
    """PyTorch's allocator hands out the same addresses step after step."""
    return launch.bind(list(map(operator.add, bases, launch.offsets)))


class Call(Step):
    """Of an op of PyTorch, or of the interpreter."""

    def __init__(self, function: Callable[..., Any], arguments: Any, place_of: Callable[[Tensor], Place]) -> None:
        places: list[Place] = []

        def leaf(value: Any) -> Maker | None:
            if not isinstance(value, Tensor):
                return None
            places.append(place_of(value))
            return places[-1].within

        self.op = function if isinstance(function, torch._ops.OpOverload) else None
        self.function, self.make = getattr(function, "_op", function), maker_of(arguments, leaf)
        self.constants = arguments if self.make is None else None
        self.reads, self.kept = [place.slot for place in places], list[tuple[int, int]]()

    def keep(self, index: int, slot: int, layout: Layout) -> None:
        self.kept.append((index, slot))
        self.fills = {**self.fills, slot: layout}

    def run(self, slots: list[Any], addresses: list[int], stream: int) -> None:
        args, kwargs = self.constants or self.make(slots)  # type: ignore[misc]
        results = self.function(*args, **kwargs)
        for index, slot in self.kept:
            slots[slot] = made = results if isinstance(results, Tensor) else results[index]
            addresses[slot] = made.data_ptr()


class Tape:
    def __init__(self, steps: Sequence[Step], inputs: Sequence[int], outputs: Sequence[Place | None]) -> None:
        self.steps, self.inputs, self.outputs = steps, inputs, outputs
        last_uses = {slot: step for step in steps for slot in (*step.reads, *step.fills)}
        self.size = 1 + max((*inputs, *last_uses))
        for place in filter(None, outputs):
            last_uses.pop(place.slot, None)
        self.spent = [[slot for slot, last in last_uses.items() if last is step] for step in steps]
        self._runs = [(step.run, spent) for step, spent in zip(steps, self.spent, strict=True)]

    def replay(self, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        """On the current stream of the tensors' device, which must be the current one."""
        slots: list[Any] = [None] * self.size
        addresses = [0] * self.size
        for slot, tensor in zip(self.inputs, tensors, strict=True):
            slots[slot], addresses[slot] = tensor, tensor.data_ptr()
        stream = torch._C._cuda_getCurrentRawStream(tensors[0].get_device()) if tensors[0].is_cuda else 0
        # The recorder saw the ops from below autocast and autograd.
        with torch._C._DisableAutocast(), torch._C._AutoDispatchBelowADInplaceOrView():
            for run, spent in self._runs:
                run(slots, addresses, stream)
                for slot in spent:
                    slots[slot] = None
            return tuple([None if place is None else place.within(slots) for place in self.outputs])
