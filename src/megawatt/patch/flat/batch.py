"""Decides whether one call of a model runs flat, and runs its layers so."""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megawatt.graph.call import OPAQUE, TENSOR_TYPES, Call, methods_of
from megawatt.graph.locality import TokenAxes
from megawatt.graph.runner import Runner
from megawatt.patch.flat.hidden import FlatHidden, FlatResult, OnRead, PaddedCall, deferred_outputs, plain
from megawatt.patch.flat.layout import FlatLayout, Ranges, bucket_of, kept_of
from megawatt.runtime.private import version_of
from megawatt.runtime.settings import ThreadSetting

TENSOR_TYPES.add(FlatHidden)
active_batch = ThreadSetting["FlatBatch | None"](None)


class FlatBatch:
    """The state of one call. A mask that can be flattened has `ranges`, of its real tokens, and `flattened(layout)`."""

    def __init__(self, parts: Container[nn.Module], on_read: OnRead | None, varies: bool, is_recurrent: bool) -> None:
        """Begins a call.

        `parts` are the modules that only the model's own code calls. Without `on_read`, no padding is dropped.
        """
        self.parts, self.on_read, self.varies = parts, on_read, varies
        self._is_recurrent = is_recurrent
        self.mask: Any = None  # the model's for its attention, which its recurrent layers are not given
        self.starts: Tensor | None = None  # of the rows and of their documents, for those layers
        self.why_not: str | None = None  # the reason that some layer could not run flat
        self.met_other_mask = False  # one that cannot be flattened, which says nothing about the next batch
        self.keeps_state = False  # its recurrent layers need their padding
        self.layout: FlatLayout | None = None
        self._ranges: Ranges | None = None
        self._flat: dict[int, tuple[Any, int, Any]] = {}  # by id: an argument, its version and its flat form
        self._last: tuple[Tensor, int, Tensor] | None = None  # the same for the latest result

    def takes(self, x: Tensor, others: Sequence[Any], is_small: bool) -> bool:
        """Returns whether a call on x should run flat. If it `is_small`, a shape that repeats is worth more."""
        masks = [each for each in others if hasattr(each, "flattened")]
        if self._is_recurrent:
            masks = masks or [self.mask] * (self.mask is not None)
            # A bias would carry left padding into the state, and a cache needs the state of each row.
            is_left_padded = any(start for mask in masks for start, _ in mask.ranges or ())
            if is_left_padded or any(map(is_cache, others)):
                self.keeps_state = True
                return False
        if not masks:
            self.met_other_mask |= any(type(each) is Tensor and each.shape[2:] == (x.shape[1],) * 2 for each in others)
            return self._flat_form_of(x) is not None
        if (ranges := masks[0].ranges) is None or any(mask.ranges != (self._ranges or ranges) for mask in masks):
            self.met_other_mask = True
            return False
        if self._ranges is None and x.ndim == 3 and masks[0].shape[::2] == x.shape[:2]:
            self._ranges, (rows, length, _) = ranges, x.shape
            self.on_read = None if any(map(is_cache, others)) else self.on_read  # it must hold the padding too
            kept = [(0, length)] * rows if self.on_read is None else kept_of(ranges)
            is_shorter = bucket_of(sum(stop - start for start, stop in kept)) < rows * length
            if self.varies or (is_shorter and not is_small):
                self.layout = FlatLayout(kept, length, x.device)
        return self.layout is not None and x.shape[:2] == self.layout.shape and x.device == self.layout.is_kept.device

    def run(
        self, runner: Runner, axes: TokenAxes, held: Sequence[Tensor], call: Call, checkpoints: bool
    ) -> list[Tensor]:
        """Returns the hidden states, any keys and values (right only where not masked), and any router logits."""
        layout, (x, *others) = self.layout, call.inputs
        assert layout is not None
        source, runner = self._flat_form_of(x), runner.with_an_empty_cache if any(map(is_cache, others)) else runner
        first = layout.gather(plain(x)) if source is None else source
        if runner.is_host_bound(2 * layout.bucket):
            runner.expect(
                held, (_flat_inputs(each, first, axes, call, _flattened) for each in layout.with_other_buckets())
            )
        inputs = _flat_inputs(layout, first, axes, call, self._flattened_once)
        # Without gradients a checkpoint saves nothing, and for a whole layer its replay is the cheapest.
        checkpoints = checkpoints or (bool(others) and not torch.is_grad_enabled() and runner.can_checkpoint)
        flats = runner.checkpointed(held, *inputs) if checkpoints else runner(held, *inputs, varies=self.varies)
        states = len(flats) - axes.routers
        shared = list(map(layout.scatter, flats[1:states]))
        if self.on_read is None or not layout.drops:
            out, *logits = map(layout.unflatten, (flats[0], *flats[states:]))
            self._last = out, version_of(out), flats[0]
            return [out, *shared, *logits]
        given = [at for at in axes.inputs if at]
        tensors = [*held, *(call.inputs[at] for at in given)]
        run = functools.partial(_run_padded, runner, len(held), [None, *others], given, call.sizes)
        before, twin = (x := plain(x), x) if source is None else (x.result.padded, x.result.twin)
        padded = PaddedCall(run, before.detach() if source is None else before, tensors, self.on_read)
        results = [FlatResult(flats[at], layout, padded, at) for at in (0, *range(states, len(flats)))]
        out, *logits = deferred_outputs(results, twin, tensors)
        return [out, *shared, *logits]

    def _flat_form_of(self, x: Any) -> Tensor | None:
        if type(x) is FlatHidden:
            return x.result.flat if x.is_the_result and x.result.layout is self.layout else None
        if self._last is not None and self._last[0] is x and self._last[1] == version_of(x):
            return self._last[2]
        return None

    def _flattened_once(self, x: Any, layout: FlatLayout) -> Any:
        if (known := self._flat.get(id(x))) is None or known[1] != version_of(x):
            known = self._flat[id(x)] = x, version_of(x), _flattened(x, layout)
        return known[2]


