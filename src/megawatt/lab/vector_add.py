"""Vector addition moves 12 bytes per FLOP, in any language. A short one costs only its launch."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from megawatt.lab import kernel
from megawatt.lab.context import Lab, wall_time_ms
from megawatt.lab.figures import Figure, Point
from megawatt.lab.threads import launch_per_element
from megawatt.measure.roofline import KERNEL_MS, LAUNCH_MS


def experiment(lab: Lab) -> Iterator[Figure]:
    variants: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
        "CUDA C++": lambda out, a, b: launch_per_element(lab, "cuda_add", out, a, b, len(a)),
        "Triton": partial(kernel.launch_elementwise, kernel.lab_vector_add_kernel),
        "PyTorch": lambda out, a, b: torch.add(a, b, out=out),
    }
    sizes, launches = list[Point](), list[Point]()
    for name, add in variants.items():
        for count in (10**power for power in range(3, 9)):
            a, b = lab.randn(lab.size(count, 1500)), lab.randn(lab.size(count, 1500))
            run = partial(add, torch.empty_like(a), a, b)
            sizes.append(lab.point(name, count, KERNEL_MS + lab.ms(moved=12 * count), run, a + b))
        a, b = lab.randn(1), lab.randn(1)
        run, timer = partial(add, torch.empty_like(a), a, b), partial(wall_time_ms, calls=1000)
        launches.append(lab.point(name, None, LAUNCH_MS, run, a + b, timer=timer, to_unit=lambda ms: 1e3 * ms))
    yield Figure("vector-add", "Adding two vectors of fp32", "ms", sizes, "elements", is_log=True)
    yield Figure("launch", "Adding one number, over and over, from Python", "µs", launches)
