"""Attention's scores grow quadratically with the sequence length. FlashAttention never writes them to HBM."""

import contextlib
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from megawatt import ops
from megawatt.lab.context import Lab, force_our_kernel
from megawatt.lab.figures import Figure, Point
from megawatt.measure.resources import GIB, peak_gib

_BATCH, _HEADS, _HEAD_DIM = 4, 32, 64


def naive(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Follows transformers' eager attention, whose kernels write 14 bytes per score and read as many."""
    scores: Tensor = q @ k.mT * _HEAD_DIM**-0.5
    return scores.float().softmax(-1).to(q.dtype) @ v


def fused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Runs one kernel between the two GEMMs, so 4 bytes are written and 4 read per score."""
    return ops.softmax(q * _HEAD_DIM**-0.5 @ k.mT) @ v


def flash(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with force_our_kernel("attention", q):
        return ops.attention(q, k, v)  # type: ignore[no-any-return]


def experiment(lab: Lab) -> Iterator[Figure]:
    times, memory = list[Point](), list[Point]()
    # Per score, the bytes of memory traffic and the peak bytes allocated.
    for attend, moved, peak in ((naive, 28, 10), (fused, 8, 4), (flash, 0, 0)):
        for seq_len in (512 << power for power in range(6)):
            shape = lab.size(_BATCH, 1), lab.size(_HEADS, 1), lab.size(seq_len, seq_len // 256), _HEAD_DIM
            q, k, v = lab.randn(3, *shape, dtype=torch.bfloat16)
            scores, output = _BATCH * _HEADS * seq_len**2, 2 * _BATCH * _HEADS * seq_len * _HEAD_DIM
            predicted = lab.ms(flops=4 * scores * _HEAD_DIM, moved=moved * scores + 4 * output)
            run = partial(attend, q, k, v)
            expected = naive(q[-1, -1, -16:].float(), k[-1, -1].float(), v[-1, -1].float())
            name, gib = attend.__name__, (peak * scores + output) / GIB
            time = lab.point(name, seq_len, predicted, run, expected, tolerance=2e-2, view=lambda y: y[-1, -1, -16:])
            times.append(time)
            memory.append(Point(name, seq_len, round(gib, 4), verdict=time.verdict))
            if time.measured is not None:
                with contextlib.suppress(torch.OutOfMemoryError):
                    memory[-1].measured = round(peak_gib(run), 4)
            torch.cuda.empty_cache()
    title = f"Attention over {_BATCH} × {_HEADS} heads of {_HEAD_DIM} in bf16"
    yield Figure("attention-time", f"{title}: time", "ms", times, "tokens", is_log=True)
    yield Figure("attention-memory", f"{title}: peak memory", "GiB", memory, "tokens", is_log=True)
