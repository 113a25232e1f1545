"""The cross entropy of deferred logits, and its gradient by them, which is deferred too.

If nothing reads that gradient, the loss's own kernels give the head's gradients.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from megawatt import ops
from megawatt.ops.loss.op import without_ignored
from megawatt.ops.precision import matmul_dtype
from megawatt.patch.deferred import Deferred
from megawatt.patch.flat.hidden import FlatHidden, plain
from megawatt.patch.logit_formula import VIEWS, Formula, Operands, after, aten
from megawatt.runtime import private
from megawatt.runtime.modes import checkpointing, is_transformed

if TYPE_CHECKING:
    from megawatt.patch.logits import DeferredLogits

_TensorMetadata = tuple[torch.Size, torch.dtype, torch.device]
_VIEW_BACKWARDS = (*VIEWS, aten.slice_backward.default, aten.select_backward.default)


class DeferredGradient(Deferred):
    """The loss's gradient by the logits after some steps of the formula. `of_operands` skips it for the head's."""

    make: Callable[[], Tensor]
    after_steps: Callable[[int], Tensor]
    of_operands: Callable[[], Operands]

    @classmethod
    def of(
        cls,
        like: _TensorMetadata,
        make: Callable[[], Tensor],
        after_steps: Callable[[int], Tensor],
        of_operands: Callable[[], Operands],
    ) -> "DeferredGradient":
        gradient = cls.shell(*like)
        gradient.make, gradient.after_steps, gradient.of_operands = make, after_steps, of_operands
        return gradient

    def compute(self) -> Tensor:
        return self.make().contiguous()

    def without_values(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Deferred | None:
        """Passes through the backward of a view, which autograd runs itself."""
        if op not in _VIEW_BACKWARDS or private.current_autograd_node() is None:
            return None
        like = op(torch.empty(self.shape, device="meta"), *args, **kwargs).shape, self.dtype, self.device
        return self.of(like, lambda: op(self.value(), *args, **kwargs), self.after_steps, self.of_operands)


class _Loss(torch.autograd.Function):
    """The autograd node that attaches a fused loss to the logits, so that their hooks take part in its backward."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: "DeferredLogits",
        fused: tuple[Tensor, Sequence[GradientEdge | None]],
        targets: Tensor,
        of_logits: Callable[[Tensor, Tensor], Tensor],
    ) -> Tensor:
        ctx.save_for_backward(targets, *logits.head.operands)
        ctx.fused, ctx.for_gradient = fused, logits.head.for_gradient
        ctx.formula, ctx.of_logits, ctx.like = logits.formula, of_logits, metadata_of(logits)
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
                return differentiate(ctx.of_logits(after(logits, steps[num_steps:]), targets), logits)[0]

        def of_operands() -> Operands:
            found = iter(differentiate(total, list(filter(None, edges)), retain_graph=private.keeps_graph()))
            return [edge and next(found) for edge in edges]

        make = functools.partial(after_steps, len(steps))
        return DeferredGradient.of(ctx.like, make, after_steps, of_operands), None, None, None


def fused_loss(
    logits: "DeferredLogits",
    targets: Tensor,
    live: int | None = None,
    expects_backward: bool = True,
    class_axis: int = -1,
    **options: Any,
) -> Tensor | None:
    """Returns the fp32 cross entropy of logits that are still unread, or None. `live` targets are not ignored.

    The options are `ignore_index`, `reduction` and `label_smoothing`.
    """
    is_fusable = logits.is_direct and logits.is_unread and matmul_dtype(logits.head.operands[0]) == logits.head.dtype
    if not is_fusable or (shaping := logits.formula.scale_and_cap()) is None:
        return None
    # Views, at which the gradients stop: a tied weight also lies behind the head's input.
    operands: Operands = [None if each is None else each.view_as(each) for each in logits.head.operands]
    if (viewed := logits.formula.viewed(operands, class_axis)) is None:
        return None
    (x, weight, bias), (scale, softcap), ignored = viewed, shaping, options["ignore_index"]
    x = plain(x, targets != ignored) if type(x) is FlatHidden else x
    rows, labels = (x, targets) if live is None else without_ignored(x, targets, ignored, live)
    loss_of = functools.partial(ops.linear_cross_entropy, rows, weight, labels, bias=bias, logit_scale=scale, **options)
    if expects_backward or not logits.head.has_graph:
        total = loss_of(softcap=softcap)
    else:  # a sum would compute its gradients at once
        total = loss_of(softcap=softcap, reduction="none").sum()
    if not total.requires_grad:
        return total
    edges = [get_gradient_edge(each) if each is not None and each.requires_grad else None for each in operands]
    of_logits = functools.partial(_plain_loss, class_axis, options)
    loss: Tensor = _Loss.apply(logits, (total, edges), targets, of_logits)  # type: ignore[no-untyped-call]
    return loss


def _plain_loss(class_axis: int, options: dict[str, Any], logits: Tensor, targets: Tensor) -> Tensor:
    losses = F.cross_entropy(logits.movedim(class_axis, -1).float().flatten(0, -2), targets.flatten(), **options)
    return losses.view(targets.shape) if losses.ndim else losses


def as_fused_loss(logits: "DeferredLogits", target: Any, **options: Any) -> Tensor | None:
    """Returns what F.cross_entropy would, or None if it must run itself. It names all but its first two arguments."""
    known = {name: options.pop(name) for name in ("ignore_index", "reduction", "label_smoothing")}
    log, tokens = logits.head.backend_log, (*logits.shape[:1], *logits.shape[2:])
    fits = type(target) is Tensor and metadata_of(target) == (tokens, torch.int64, logits.device)
    is_plain = known["reduction"] in ("mean", "sum", "none") and 0 <= known["label_smoothing"] <= 1
    if log is None or not (fits and is_plain and logits.ndim > 1) or any(x is not None for x in options.values()):
        return None
    if is_transformed() or checkpointing():  # whose recomputation may find the logits read
        return None
    with log:
        loss = fused_loss(logits, target, class_axis=1, **known)
    return loss if loss is None or torch.is_autocast_enabled(logits.device.type) else loss.to(logits.dtype)


def metadata_of(x: Tensor) -> _TensorMetadata:
    return x.shape, x.dtype, x.device
