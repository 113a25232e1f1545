"""The hidden states of a padded batch that ran flat. Those of its padding are computed only if something reads them.

A second chain of autograd nodes runs beside the flat one, and stands for the layers on the padded batch. It does
nothing unless a value or a gradient at a dropped position is needed.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from megawatt.patch.deferred import Deferred
from megawatt.patch.flat.layout import FlatLayout
from megawatt.patch.integrations.collector import mask_of_the_auxiliary_loss
from megawatt.runtime import private
from megawatt.runtime.modes import autocast_as_now, forked_rng

aten = torch.ops.aten
_VIEWS = (aten.alias.default, aten.detach.default, aten.slice.Tensor)
_Step = Callable[[Tensor], Tensor]
_Layer = Callable[..., Sequence[Tensor]]
OnRead = Callable[[], None]


class PaddedCall:
    """A layer's call on the padded batch, which has yet to run. `run` takes its input and then its tensors."""

    def __init__(self, run: _Layer, source: "PaddedCall | Tensor", tensors: Sequence[Tensor], on_read: OnRead) -> None:
        self._run, self._source, self._tensors, self._on_read = run, source, tensors, on_read
        self.device: torch.device = source.device
        self._versions, self._autocast = self._read_versions(), autocast_as_now(self.device)
        self._graph: tuple[Sequence[Tensor], list[Tensor]] | None = None
        self.needs: Sequence[bool] = (False,) * (1 + len(tensors))  # a gradient, for the input and each tensor

    @property
    def has_run(self) -> bool:
        return self._graph is not None

    def output(self, at: int = 0) -> Tensor:
        return self._output_and_leaves()[0][at].detach()

    def gradients(self, grads: Mapping[int, Tensor]) -> list[Tensor | None]:
        """Returns the gradients of the input and the tensors, given those of some outputs by index."""
        outputs, leaves = self._output_and_leaves()
        roots, wanted = [outputs[at] for at in grads], [x for x in leaves if x.requires_grad]
        found = iter(
            torch.autograd.grad(roots, wanted, [*grads.values()], retain_graph=private.keeps_graph(), allow_unused=True)
        )
        return [next(found) if x.requires_grad else None for x in leaves]

    def release(self) -> None:
        """Drops the call's tensors after the backward, when an optimizer may change the weights."""
        self._tensors, self._graph = (), None
        del self._run, self._source

    def _output_and_leaves(self) -> tuple[Sequence[Tensor], list[Tensor]]:
        if self._graph is None:
            # Only a debugger or the like gets here, since the callers keep nothing but the loss.
            if not hasattr(self, "_run") or self._read_versions() != self._versions:
                raise RuntimeError(
                    "megawatt skipped the padding of this batch, and cannot compute it after the backward or a change "
                    "of the weights; read the logits before either"
                )
            self._on_read()
            x = self._source if isinstance(self._source, Tensor) else self._source.output()
            with private.above_autograd(), torch.inference_mode(False), torch.set_grad_enabled(any(self.needs)):
                pairs = zip((x, *self._tensors), self.needs, strict=True)
                leaves = [each.detach().requires_grad_(wanted) for each, wanted in pairs]
                with self._autocast(), forked_rng(x.device):
                    self._graph = self._run(*leaves), leaves
        return self._graph

    def _read_versions(self) -> list[int]:
        given = (self._source,) if isinstance(self._source, Tensor) else ()
        return list(map(private.version_of, (*given, *self._tensors)))


class FlatResult:
    """One output of a layer for the flat row. Only the tensors that stand for it keep it alive."""

    twin: Tensor  # the padded call's hidden states, in autograd alone

    def __init__(self, flat: Tensor, layout: FlatLayout, padded: PaddedCall, index: int) -> None:
        self.flat, self.layout, self.padded, self.index = flat, layout, padded, index
        self.is_kept = layout.is_kept.flatten() if flat.ndim == 2 else layout.is_kept
        self.shape = *self.is_kept.shape, flat.shape[-1]

    def at_kept(self) -> Tensor:
        return self.layout.unflatten(self.flat.detach())

    def everywhere(self) -> Tensor:
        return torch.where(self.is_kept[..., None], self.at_kept(), self.padded.output(self.index))


