"""The logits that a fused loss does not build, and their gradient, for code that turns out to want them.

Both take part in autograd as stock's do. If nothing reads either, the loss's own kernels give the head's gradients.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from megawatt import ops
from megawatt.ops.loss.op import without_ignored
from megawatt.ops.precision import matmul_dtype
from megawatt.patch.deferred import Deferred
from megawatt.patch.flat.hidden import FlatHidden, plain
from megawatt.patch.integrations.hooks import is_sharding
from megawatt.runtime import private
from megawatt.runtime.autograd import needs_gradient
from megawatt.runtime.replay.aten import tensors_in

Operands = Sequence[Any]  # the head's input, its weight, and its bias or None
_TensorMetadata = tuple[torch.Size, torch.dtype, torch.device]
_GRADIENT_READERS = ("backward", "grad", "register_hook", "retain_grad")


class Formula(NamedTuple):
    """The recipe for the logits: a GEMM of the operands in `dtype`, and then the model's own scaling and capping."""

    dtype: torch.dtype
    steps: tuple[tuple[str, Any], ...] = ()  # each a method of a tensor, and its argument

    def __call__(self, operands: Operands) -> Tensor:
        with torch.autocast(operands[0].device.type, enabled=False):
            return _after(F.linear(*(None if x is None else x.to(self.dtype) for x in operands)), self.steps)  # type: ignore[arg-type]

    def scale_and_cap(self) -> tuple[float, float | None] | None:
        """Returns (scale, cap) if the steps come to cap * tanh(scale * x / cap), or to scale * x with no cap."""
        inner, outer = 1.0, None
        for name, argument in self.steps:
            factor = argument if name == "mul" else 1 / argument if name == "div" else 1.0
            if name == "tanh" and outer is not None:
                return None
            inner, outer = (
                (inner * factor, 1.0 if name == "tanh" else None) if outer is None else (inner, outer * factor)
            )
        scale = inner * (outer or 1.0)
        return None if outer is not None and outer < 0 else (1.0 if abs(scale - 1) < 1e-12 else scale, outer)


class Head:
    """One call of a head. `kept` is what its logits are computed from."""

    def __init__(self, operands: Operands, dtype: torch.dtype, on_read: Callable[[], None] | None = None) -> None:
        self.operands = self.kept = operands
        self.dtype, self.on_read = dtype, on_read
        self.has_graph = needs_gradient(*operands)
        self.for_gradient: list[Operands] = []  # gets `kept` once the caller may read the logits' gradient

    def keep_copies(self) -> None:
        """Lets the logits outlive an update of the weight, which leaves no trace if a fused optimizer makes it."""
        hidden, *parameters = self.operands
        self.kept = hidden, *(None if x is None else x.detach().to(self.dtype, copy=True) for x in parameters)

    def logits(self) -> Tensor:
        logits: Tensor = _Logits.apply(self, Formula(self.dtype), *self.operands)  # type: ignore[no-untyped-call]
        return logits


