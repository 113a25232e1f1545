"""Kernel fusion: eager ops each make a pass over memory, and a fused kernel makes one, whoever writes it."""

import functools
import importlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from megawatt import ops
from megawatt.lab import kernel
from megawatt.lab.context import CannotRun, Lab, force_our_kernel, wall_time_ms
from megawatt.lab.figures import Figure, Point


def experiment(lab: Lab) -> Iterator[Figure]:
    count = 1 << 27
    x = lab.randn(lab.size(count, 1000))
    variants = _eager_and_compiled(lab, _sin2_plus_cos2, lambda jnp: lambda x: jnp.sin(x) ** 2 + jnp.cos(x) ** 2, x)
    variants["by hand"] = lambda: kernel.launch_elementwise(kernel.lab_sin_cos_kernel, torch.empty_like(x), x)
    # Four ops read one tensor and write one, and the sum reads two.
    eager_ms, fused_ms = lab.ms(moved=11 * 4 * count), lab.ms(moved=2 * 4 * count)
    yield Figure(
        "fusion-pointwise", "sin² x + cos² x, of 128M floats", "ms", _points(lab, variants, eager_ms, fused_ms, 1e-4)
    )

    m, k, n = 1 << 18, 256, 1024
    shapes = (lab.size(m, 32), k), (lab.size(n, 32), k), (lab.size(n, 32),)
    x, weight, bias = (lab.randn(*shape, dtype=torch.bfloat16) for shape in shapes)
    variants = _eager_and_compiled(
        lab, _linear_relu, lambda jnp: lambda x, w, b: jnp.maximum(x @ w.T + b, 0), x, weight, bias
    )
    variants["by hand"] = partial(_fused_linear_relu, x, weight, bias)
    fused_ms = lab.ms(flops=2 * m * k * n, moved=2 * m * (k + n))
    points = _points(lab, variants, fused_ms + lab.ms(moved=4 * m * n), fused_ms, 1e-2)
    yield Figure("fusion-linear", f"Linear + ReLU, {m:,} × {k} × {n} in bf16", "ms", points)


def _sin2_plus_cos2(x: Tensor) -> Tensor:
    return x.sin() ** 2 + x.cos() ** 2


def _linear_relu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.linear(x, weight, bias).relu()


def _fused_linear_relu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    with force_our_kernel("linear", x):
        return ops.linear(x, weight, bias, activation="relu")


def _eager_and_compiled(
    lab: Lab, function: Callable[..., Tensor], in_jax: Callable[[Any], Callable[..., Any]], *inputs: Tensor
) -> dict[str, Callable[[], Any]]:
    @functools.cache
    def compiled() -> Callable[[], Tensor]:
        lab.need_gpu()
        return partial(torch.compile(function), *inputs)

    @functools.cache
    def by_xla() -> Callable[[], Any]:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or it takes 75% of the GPU's memory
        try:
            jax = importlib.import_module("jax")
        except ImportError:
            raise CannotRun("needs JAX") from None
        if lab.has_gpu and jax.default_backend() != "gpu":
            raise CannotRun("needs JAX for CUDA")
        return partial(jax.jit(in_jax(jax.numpy)), *map(jax.dlpack.from_dlpack, inputs))

    return {"eager": partial(function, *inputs), "torch.compile": lambda: compiled()(), "XLA": lambda: by_xla()()}


def _points(
    lab: Lab, variants: dict[str, Callable[[], Any]], eager_ms: float, fused_ms: float, tolerance: float
) -> list[Point]:
    def view(result: Any) -> Tensor:
        return result if isinstance(result, Tensor) else from_dlpack(result.block_until_ready())

    point = partial(lab.point, expected=variants["eager"](), tolerance=tolerance, view=view, timer=wall_time_ms)
    return [point(name, None, eager_ms if name == "eager" else fused_ms, run) for name, run in variants.items()]
