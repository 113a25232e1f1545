"""When kernels are short, their launches set the time: fewer of them, a graph of them, or one for everything."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.harness import models
from megawatt.lab.bench import CannotRun, Lab, back_to_back, on_card
from megawatt.lab.figures import Figure
from megawatt.measure.roofline import KERNEL_MS, LAUNCH_MS
from megawatt.patch.integrations.transformers.decoding.decoder import Decoder
from megawatt.patch.optimize import optimize
from megawatt.profiler.profile import counted
from megawatt.runtime.backends import use_backend
from megawatt.runtime.replay.static_graph import StaticGraph

_STOCK_KERNELS, _FUSED_KERNELS = 45, 10  # in a layer, about
_STEPS, _WIDTH = 50, 512


def layer(lab: Lab) -> Iterator[Figure]:
    """One token through Llama-3.2-1B's layers. The vocabulary is tiny, so that only they count."""
    shape = models.LLAMA_1B | {"vocab_size": 256}
    width, layers, sharing = shape["hidden_size"], shape["num_hidden_layers"], 4
    weights = lab.ms(moved=2 * width * (2 * width + 2 * width // sharing + 3 * shape["intermediate_size"]))
    prompt, token = torch.randint(256, (1, 9), device=lab.device).split((8, 1), 1)

    def stepping(backend: str | None) -> Callable[[], Tensor]:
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

    ways = (
        ("separate launches", None, max(weights, _STOCK_KERNELS * LAUNCH_MS)),
        ("fused, as a CUDA graph", "triton", weights + _FUSED_KERNELS * KERNEL_MS),
        ("the megakernel", "cuda", weights),
    )
    points, made = [], functools.lru_cache(1)(stepping)
    with torch.no_grad():
        expected = made(None)() if importlib.util.find_spec("transformers") else token
        for name, backend, predicted in ways:
            point = lab.point(
                name, None, predicted * layers, partial(lambda backend: made(backend)(), backend), expected,
                tolerance=5e-2, timer=back_to_back, shown=lambda ms: 1e3 * ms / layers,
            )  # fmt: skip
            points.append(point)
    yield Figure("megakernel", "A layer of Llama-3.2-1B, for one token", "µs", points)


def denoising(lab: Lab) -> Iterator[Figure]:
    """DDIM with a small MLP. The schedule and the time's embedding do not depend on the sample."""
    noise, weights = lab.randn(1, _WIDTH), lab.randn(4, _WIDTH, _WIDTH) * _WIDTH**-0.5

    def constants(step: int) -> tuple[Tensor, Tensor, Tensor]:
        kept = (1 - torch.linspace(1e-4, 0.02, _STEPS + 1, device=noise.device)).cumprod(0).flip(0)
        now, then = kept[step], kept[step + 1]
        angles = step * torch.logspace(0, -4, _WIDTH // 2, device=noise.device)
        embedding = F.silu(torch.cat((angles.sin(), angles.cos()))[None] @ weights[0]) @ weights[1]
        scale = (then / now).sqrt()
        return embedding, scale, (1 - then).sqrt() - scale * (1 - now).sqrt()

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
        ops = counted(run).settle()
        for how, least, call, timer in (
            ("", LAUNCH_MS, run, partial(back_to_back, calls=3)),
            (", as a graph", KERNEL_MS, partial(replay, run, []), on_card),
        ):
            predicted = sum(max(least, lab.ms(moved=op.bytes or 0)) for op in ops)
            points.append(lab.point(name + how, None, predicted, call, expected, timer=timer))
    yield Figure("denoising", f"{_STEPS} steps of denoising, by how their constants are made", "ms", points)
