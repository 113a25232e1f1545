"""Linear layers that read one tensor, as q, k and v do.

Autograd would write a gradient for each and then add them up. Here each layer hands the tensor on to the next, so
that in the backward each product adds into the gradient that the later ones made.
"""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megawatt.ops.precision import for_product, product_dtype
from megawatt.patch.base import ForwardPatch, has_own_forward, is_plain, patch_of
from megawatt.runtime.autograd import needs_gradient


class _Chain(threading.local):
    open = False
    source: Tensor | None = None  # what the last layer was given
    handed_on: Tensor | None = None
    version = 0


_chain = _Chain()


@contextlib.contextmanager
def sharing_inputs() -> Iterator[None]:
    """A chain must not outlive its forward, whose graph the backward frees."""
    was_open, _chain.open, _chain.source = _chain.open, True, None
    try:
        yield
    finally:
        _chain.open, _chain.source, _chain.handed_on = was_open, None, None


class _LinearHandingOn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.shape = x.shape
        # Not a view, so that the model may write into it.
        return F.linear(x, weight, bias).detach(), x

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dx: Tensor | None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return dx, None, None
        x, weight = ctx.saved_tensors
        dy = dy.flatten(0, -2)
        with torch.autocast(dy.device.type, enabled=False):
            if dx is None:
                dx = dy @ weight
            else:  # the next layer's backward made it, and nothing else has seen it
                dx = (torch.addmm if torch.is_grad_enabled() else Tensor.addmm_)(dx.flatten(0, -2), dy, weight)
            dweight = dy.t() @ x.flatten(0, -2) if ctx.needs_input_grad[1] else None
        return dx.view(ctx.shape), dweight, dy.sum(0) if ctx.needs_input_grad[2] else None


class ProjectionPatch(ForwardPatch):
    pattern = "projection"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x: Any = args[0] if len(args) == 1 else None
        weight, bias = self.module.weight, self.module.bias
        if not (is_plain(x) and is_plain(weight) and needs_gradient(x)) or x.ndim < 2 or product_dtype(x) != x.dtype:
            return self.stock(*args, **kwargs)
        # Outside a chain too, so that checkpointing this layer's parent alone recomputes the same saved tensors.
        link = _chain.handed_on if x._version == _chain.version and x is _chain.source else x
        y, handed_on = _LinearHandingOn.apply(link, for_product(weight), for_product(bias))  # type: ignore[no-untyped-call]
        if _chain.open:
            _chain.source, _chain.version, _chain.handed_on = x, x._version, handed_on
        return y


def projections_of(module: nn.Module) -> list[nn.Module]:
    """The plain Linear children that may read one tensor: three or more of one input width."""
    layers = [child for child in module.children() if type(child) is nn.Linear and not has_own_forward(child)]
    widths = Counter(layer.in_features for layer in layers)
    return [layer for layer in layers if widths[layer.in_features] >= 3 and patch_of(layer, "projection") is None]
