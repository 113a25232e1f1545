"""Ops that run one by one each pass over memory. Fused, they pass once, whoever does the fusing."""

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
from megawatt.lab.bench import CannotRun, Lab, back_to_back, own_kernel
from megawatt.lab.figures import Figure


def experiment(lab: Lab) -> Iterator[Figure]:
    count = 1 << 27
    x = lab.randn(lab.size(count, 1000))
    ways = _by_compilers(lab, _identity, lambda jnp: lambda x: jnp.sin(x) ** 2 + jnp.cos(x) ** 2, x)
    ways["by hand"] = lambda: kernel.over_elements(kernel.sine_and_cosine, torch.empty_like(x), x)
    # Four ops read one tensor and write one, and the sum reads two.
    eager, fused = lab.ms(moved=11 * 4 * count), lab.ms(moved=2 * 4 * count)
    yield Figure("fusion-pointwise", "sin² x + cos² x, of 128M floats", "ms", _points(lab, ways, eager, fused, 1e-4))

    rows, inputs, outputs = 1 << 18, 256, 1024
    shapes = (lab.size(rows, 32), inputs), (lab.size(outputs, 32), inputs), (lab.size(outputs, 32),)
    x, weight, bias = (lab.randn(*shape, dtype=torch.bfloat16) for shape in shapes)
    ways = _by_compilers(lab, _layer, lambda jnp: lambda x, w, b: jnp.maximum(x @ w.T + b, 0), x, weight, bias)
    ways["by hand"] = partial(_own_layer, x, weight, bias)
    fused = lab.ms(flops=2 * rows * inputs * outputs, moved=2 * rows * (inputs + outputs))
    points = _points(lab, ways, fused + lab.ms(moved=4 * rows * outputs), fused, 1e-2)
    yield Figure("fusion-linear", f"Linear + ReLU, {rows:,} × {inputs} × {outputs} in bf16", "ms", points)


def _identity(x: Tensor) -> Tensor:
    return x.sin() ** 2 + x.cos() ** 2


def _layer(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.linear(x, weight, bias).relu()


def _own_layer(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    with own_kernel("linear", x):
        return ops.linear(x, weight, bias, activation="relu")


def _by_compilers(lab: Lab, function: Any, in_jax: Any, *inputs: Tensor) -> dict[str, Callable[[], Any]]:
    @functools.cache
    def compiled() -> Any:
        lab.need_gpu()
        return partial(torch.compile(function), *inputs)

    @functools.cache
    def by_xla() -> Any:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or it takes three quarters of the card
        try:
            jax = importlib.import_module("jax")
        except ImportError:
            raise CannotRun("needs JAX") from None
        if lab.has_gpu and jax.default_backend() != "gpu":
            raise CannotRun("needs JAX for CUDA")
        return partial(jax.jit(in_jax(jax.numpy)), *map(jax.dlpack.from_dlpack, inputs))

    return {"eager": partial(function, *inputs), "torch.compile": lambda: compiled()(), "XLA": lambda: by_xla()()}


def _points(lab: Lab, ways: dict[str, Callable[[], Any]], eager: float, fused: float, tolerance: float) -> Any:
    def view(result: Any) -> Tensor:
        return result if isinstance(result, Tensor) else from_dlpack(result.block_until_ready())

    point = partial(lab.point, expected=ways["eager"](), tolerance=tolerance, view=view, timer=back_to_back)
    return [point(name, None, eager if name == "eager" else fused, run) for name, run in ways.items()]