class DeferredLogits(Deferred):
    head: Head
    formula: Formula
    shared: list[Tensor]  # the values, once this or an alias has computed them
    is_direct = False  # its gradient goes straight to the head, or to logits whose gradient does

    @classmethod
    def of(cls, head: Head, formula: Formula, shared: list[Tensor]) -> "DeferredLogits":
        hidden, weight, _ = head.operands
        dtype = next((dtype for name, dtype in reversed(formula.steps) if name == "to"), formula.dtype)
        logits = cls.shell((*hidden.shape[:-1], len(weight)), dtype, hidden.device)
        logits.head, logits.formula, logits.shared = head, formula, shared
        return logits

    @property
    def is_unread(self) -> bool:
        return not self.shared

    def compute(self) -> Tensor:
        if self.is_unread:
            with torch.no_grad():
                self.shared.append(self.formula(self.head.kept))
            if self.head.on_read is not None:
                self.head.on_read()
        if not self.head.has_graph:  # so nothing will need the copy of the weight again
            with torch.no_grad():
                self.head = Head(self.head.operands, self.head.dtype)
        return self.shared[0]

    def converted(self, dtype: torch.dtype, device: torch.device, alias: bool) -> Deferred | None:
        if not self.is_unread or device != self.device or not dtype.is_floating_point:
            return None
        return (
            self.of(self.head, self.formula, self.shared) if alias else self.of(self.head, self._then("to", dtype), [])
        )

    def detach(self) -> Tensor:
        """Returns real values: detached logits are meant to be kept, and lazy ones would keep a copy of the weight."""
        return self.value().detach()

    data = property(detach, Tensor.data.__set__)  # type: ignore[attr-defined]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, (first, *rest) = getattr(function, "__name__", None), args or [None]
        with private.no_subclass_functions():
            if name in _GRADIENT_READERS and not any(map(is_sharding, rest)):
                for x in tensors_in((args, kwargs)):
                    if type(x) is cls:
                        x.head.for_gradient[:] = [x.head.kept]
            if type(first) is cls and first.is_direct and first.is_unread and not kwargs:
                if name in ("mul", "div") and len(rest) == 1 and type(rest[0]) in (int, float) and rest[0]:
                    return first._followed_by(name, rest[0])
                if name == "tanh" or (name == "float" and first.dtype != torch.float32):
                    return first._followed_by(*(("tanh", None) if name == "tanh" else ("to", torch.float32)))
            return function(*args, **kwargs or {})

    def _then(self, name: str, argument: Any) -> Formula:
        return self.formula._replace(steps=(*self.formula.steps, (name, argument)))

    def _followed_by(self, name: str, argument: Any) -> Tensor:
        logits: Tensor = _Logits.apply(self.head, self._then(name, argument), self)  # type: ignore[no-untyped-call]
        return logits


class _Gradient(Deferred):
    """The loss's gradient by the logits after `num_steps` of the formula. `of_operands` skips it for the head's."""

    num_steps: int
    after_steps: Callable[[int], Tensor]
    of_operands: Callable[[], Operands]

    @classmethod
    def of(
        cls,
        like: _TensorMetadata,
        num_steps: int,
        after_steps: Callable[[int], Tensor],
        of_operands: Callable[[], Operands],
    ) -> "_Gradient":
        gradient = cls.shell(*like)
        gradient.num_steps, gradient.after_steps, gradient.of_operands = num_steps, after_steps, of_operands
        return gradient

    def compute(self) -> Tensor:
        return self.after_steps(self.num_steps)


class _Logits(torch.autograd.Function):
    """The autograd node of the head's GEMM, given the operands, or of the formula's last step, given logits."""

    @staticmethod
    def forward(ctx: Any, head: Head, formula: Formula, *inputs: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*head.operands)
        ctx.formula, ctx.like = formula, _like(inputs[0])
        logits = DeferredLogits.of(head, formula, [])
        logits.is_direct = True
        return logits

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        (dtype, steps), needs = ctx.formula, ctx.needs_input_grad[2:]
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        if type(grad) is _Gradient and grad._value is None:
            earlier = [_Gradient.of(ctx.like, len(steps) - 1, grad.after_steps, grad.of_operands)] if steps else []
            return None, None, *(earlier or grad.of_operands())
        if steps:
            name, argument = steps[-1]
            if name == "tanh":
                return None, None, grad * (1 - ctx.formula(ctx.saved_tensors).square())
            _, input_dtype, _ = ctx.like
            return None, None, grad.to(input_dtype) if name == "to" else getattr(grad, name)(argument)
        hidden, weight, _ = ctx.saved_tensors
        rows = grad.reshape(-1, len(weight))
        dhidden = grad @ weight.to(dtype) if needs[0] else None
        dweight = rows.t() @ hidden.reshape(len(rows), -1).to(dtype) if needs[1] else None
        return None, None, dhidden, dweight, rows.sum(0) if needs[2] else None


