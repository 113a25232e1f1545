"""The logits that a fused loss did not build, for code that turns out to want them."""

import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.patch.deferred import Deferred

_REMEDY = 'Read them earlier, or call megawatt.optimize(model, skip="loss") to have them built as before.'


class Shaping(NamedTuple):
    """What a model does to its head's output: times `scale`, then softcap * tanh(. / softcap)."""

    scale: float = 1.0
    softcap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap


@dataclass
class Recipe:
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    shaping: Shaping
    dtype: torch.dtype  # of the product
    fingerprint: Tensor
    logits: Tensor | None = None

    def apply(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            bias = None if bias is None else bias.to(self.dtype)
            return self.shaping(F.linear(hidden.to(self.dtype), weight.to(self.dtype), bias))

    def result(self) -> Tensor:
        if self.logits is None:
            if self.weight.untyped_storage().size() == 0:
                raise RuntimeError(f"The logits were not built, and the head's weight is now sharded. {_REMEDY}")
            now = fingerprint_of(self.weight, self.bias)
            if not torch.equal(now.view(torch.int32), self.fingerprint.to(now.device).view(torch.int32)):
                raise RuntimeError(f"The logits were not built, and the head's weight has since changed. {_REMEDY}")
            with torch.no_grad():
                self.logits = self.apply(self.hidden, self.weight, self.bias)
        return self.logits


def _row_sums(weight: Tensor) -> Tensor:
    return weight.sum(1, dtype=torch.float32)


# A compiler would add in another order, and a fingerprint must repeat bit for bit.
_opaque_row_sums = torch.library.custom_op("megawatt::row_sums", _row_sums, mutates_args=())
_opaque_row_sums.register_fake(_row_sums)


def fingerprint_of(weight: Tensor, bias: Tensor | None) -> Tensor:
    """Fused optimizers and writes through .data leave a tensor's version alone, so look at the values."""
    sums: Tensor = (_opaque_row_sums if torch.compiler.is_compiling() else _row_sums)(weight.detach())
    return sums if bias is None else torch.cat((sums, bias.detach().float()))


class DeferredLogits(Deferred):
    recipe: Recipe

    @classmethod
    def of(cls, recipe: Recipe, dtype: torch.dtype) -> "DeferredLogits":
        logits = cls.shell((*recipe.hidden.shape[:-1], recipe.weight.shape[0]), dtype, recipe.hidden.device)
        logits.recipe = recipe
        return logits

    def compute(self) -> Tensor:
        return self.recipe.result().to(self.dtype)

    def converted(self, dtype: torch.dtype, device: torch.device, alias: bool) -> Deferred | None:
        if self.recipe.logits is not None or device != self.device:
            return None
        if alias:
            return self.of(self.recipe, dtype)
        # Only a widening: casts in a row would otherwise skip a rounding.
        exact = dtype == self.dtype or (dtype == torch.float32 and self.dtype.itemsize == 2)
        return self.of(copy.copy(self.recipe), dtype) if exact else None

    def detach(self) -> Tensor:
        """People detach logits to keep them past the optimizer's step."""
        return self.value().detach()


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, recipe: Recipe, dtype: torch.dtype
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight, bias)
        ctx.recipe = recipe
        return DeferredLogits.of(recipe, dtype)

    @staticmethod
    def backward(ctx: Any, dlogits: Tensor | None) -> tuple[Tensor | None, ...]:
        if dlogits is None:
            return (None,) * 5
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views, so that the gradient stops here: a tied weight also lies behind `hidden`.
            inputs = [None if x is None else x.view_as(x) for x in ctx.saved_tensors]
            logits = ctx.recipe.apply(*inputs).to(dlogits.dtype)
        wanted = [x for x, needed in zip(inputs, ctx.needs_input_grad, strict=False) if needed and x is not None]
        grads = iter(torch.autograd.grad(logits, wanted, dlogits, create_graph=create_graph))
        return tuple(next(grads) if needed else None for needed in ctx.needs_input_grad)


def deferred_logits(recipe: Recipe, dtype: torch.dtype) -> Tensor:
    inputs = recipe.hidden, recipe.weight, recipe.bias
    recipe.hidden = recipe.hidden.detach()
    logits: Tensor = _Differentiable.apply(*inputs, recipe, dtype)  # type: ignore[no-untyped-call]
    return logits
