"""Launch overhead dominates short kernels. The remedies are fewer launches, a CUDA graph, or one megakernel."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.harness import models
from megawatt.lab.context import CannotRun, Lab, gpu_time_ms, wall_time_ms
from megawatt.lab.figures import Figure
from megawatt.measure.roofline import KERNEL_MS, LAUNCH_MS
from megawatt.patch.integrations.transformers.decoding.decoder import Decoder
from megawatt.patch.optimize import optimize
from megawatt.profiler.profile import count_ops
from megawatt.runtime.backends import use_backend
from megawatt.runtime.replay.static_graph import StaticGraph

_STOCK_KERNELS, _FUSED_KERNELS = 45, 10  # roughly, per layer
_STEPS, _WIDTH = 50, 512


def megakernel(lab: Lab) -> Iterator[Figure]:
    """Decodes one token through Llama-3.2-1B's layers. The vocabulary is tiny, so that only the layers count."""
    shape = models.LLAMA_1B | {"vocab_size": 256}
    hidden_size, layers, gqa_group = shape["hidden_size"], shape["num_hidden_layers"], 4
    weights_ms = lab.ms(
        moved=2 * hidden_size * (2 * hidden_size + 2 * hidden_size // gqa_group + 3 * shape["intermediate_size"])
    )
    prompt, token = torch.randint(256, (1, 9), device=lab.device).split((8, 1), 1)

    def make_step(backend: str | None) -> Callable[[], Tensor]:
        if importlib.util.find_spec("transformers") is None:
            raise CannotRun("needs transformers")
        model = models.llama(shape if lab.has_gpu else models.TINY, lab.device, torch.bfloat16).eval()
        if backend is None:
            cache = model(prompt).past_key_values
            return lambda: (model(token, past_key_values=cache).logits[:, 0], cache.crop(-1))[0]
        if backend == "cuda":
            lab.need_gpu()
        decoder = Decoder(optimize(model))
        with use_backend(backend, ops="decode"):
            decoder.prefill(prompt)
        return partial(decoder.step, token)

    variants = (
        ("separate launches", None, max(weights_ms, _STOCK_KERNELS * LAUNCH_MS)),
        ("fused, as a CUDA graph", "triton", weights_ms + _FUSED_KERNELS * KERNEL_MS),
        ("the megakernel", "cuda", weights_ms),
    )
    points, cached_step = [], functools.lru_cache(1)(make_step)
    with torch.no_grad():
        expected = cached_step(None)() if importlib.util.find_spec("transformers") else token
        for name, backend, predicted in variants:
            point = lab.point(
                name, None, predicted * layers, partial(lambda backend: cached_step(backend)(), backend), expected,
                tolerance=5e-2, timer=wall_time_ms, to_unit=lambda ms: 1e3 * ms / layers,
            )  # fmt: skip
            points.append(point)
    yield Figure("megakernel", "A layer of Llama-3.2-1B, for one token", "µs", points)


def denoising(lab: Lab) -> Iterator[Figure]:
    """Runs DDIM with a small MLP. The schedule and the timestep embedding do not depend on the sample."""
    noise, weights = lab.randn(1, _WIDTH), lab.randn(4, _WIDTH, _WIDTH) * _WIDTH**-0.5

    def constants(step: int) -> tuple[Tensor, Tensor, Tensor]:
        alphas_cumprod = (1 - torch.linspace(1e-4, 0.02, _STEPS + 1, device=noise.device)).cumprod(0).flip(0)
        alpha, next_alpha = alphas_cumprod[step], alphas_cumprod[step + 1]
        angles = step * torch.logspace(0, -4, _WIDTH // 2, device=noise.device)
        embedding = F.silu(torch.cat((angles.sin(), angles.cos()))[None] @ weights[0]) @ weights[1]
        scale = (next_alpha / alpha).sqrt()
        return embedding, scale, (1 - next_alpha).sqrt() - scale * (1 - alpha).sqrt()

    def loop(constants_of: Callable[[int], tuple[Tensor, ...]]) -> Tensor:
        x = noise
        for step in range(_STEPS):
            embedding, scale, weight = constants_of(step)
            x = torch.addcmul(scale * x, weight, F.silu(torch.addmm(embedding, x, weights[2])) @ weights[3])
        return x

    def replay(run: Callable[[], Tensor], graphs: list[StaticGraph]) -> Any:
        lab.need_gpu()
        if not graphs:
            graphs.append(StaticGraph(run, (), noise.device))
        return graphs[0]()

    table, expected, points = [constants(step) for step in range(_STEPS)], loop(constants), []
    for name, run in (
        ("computed in each step", partial(loop, constants)),
        ("precomputed", partial(loop, table.__getitem__)),
    ):
        ops = count_ops(run).finish()
        for suffix, min_ms, call, timer in (
            ("", LAUNCH_MS, run, partial(wall_time_ms, calls=3)),
            (", as a graph", KERNEL_MS, partial(replay, run, []), gpu_time_ms),
        ):
            predicted = sum(max(min_ms, lab.ms(moved=op.bytes or 0)) for op in ops)
            points.append(lab.point(name + suffix, None, predicted, call, expected, timer=timer))
    yield Figure("denoising", f"{_STEPS} steps of denoising, by how their constants are made", "ms", points)
