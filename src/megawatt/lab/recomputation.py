"""Arithmetic is cheaper than memory, so computing a value again can beat keeping it."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from megawatt.lab import kernel
from megawatt.lab.bench import Lab
from megawatt.lab.figures import Figure


def experiment(lab: Lab) -> Iterator[Figure]:
    count = 1 << 26
    x, dy = lab.randn(lab.size(count, 1000)), lab.randn(lab.size(count, 1000))
    y, pull_back = torch.func.vjp(lambda x: x.sigmoid().sigmoid().sigmoid(), x)[:2]
    expected = torch.stack((y, *pull_back(dy)))

    def both_ways(store: bool) -> Tensor:
        results, kept = x.new_empty((2, len(x))), x.new_empty((2, len(x)))
        kernel.over_elements(kernel.sigmoids, results[0], x, *kept, STORE=store)
        kernel.over_elements(kernel.sigmoids_backward, results[1], dy, x, *kept, STORE=store)
        return results

    # Stored: x in and three out, then two of those and dy in and dx out. Recomputed: x, y, then x, dy and dx.
    points = [
        lab.point(f"{name}: {accesses} accesses", None, lab.ms(moved=4 * count * accesses), run, expected)
        for name, accesses, run in (
            ("stored", 8, partial(both_ways, True)),
            ("recomputed", 5, partial(both_ways, False)),
        )
    ]
    yield Figure("recomputation", "Three sigmoids of 64M floats, forward and backward", "ms", points)
