"""Compares the optimized model with the stock one, on the user's own batch."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megawatt.measure.accuracy import GRADIENT_FACTOR, OUTPUT_FACTOR, Error, check_accuracy, rounding_floor
from megawatt.ops.precision import matmul_dtype
from megawatt.patch import floor
from megawatt.patch.base import patch_of
from megawatt.patch.integrations.sharding import has_shapeless_weights
from megawatt.patch.integrations.transformers.experts_switch import experts_one_by_one
from megawatt.patch.integrations.transformers.recurrent.packing import documents_one_by_one
from megawatt.patch.optimize import optimize, patches_of, restore, suspended
from megawatt.runtime.private import pytree

Named = dict[str, Tensor | None]

# transformers casts norms and losses to fp32 whatever it is given, so a run in float64 is only so exact.
_FP32_SLACK = 16


class _RunResults(NamedTuple):
    outputs: Named
    gradients: Named


@dataclass(frozen=True, repr=False)
class Verification:
    outputs: dict[str, Error]
    gradients: dict[str, Error]

    @property
    def ok(self) -> bool:
        return all(error.ok for error in (*self.outputs.values(), *self.gradients.values()))

    def __repr__(self) -> str:
        worst = sorted(self.gradients.values(), key=lambda error: -error.used)[:5]
        rows = [(error.name, error) for error in self.outputs.values()]
        rows += [(f"gradient of {error.name}", error) for error in worst]
        width = max((len(name) for name, _ in rows), default=0)
        verdict = "ok" if self.ok else "NOT OK"
        return "\n".join(
            [
                f"{verdict}: {len(self.outputs)} outputs and {len(self.gradients)} gradients, against higher precision",
                f"  {'relative error':<{width}}  optimized      stock",
                *(
                    f"  {name:<{width}}  {e.ours:9.2e}  {e.baseline:9.2e}{'' if e.ok else '  too large'}"
                    for name, e in rows
                ),
            ]
        )


def verify(model: nn.Module, /, *args: Any, **kwargs: Any) -> Verification:
    """Runs `model(*args, **kwargs)` optimized, stock, and stock in higher precision, with dropout off.

    The optimized outputs and gradients may be two and three times as far from the third run as the stock ones
    are. In the stock runs, recurrent layers take packed documents one by one. Weights, `.grad`, training modes and
    the random state are left as they were.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if has_shapeless_weights(model):
        raise ValueError("verify needs whole weights; call it before FSDP1 or ZeRO-3 shards the model")
    floats = [parameter for parameter in model.parameters() if parameter.is_floating_point()]
    working = min(map(matmul_dtype, floats), key=lambda dtype: dtype.itemsize, default=torch.float32)
    with _optimized(model), floor.ignored.set_to(True), without_dropout(model), torch.enable_grad():
        ours = _run(model, args, kwargs)
        with suspended(model), documents_one_by_one(model):
            stock = _run(model, args, kwargs)
            with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False), experts_one_by_one(model):
                exact = _run(model, args, kwargs, torch.float32 if working.itemsize == 2 else torch.float64)

    def noise(results: list[Tensor | None]) -> float:
        """Returns the working dtype's rounding error at the results' typical size. Some gradients are only noise."""
        sizes = torch.tensor(
            [float(x.nan_to_num(0, 0, 0).square().mean().sqrt()) for x in results if x is not None and x.numel()]
        )
        return rounding_floor(working, float(sizes.median()) if len(sizes) else 0) * (
            1 if working.itemsize == 2 else _FP32_SLACK
        )

    gradient_floor = noise(list(exact.gradients.values()))
    return Verification(
        {
            name: check_accuracy(name, ours.outputs.get(name), stock.outputs[name], x, OUTPUT_FACTOR, noise([x]))
            for name, x in exact.outputs.items()
        },
        {
            name: check_accuracy(name, ours.gradients[name], stock.gradients[name], x, GRADIENT_FACTOR, gradient_floor)
            for name, x in exact.gradients.items()
        },
    )


def _run(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dtype: torch.dtype | None = None
) -> _RunResults:
    def copied(value: Any) -> Any:
        """Returns a copy for this run, since a forward may fill a cache that it is given."""
        if not isinstance(value, Tensor):
            return copy.deepcopy(value)
        cast = dtype if dtype is not None and value.is_floating_point() else value.dtype
        return value.detach().to(cast, copy=True).requires_grad_(value.requires_grad)

    args, kwargs = pytree.tree_map(copied, (args, kwargs))
    state: dict[str, Tensor] = dict(model.named_parameters())
    with torch.random.fork_rng({x.device.index for x in state.values() if x.is_cuda}):
        if dtype is None:
            output = model(*args, **kwargs)
        else:
            state = pytree.tree_map(copied, state | dict(model.named_buffers()))
            output = torch.func.functional_call(model, state, args, kwargs)
    # The outputs of diffusers are dicts that cannot name their own leaves.
    output = pytree.tree_map_only(dict, dict, output, is_leaf=lambda node: isinstance(node, dict))
    outputs = {
        pytree.keystr(path).strip("[]'.") or "output": leaf
        for path, leaf in pytree.tree_flatten_with_path(output)[0]
        if isinstance(leaf, Tensor) and leaf.is_floating_point()
    }
    if not outputs:
        raise ValueError(f"the model must return floating-point tensors to compare, got {type(output).__name__}")
    leaves = {name: x for name, x in state.items() if x.requires_grad}
    leaves |= {
        f"input {pytree.keystr(path[1:])}": x
        for path, x in pytree.tree_flatten_with_path((args, kwargs))[0]
        if isinstance(x, Tensor) and x.requires_grad
    }
    objective = _objective(outputs)
    grads: Any = [None] * len(leaves)
    if leaves and objective.requires_grad:
        grads = torch.autograd.grad(objective, list(leaves.values()), allow_unused=True)
    return _RunResults({name: x.detach().clone() for name, x in outputs.items()}, dict(zip(leaves, grads, strict=True)))


def _objective(outputs: dict[str, Tensor]) -> Tensor:
    """Returns the scalar to differentiate: the loss if there is one, else a fixed projection of the outputs."""
    name, first = next(iter(outputs.items()))
    if "loss" in outputs or (first.ndim == 0 and name in ("0", "output")):
        return outputs.get("loss", first).sum()
    generator = torch.Generator().manual_seed(0)
    signs = (
        (x, torch.randint(2, x.shape, generator=generator, dtype=torch.int8, device="cpu") * 2 - 1)
        for x in outputs.values()
    )
    return torch.stack([(x * sign.to(x.device)).sum(dtype=torch.float64).to(first.device) for x, sign in signs]).sum()


@contextlib.contextmanager
def _optimized(model: nn.Module) -> Iterator[None]:
    is_temporary = not patches_of(model)
    if is_temporary:
        optimize(model)
    try:
        yield
    finally:
        if is_temporary:
            restore(model)


@contextlib.contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Turns dropout off, since our kernels draw other masks than PyTorch's.

    The fused loss and cuDNN's RNN backward need training mode, so their modules stay in it.
    """
    modes = {module: module.training for module in model.modules()}
    for module in modes:
        module.training = isinstance(module, nn.RNNBase) or (module.training and patch_of(module, "loss") is not None)
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
