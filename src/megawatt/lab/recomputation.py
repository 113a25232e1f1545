"""Arithmetic is cheaper than memory traffic, so recomputing an activation can beat storing it."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from megawatt.lab import kernel
from megawatt.lab.context import Lab
from megawatt.lab.figures import Figure


def experiment(lab: Lab) -> Iterator[Figure]:
    count = 1 << 26
    x, dy = lab.randn(lab.size(count, 1000)), lab.randn(lab.size(count, 1000))
    y, vjp = torch.func.vjp(lambda x: x.sigmoid().sigmoid().sigmoid(), x)[:2]
    expected = torch.stack((y, *vjp(dy)))

    def forward_and_backward(store: bool) -> Tensor:
        results, saved = x.new_empty((2, len(x))), x.new_empty((2, len(x)))
        kernel.launch_elementwise(kernel.lab_sigmoids_forward_kernel, results[0], x, *saved, STORE=store)
        kernel.launch_elementwise(kernel.lab_sigmoids_backward_kernel, results[1], dy, x, *saved, STORE=store)
        return results

    # Stored: x in and three out, then two of those and dy in and dx out. Recomputed: x, y, then x, dy and dx.
    points = [
        lab.point(f"{name}: {accesses} accesses", None, lab.ms(moved=4 * count * accesses), run, expected)
        for name, accesses, run in (
            ("stored", 8, partial(forward_and_backward, True)),
            ("recomputed", 5, partial(forward_and_backward, False)),
        )
    ]
    yield Figure("recomputation", "Three sigmoids of 64M floats, forward and backward", "ms", points)
