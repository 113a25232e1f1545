"""Attention's scores grow with the square of the length. FlashAttention never lets them reach memory."""

import contextlib
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from megawatt import ops
from megawatt.lab.bench import Lab, own_kernel
from megawatt.lab.figures import Figure, Point
from megawatt.measure.resources import GIB, peak_gib

_BATCH, _HEADS, _WIDTH = 4, 32, 64


def naive(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """As transformers' eager attention: its passes write 14 bytes for each score, and read as many."""
    scores: Tensor = q @ k.mT * _WIDTH**-0.5
    return scores.float().softmax(-1).to(q.dtype) @ v


def fused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One kernel between the two products: 4 bytes written for each score, and 4 read."""
    return ops.softmax(q * _WIDTH**-0.5 @ k.mT) @ v


def flash(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with own_kernel("attention", q):
        return ops.attention(q, k, v)  # type: ignore[no-any-return]


def experiment(lab: Lab) -> Iterator[Figure]:
    times, sizes = list[Point](), list[Point]()
    # For each score, the bytes that move and the most that are held at once.
    for attend, moved, held in ((naive, 28, 10), (fused, 8, 4), (flash, 0, 0)):
        for length in (512 << power for power in range(6)):
            shape = lab.size(_BATCH, 1), lab.size(_HEADS, 1), lab.size(length, length // 256), _WIDTH
            q, k, v = lab.randn(3, *shape, dtype=torch.bfloat16)
            scores, output = _BATCH * _HEADS * length**2, 2 * _BATCH * _HEADS * length * _WIDTH
            predicted = lab.ms(flops=4 * scores * _WIDTH, moved=moved * scores + 4 * output)
            run, expected = (
                partial(attend, q, k, v),
                naive(q[-1, -1, -16:].float(), k[-1, -1].float(), v[-1, -1].float()),
            )
            name, gib = attend.__name__, (held * scores + output) / GIB
            time = lab.point(name, length, predicted, run, expected, tolerance=2e-2, view=lambda y: y[-1, -1, -16:])
            times.append(time)
            sizes.append(Point(name, length, round(gib, 4), verdict=time.verdict))
            if time.measured is not None:
                with contextlib.suppress(torch.OutOfMemoryError):
                    sizes[-1].measured = round(peak_gib(run), 4)
            torch.cuda.empty_cache()
    title = f"Attention over {_BATCH} × {_HEADS} heads of {_WIDTH} in bf16"
    yield Figure("attention-time", f"{title}: time", "ms", times, "tokens", is_log=True)
    yield Figure("attention-memory", f"{title}: peak memory", "GiB", sizes, "tokens", is_log=True)