class _Loss(torch.autograd.Function):
    """The autograd node that attaches a fused loss to the logits, so that their hooks take part in its backward."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: DeferredLogits,
        fused: tuple[Tensor, Sequence[GradientEdge | None]],
        targets: Tensor,
        ignore_index: int,
    ) -> Tensor:
        ctx.save_for_backward(targets, *logits.head.operands)
        ctx.fused, ctx.for_gradient = fused, logits.head.for_gradient
        ctx.formula, ctx.ignore_index, ctx.like = logits.formula, ignore_index, _like(logits)
        total, _ = fused
        return total.detach().clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        (targets, *operands), (dtype, steps), (total, edges) = ctx.saved_tensors, ctx.formula, ctx.fused
        if ctx.for_gradient and not torch.is_grad_enabled():  # it may first be read after the optimizer's step
            operands = ctx.for_gradient[0]
        if not private.keeps_graph():  # a loss that is kept must not keep the head's gradient, if nothing takes that
            ctx.fused = ctx.for_gradient = None
        differentiate = functools.partial(
            torch.autograd.grad, grad_outputs=upstream, create_graph=torch.is_grad_enabled()
        )

        def after_steps(num_steps: int) -> Tensor:
            with torch.enable_grad(), private.above_autograd():
                logits = Formula(dtype, steps[:num_steps])(operands).requires_grad_()
                rows = _after(logits, steps[num_steps:]).float().flatten(0, -2)
                loss = F.cross_entropy(rows, targets.flatten(), ignore_index=ctx.ignore_index, reduction="sum")
                return differentiate(loss, logits)[0]

        def of_operands() -> Operands:
            found = iter(differentiate(total, list(filter(None, edges)), retain_graph=private.keeps_graph()))
            return [edge and next(found) for edge in edges]

        return _Gradient.of(ctx.like, len(steps), after_steps, of_operands), None, None, None


def summed_loss(
    logits: DeferredLogits, targets: Tensor, ignore_index: int, live: int | None, expects_backward: bool = True
) -> Tensor | None:
    """Returns the cross entropy of logits that are still unread, or None. `live` targets are not ignored."""
    is_fusable = logits.is_direct and logits.is_unread and matmul_dtype(logits.head.operands[0]) == logits.head.dtype
    if not is_fusable or (shaping := logits.formula.scale_and_cap()) is None:
        return None
    # Views, at which the gradients stop: a tied weight also lies behind the head's input.
    operands: Operands = [None if each is None else each.view_as(each) for each in logits.head.operands]
    x, weight, bias = operands
    x = plain(x, targets != ignore_index) if type(x) is FlatHidden else x
    scale, softcap = shaping
    rows, labels = (x, targets) if live is None else without_ignored(x, targets, ignore_index, live)
    options: dict[str, Any] = {"bias": bias, "logit_scale": scale, "softcap": softcap, "ignore_index": ignore_index}
    if expects_backward or not logits.head.has_graph:
        total = ops.linear_cross_entropy(rows, weight, labels, reduction="sum", **options)
    else:  # a sum would compute its gradients at once
        total = ops.linear_cross_entropy(rows, weight, labels, reduction="none", **options).sum()
    if not total.requires_grad:
        return total
    edges = [get_gradient_edge(each) if each is not None and each.requires_grad else None for each in operands]
    loss: Tensor = _Loss.apply(logits, (total, edges), targets, ignore_index)  # type: ignore[no-untyped-call]
    return loss


def _after(logits: Tensor, steps: Sequence[tuple[str, Any]]) -> Tensor:
    for name, argument in steps:
        logits = getattr(logits, name)(*(() if argument is None else (argument,)))
    return logits


def _like(x: Tensor) -> _TensorMetadata:
    return x.shape, x.dtype, x.device
