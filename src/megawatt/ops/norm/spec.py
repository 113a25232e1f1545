"""Samples, benchmarks and peers of the norms."""

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.norm import op, reference
from megawatt.ops.spec import Case, Cost, Inputs, Peer, Spec, compiled, eager, in_fp16, liger, normal, size_of


def _case(name: str, *shape: int, has_residual: bool, center: bool, **changes: Any) -> Case:
    arguments = {"x": normal(*shape, mean=0.5), "weight": normal(shape[-1], mean=1, std=0.15)}
    if has_residual:
        arguments["residual"] = normal(*shape)
    if center:
        arguments["bias"] = normal(shape[-1], std=0.1)
    return Case(name, **arguments | changes)


def _cost(inputs: Inputs, backward: bool) -> Cost:
    # The backward reads the input and each output's gradient, and writes one gradient.
    forward_passes, backward_passes = (4, 4) if "residual" in inputs else (2, 3)
    return Cost(0, size_of(inputs["x"]) * (forward_passes + backward * backward_passes))


def _pytorch(
    x: Tensor, weight: Tensor, residual: Tensor | None = None, bias: Tensor | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    if bias is None:
        normed = F.rms_norm(total, weight.shape, weight, 1e-6)
    else:
        normed = F.layer_norm(total, weight.shape, weight, bias)
    return normed if residual is None else (normed, total)


def _liger(
    functional: ModuleType, x: Tensor, weight: Tensor, residual: Tensor | None = None, bias: Tensor | None = None
) -> Any:
    if bias is not None:
        total = x if residual is None else x + residual
        normed = functional.liger_layer_norm(total, weight, bias, 1e-5)
        return normed if residual is None else (normed, total)
    if residual is None:
        return functional.liger_rms_norm(x, weight, 1e-6)
    return functional.liger_fused_add_rms_norm(x, residual, weight, 1e-6)


def _spec(name: str) -> Spec:
    has_residual, center = name.startswith("add"), "layer" in name

    def case(label: str, *shape: int, **changes: Any) -> Case:
        return _case(label, *shape, has_residual=has_residual, center=center, **changes)

    samples = [
        case("batched", 3, 7, 256),
        case("odd width", 37, 1001),
        case("in five parts", 19, 307),
        case("in three parts", 19, 1151),
        case("width 1", 37, 1, eps=0.25),
        case("one vector", 48),
        case("no parameters", 9, 96, weight=None, **({"bias": None} if center else {})),
        case("fp32 weight", 9, 96, weight=normal(96, dtype=torch.float32)),
        case("wide", 3, 20_011),
        case("strided", 6, 64, x=normal(6, 128).then(lambda x: x[:, 64:])),
        case("invertible", 33, 200, invertible=True) if center else case("offset", 33, 200, offset=1.0),
    ]
    if center:
        samples.append(case("invertible, wide", 3, 9000, invertible=True))
    if has_residual:
        samples.append(case("fp32 residual", 9, 96, residual=normal(9, 96, dtype=torch.float32)))
    large = [case(f"{rows} x {width}", rows, width) for rows, width in ((4099, 4096), (70_001, 32), (513, 5120))]
    large += [case(f"67 x {width}", 67, width) for width in (768, 3072, 8192, 12288, 16384, 262_144)]
    shapes = [(32768, 4096), (16384, 2048) if has_residual else (16384, 768), (20_000, 1152)]
    peers: list[Peer] = [eager(_pytorch), compiled(getattr(reference, name)), liger(_liger)]
    benchmarks = [case(f"{rows} x {width}", rows, width) for rows, width in shapes]
    benchmarks.append(in_fp16(case("10001 x 3584", 10_001, 3584)))
    return Spec(getattr(op, name), getattr(reference, name), _cost, samples, large, benchmarks, peers)


SPECS = [_spec(name) for name in ("rms_norm", "add_rms_norm", "layer_norm", "add_layer_norm")]
