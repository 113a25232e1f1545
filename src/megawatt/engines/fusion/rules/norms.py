"""LayerNorm and RMSNorm, and the gate, sum, scale and shift around an adaptive one."""

from typing import Any

import torch
from torch import Tensor

from megawatt.engines.fusion.program import Step, Value
from megawatt.engines.fusion.sheet import Chain, Sheet, is_float
from megawatt.ops.norm.op import NormOptions, modulated_norm, norm
from megawatt.runtime.backends import forced_backend


def alone(sheet: Sheet, step: Step) -> None:
    if (parts := _parts(step)) is not None:
        sheet.fuse([step], _run_norm, parts[0], None, *parts[1:], outputs=[step.out])


def with_sum_and_modulation(sheet: Sheet, step: Step) -> None:
    if (parts := _parts(step)) is None:
        return
    (total, weight, bias, options), chain = parts, Chain(sheet, step)
    x, residual, add = total, None, total.step
    if add in sheet.places and add.name == "add" and not add.kwargs and all(_is_like(a, total) for a in add.args):
        x, residual = sorted(add.args, key=lambda term: sheet.maker(term, "mul") is None)
        chain.steps.append(add)
    plain = list(chain.steps), x

    def by_sample(other: Any) -> bool:
        return is_float(other, total) and other.ndim == 3 and other.shape[1:] == (1, total.shape[-1])

    gate, product = None, sheet.maker(x, "mul") if residual is not None else None
    for main, other in (product.args, product.args[::-1]) if product is not None and not product.kwargs else ():
        if gate is None and _is_like(main, total) and by_sample(other):
            x, gate = main, other
            chain.steps.append(product)  # type: ignore[arg-type]
    scale = chain.operand("mul", by_sample)
    shift = None if scale is None else chain.operand("add", by_sample)
    forced = {forced_backend("layer_norm"), forced_backend("add_layer_norm")} - {None, "triton"}
    sums = [] if residual is None else [total]
    if (shift or (gate and not scale)) and not (chain.end.requires_grad or forced):
        options = options._replace(dtype=chain.end.dtype)
        offset, growth = 0.0, sheet.maker(scale, "add")
        if growth is not None and not growth.kwargs and growth.args[1:] == (1,) and growth.args[0].dtype == scale.dtype:
            scale, offset = growth.args[0], 1.0
            chain.steps.append(growth)
        arguments = x, residual, weight, bias, options, gate, scale, shift, offset
        sheet.fuse(chain.steps, _run_modulated, *arguments, outputs=[chain.end, *sums])
    elif residual is not None:
        sheet.fuse(plain[0], _run_norm, plain[1], residual, weight, bias, options, outputs=[step.out, total])


def product_and_sum(sheet: Sheet, step: Step) -> None:
    """A gate and its residual, or a scale and its shift, that no norm has taken."""
    chain = Chain(sheet, step)

    def fits(other: Any) -> bool:
        return is_float(other, step.out) and other.dtype == step.out.dtype

    # Autocast would widen it.
    plain = len(step.args) == 2 and all(map(fits, step.args)) and not torch._C._is_any_autocast_enabled()
    if plain and (term := chain.operand("add", fits)) is not None:
        sheet.fuse(chain.steps, torch.addcmul, term, *step.args, outputs=[chain.end])


def _parts(step: Step) -> tuple[Any, Any, Any, NormOptions] | None:
    center = step.name == "layer_norm"
    if center:
        x, shape, weight, bias, eps = step.bound(input=None, normalized_shape=None, weight=None, bias=None, eps=1e-5)
    else:
        (x, shape, weight, eps), bias = step.bound(input=None, normalized_shape=None, weight=None, eps=None), None
    if eps is None or not (isinstance(shape, int) or len(shape) == 1):
        return None
    return x, weight, bias, NormOptions(center, eps, step.out.dtype, x.dtype)


def _is_like(other: Any, total: Value) -> bool:
    return is_float(other, total) and other.shape == total.shape


def _run_norm(x: Tensor, residual: Tensor | None, weight: Any, bias: Any, options: NormOptions) -> Any:
    return norm(x, residual, weight, bias, center=options.center, eps=options.eps, dtype=options.dtype, remade=True)


def _run_modulated(x: Tensor, *rest: Any) -> Any:
    vectors = (None if each is None else each[:, 0].expand(len(x), -1) for each in rest[4:7])
    return modulated_norm(x, *rest[:4], *vectors, rest[7])