class _FlatCache(NamedTuple):
    """An empty KV cache, which takes the keys and values of a flat row that has dropped nothing."""

    cache: Any
    layout: FlatLayout

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> None:
        padded = (self.layout.scatter(x.transpose(1, 2)).transpose(1, 2) for x in (keys, values))
        self.cache.update(*padded, *args, **kwargs)


OPAQUE[_FlatCache] = {"update": lambda *_, **__: ()}


def is_cache(x: Any) -> bool:
    return not isinstance(x, Tensor) and bool(methods_of(type(x)))


def _flattened(x: Any, layout: FlatLayout) -> Any:
    return x.flattened(layout) if hasattr(x, "flattened") else layout.gather(x)


def _flat_inputs(
    layout: FlatLayout, first: Tensor, axes: TokenAxes, call: Call, flattened: Callable[[Any, FlatLayout], Any]
) -> list[Any]:
    if first.shape[1] != layout.bucket:  # for a dry run, whose values do not matter
        first = first.new_zeros(1, layout.bucket, first.shape[2]).requires_grad_(first.requires_grad)
    others = (
        _FlatCache(x, layout)
        if is_cache(x)
        else flattened(x, layout)
        if at in axes.inputs or hasattr(x, "flattened")
        else x
        for at, x in enumerate(call.inputs[1:], 1)
    )
    return [first, *others, *axes.sizes(call.sizes, 1, layout.bucket)]


def _run_padded(
    runner: Runner,
    num_held: int,
    inputs: Sequence[Any],
    indices: Sequence[int],
    sizes: Sequence[int],
    x: Tensor,
    *tensors: Tensor,
) -> Sequence[Tensor]:
    given = dict(zip((0, *indices), (x, *tensors[num_held:]), strict=True))
    arguments = [given.get(at, each) for at, each in enumerate(inputs)]
    return (runner.checkpointed if runner.can_checkpoint else runner)(tensors[:num_held], *arguments, *sizes)
