"""Tells what a norm or an activation computes, by calling its small copy."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megawatt.engines.decode.megakernel.stages import Nonlinearity, Norm
from megawatt.ops.moe.reference import ACTIVATIONS
from megawatt.runtime.refusal import Refusal

_QUICK_GELU = Nonlinearity("silu", alpha=1.702)
_GATE = 1.5  # for a gated norm


class PartProbes:
    """Probes modules of the model or of its small copy. Those of one class with equal settings are probed once."""

    def __init__(self, copies: dict[nn.Module, nn.Module]) -> None:
        self._copies = copies
        self._known: dict[Any, Any] = {}

    def norm(self, module: Any, width: int, is_gated: bool = False) -> Norm:
        """Returns the norm over the module's own tensors. `width` is that of the small copy's input."""
        form: Norm = self._probed(module, _norm_form, width, is_gated)
        return form._replace(weight=getattr(module, "weight", None), bias=getattr(module, "bias", None))

    def activation(self, function: Any) -> Nonlinearity:
        found: Nonlinearity = self._probed(function, _activation)
        return found

    def experts_gate(self, experts: Any) -> Nonlinearity:
        if hasattr(experts, "act_fn"):
            return self.activation(experts.act_fn)._replace(limit=getattr(experts, "limit", None))
        return Nonlinearity("silu", experts.limit, experts.alpha, up_offset=1.0)

    def small(self, module: Any) -> Any:
        return self._copies.get(module, module)

    def _probed(self, module: Any, probe: Callable[..., Any], *arguments: Any) -> Any:
        small = self.small(module)
        key = probe, arguments, _settings_of(small)
        if key not in self._known:
            self._known[key] = probe(small, *arguments)
        return self._known[key]


def _settings_of(part: Any) -> Any:
    if not isinstance(part, nn.Module) or part._modules:
        return part
    own = (item for item in vars(part).items() if not isinstance(item[1], dict | set))
    settings = tuple((name, x if isinstance(x, int | float | str | tuple) else id(x)) for name, x in own)
    return type(part), settings, tuple(name for name, x in part._parameters.items() if x is not None)


def _norm_form(module: Any, width: int, is_gated: bool) -> Norm:
    weight, bias = getattr(module, "weight", None), getattr(module, "bias", None)
    refusal = Refusal(f"its {type(module).__name__} is neither an RMSNorm nor a LayerNorm with a fixed epsilon")
    if getattr(module, "eps", 0) is None or (weight is not None and weight.shape != (width,)):
        raise refusal

    def call(x: Tensor) -> Tensor:
        gate = torch.full_like(x, _GATE)
        y: Tensor = module(x, gate) / F.silu(gate) if is_gated else module(x)
        return y

    x = torch.linspace(-1, 2, width, dtype=torch.float64)[None]
    # A bias would swallow the response to a small input.
    with_bias = functools.partial(module._parameters.__setitem__, "bias")
    if bias is not None:
        with_bias(torch.zeros_like(bias))
    try:
        faint = call(x * 1e-12) * 1e12  # far below the epsilon, a norm divides by that alone
        for offset, centers in itertools.product((0.0, 1.0), (False, True)):
            linear = Norm(1.0, weight, None, offset, centers).apply(x * 1e-12) * 1e12
            eps = float(f"{float(linear.norm() / faint.norm()) ** 2:.5g}")
            inputs = torch.cat([x * eps**0.5, x, x * 1e4])
            if _agree(Norm(eps, weight, None, offset, centers).apply(inputs), call(inputs), 1e-5):
                return Norm(eps, offset=offset, centers=centers)
    finally:
        if bias is not None:
            with_bias(bias)
    raise refusal


def _activation(function: Any) -> Nonlinearity:
    x = torch.logspace(-2, 4, 49, dtype=torch.float64)
    x = torch.cat((x, -x))
    theirs = function(x.clone())
    for candidate in (*map(Nonlinearity, ACTIVATIONS), _QUICK_GELU):
        if _agree(candidate.apply(x, None), theirs, 1e-6):
            return candidate
    raise Refusal(f"no stage computes its activation, {getattr(function, '__name__', type(function).__name__)}")


def _agree(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    return torch.allclose(ours, theirs.double(), rtol=tolerance, atol=tolerance)
