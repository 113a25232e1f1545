"""The logits that a fused loss does not build, for code that turns out to want them. They join autograd as usual."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.patch.deferred import Deferred
from megawatt.patch.integrations.hooks import is_sharding
from megawatt.patch.logit_formula import RESHAPES, VIEWS, Formula, Operands, after, aten
from megawatt.patch.logit_loss import DeferredGradient, as_fused_loss, metadata_of
from megawatt.runtime import private
from megawatt.runtime.autograd import needs_gradient
from megawatt.runtime.backend_log import BackendLog
from megawatt.runtime.replay.aten import tensors_in

_GRADIENT_READERS = ("backward", "grad", "register_hook", "retain_grad")


class Head:
    """One call of a head. `kept` is what its logits are computed from."""

    # Given one, nothing else can write into the operands, and any cross entropy of the logits is fused and logged here.
    backend_log: BackendLog | None = None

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
    def of(cls, head: Head, formula: Formula, shared: list[Tensor], shape: Any, **layout: Any) -> "DeferredLogits":
        dtype = next((dtype for name, dtype in reversed(formula.steps) if name == "to"), formula.dtype)
        private.compile_as_attribute(cls, "plain_view", cls._is_for_compiler)
        logits = cls.shell(shape, dtype, head.operands[0].device, **layout)
        logits.head, logits.formula, logits.shared = head, formula, shared
        return logits

    @property
    def is_unread(self) -> bool:
        return not self.shared

    def _is_for_compiler(self) -> bool:
        """Returns False where a graph break is better: a library's model has its loss, and its logits are passed on."""
        return self.head.backend_log is not None or private.compiles_one_graph()

    @property
    @private.never_compiled
    def plain_view(self) -> Tensor:
        """The values, for a compiled function. They are a view to autograd too, so a write to either shows in both."""
        self.value()
        with torch.enable_grad(), private.no_subclass_functions():
            view: Tensor = aten.alias.default(self)
        return view

    def compute(self) -> Tensor:
        base = self.formula.before_views()
        if self.is_unread:
            with torch.no_grad():
                self.shared.append(base(self.head.kept))
            if self.head.on_read is not None:
                self.head.on_read()
        if not self.head.has_graph:  # so nothing will need the copy of the weight again
            with torch.no_grad():
                self.head = Head(self.head.operands, self.head.dtype)
        return after(self.shared[0], self.formula.steps[len(base.steps) :])

    def converted(self, dtype: torch.dtype, device: torch.device, alias: bool) -> Deferred | None:
        if not self.is_unread or device != self.device or not dtype.is_floating_point:
            return None
        if alias:
            layout = {"strides": self.stride(), "storage_offset": self.storage_offset()}
            return self.of(self.head, self.formula, self.shared, self.shape, **layout)
        return self.of(self.head, self.formula.then("to", dtype), [], self.shape) if self._keeps_row_order() else None

    def without_values(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Deferred | None:
        if self.head.backend_log is None or not self.is_unread:
            return None
        if op is aten.clone.default and kwargs.get("memory_format") is torch.contiguous_format:
            result = self.of(self.head, self.formula.then("contiguous", None), [], self.shape)
        elif op in VIEWS and not kwargs:
            view = op(self._on_meta(), *args)
            formula = self.formula.then(op, (tuple(view.shape),) if op in RESHAPES else tuple(args))
            layout = {"strides": view.stride(), "storage_offset": self.storage_offset() + view.storage_offset()}
            result = self.of(self.head, formula, self.shared, view.shape, **layout)
        else:
            return None
        result.is_direct = self.is_direct
        return result

    def _on_meta(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride(), device="meta")

    def _keeps_row_order(self) -> bool:
        """Returns whether the result of an elementwise op on these logits is contiguous."""
        return self.is_contiguous() or torch.empty_like(self._on_meta()).is_contiguous()

    def detach(self) -> Tensor:
        """Returns real values: detached logits are meant to be kept, and lazy ones would keep a copy of the weight."""
        return self.value().detach()

    data = property(detach, Tensor.data.__set__)  # type: ignore[attr-defined]

    @classmethod
    @private.never_compiled
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, (first, *rest) = getattr(function, "__name__", None), args or [None]
        with private.no_subclass_functions():
            if name in _GRADIENT_READERS and not any(map(is_sharding, rest)):
                for x in tensors_in((args, kwargs)):
                    if type(x) is cls:
                        x.head.for_gradient[:] = [x.head.kept]
            is_lazy = type(first) is cls and first.is_direct and first.is_unread
            if is_lazy and function is F.cross_entropy and (loss := as_fused_loss(*args, **kwargs or {})) is not None:
                return loss
            if is_lazy and not kwargs and first._keeps_row_order():
                name = "float" if name == "to" and len(rest) == 1 and rest[0] is torch.float32 else name
                if name in ("mul", "div") and len(rest) == 1 and type(rest[0]) in (int, float) and rest[0]:
                    return first._followed_by(name, rest[0])
                if name == "tanh" or (name == "float" and first.dtype != torch.float32):
                    return first._followed_by(*(("tanh", None) if name == "tanh" else ("to", torch.float32)))
            return function(*args, **kwargs or {})

    def _followed_by(self, name: str, argument: Any) -> Tensor:
        logits: Tensor = _Logits.apply(self.head, self.formula.then(name, argument), self)  # type: ignore[no-untyped-call]
        return logits


class _Logits(torch.autograd.Function):
    """The autograd node of the head's GEMM, given the operands, or of the formula's last step, given logits."""

    @staticmethod
    def forward(ctx: Any, head: Head, formula: Formula, *inputs: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*head.operands)
        ctx.formula, ctx.like = formula, metadata_of(inputs[0])
        shape = inputs[0].shape if formula.steps else (*inputs[0].shape[:-1], len(inputs[1]))
        logits = DeferredLogits.of(head, formula, [], shape)
        logits.is_direct = True
        return logits

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        (dtype, steps), needs = ctx.formula, ctx.needs_input_grad[2:]
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        if type(grad) is DeferredGradient and grad._value is None:
            if not steps:
                return None, None, *grad.of_operands()
            make = functools.partial(grad.after_steps, len(steps) - 1)
            return None, None, DeferredGradient.of(ctx.like, make, grad.after_steps, grad.of_operands)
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