class FlatHidden(Deferred):
    """Deferred hidden states [batch, length, width], or router logits [batch * length, experts].

    They can be sliced, cast, and indexed at kept positions.
    """

    result: FlatResult
    steps: tuple[tuple[Any, _Step], ...] = ()  # from the result to this, each with its op
    viewed: "FlatHidden | None" = None

    @property
    def is_unread(self) -> bool:
        return self._value is None and (self.viewed is None or self.viewed.is_unread)

    @property
    def is_the_result(self) -> bool:
        """Returns whether this is the layer's unread result, or an alias of it, as a slice of all its tokens is."""
        return self.is_unread and all(op is aten.alias.default for op, _ in self.steps)

    def compute(self) -> Tensor:
        if self.viewed is not None:
            return self.steps[-1][1](self.viewed.value())
        return self._after_steps(self.result.everywhere())

    def value_at(self, is_read: Tensor | None) -> Tensor:
        """Returns values that are right at least where `is_read`, which has one value for each token, is true."""
        if is_read is not None and self.is_unread:
            slices = (step for op, step in self.steps if op is aten.slice.Tensor)
            is_kept = functools.reduce(lambda x, step: step(x), slices, self.result.is_kept)
            if is_read.shape == is_kept.shape and not (is_read.to(is_kept.device) > is_kept).any():
                return self._after_steps(self.result.at_kept())
        return self.value()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, *rest = args
        if type(first) is cls and first.is_unread:
            kwargs = kwargs or {}
            if op is aten.index.Tensor and [getattr(x, "dtype", None) for x in rest[0]] == [torch.bool]:
                return op(first.value_at(rest[0][0]), *rest)
            if first.result.index and (mask := mask_of_the_auxiliary_loss()) is not None:
                return op(first.value_at(mask.flatten() != 0), *rest, **kwargs)
            if op is aten.view.default and op(torch.empty(first.shape, device="meta"), *rest).shape == first.shape:
                op, rest = aten.alias.default, []
            is_view = op in _VIEWS and (
                op is not aten.slice.Tensor or rest[:1] in [[axis] for axis in range(first.ndim - 1)]
            )
            is_copy = op in (aten.clone.default, aten._to_copy.default)
            if is_view or (is_copy and kwargs.get("device") in (None, first.device)):
                return first._then(op, rest, {name: x for name, x in kwargs.items() if name != "device"}, is_view)
        return super().__torch_dispatch__(op, types, args, kwargs)

    def _then(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], is_view: bool) -> "FlatHidden":
        def step(x: Tensor) -> Tensor:
            return op(x, *args, **kwargs)  # type: ignore[no-any-return]

        like = self._after_steps(torch.empty(self.result.shape, dtype=self.result.flat.dtype, device="meta"))
        like = step(like)
        made = private.wrapper_subclass(
            FlatHidden, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=self.device
        )
        made.result, made.steps, made.viewed = self.result, (*self.steps, (op, step)), self if is_view else None
        return made

    def _after_steps(self, x: Tensor) -> Tensor:
        return functools.reduce(lambda x, step: step[1](x), self.steps, x)


class _Unflatten(torch.autograd.Function):
    """Returns the twin and the deferred outputs, given the flat ones, the twin before, and the call's other tensors."""

    @staticmethod
    def forward(ctx: Any, results: Sequence[FlatResult], *_: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        first, outputs = results[0], [FlatHidden.shell(x.shape, x.flat.dtype, x.flat.device) for x in results]
        ctx.layout, ctx.padded, ctx.indices = first.layout, first.padded, [result.index for result in results]
        for output, result in zip(outputs, results, strict=True):
            output.result = result
        ctx.mark_non_differentiable(*(x for x in outputs[1:] if not x.result.flat.requires_grad))
        return Deferred.shell(first.shape, first.flat.dtype, first.flat.device), *outputs

    @staticmethod
    def backward(ctx: Any, twin_grad: Tensor | None, *grads: Tensor | None) -> Any:
        layout, padded = ctx.layout, ctx.padded
        if padded is None:
            raise RuntimeError("Trying to backward through the graph a second time; specify retain_graph=True")
        flat_grads = [None if grad is None else layout.gather_gradient(grad) for grad in grads]
        dropped = {} if twin_grad is None else {0: twin_grad}
        for at, grad in zip(ctx.indices, grads, strict=True):
            # Router logits whose padding was not read have no gradient there, and looking would wait for the GPU.
            if grad is not None and (at == 0 or padded.has_run):
                is_kept = layout.is_kept.view(grad.shape[:-1])
                if (grad.any(-1) > is_kept).any():
                    dropped[at] = grad.masked_fill(is_kept[..., None], 0) + dropped.get(at, 0)
        found = padded.gradients(dropped) if dropped and any(padded.needs) else [None] * len(padded.needs)
        if not private.keeps_graph():
            padded.release()
            ctx.layout = ctx.padded = None
        return None, *flat_grads, *found


_unflatten = private.bare_apply(_Unflatten)


def deferred_outputs(results: Sequence[FlatResult], x: Tensor, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Returns the hidden states and any router logits of a call. `x` is the padded call's input, or its twin."""
    if torch.is_grad_enabled():
        results[0].padded.needs = [each.requires_grad for each in (x, *tensors)]
    outputs: tuple[Tensor, ...] = _unflatten(results, *(result.flat for result in results), x, *tensors)
    results[0].twin = outputs[0]
    return outputs[1:]


class _Plain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: FlatHidden, is_read: Tensor | None) -> Tensor:
        return x.value_at(is_read).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def plain(x: Any, is_read: Tensor | None = None) -> Any:
    """Returns hidden states as a tensor that kernels can take, and anything else as it is."""
    return _Plain.apply(x, is_read) if type(x) is FlatHidden else x  # type: ignore[no-untyped-call]


def like_plain(x: Any) -> Any:
    """Returns an empty plain tensor in the place of hidden states, for checks of their dtype, device and width."""
    return torch.empty(0, x.shape[-1], dtype=x.dtype, device=x.device) if type(x) is FlatHidden else x
