"""One experiment per principle of GPU performance: predict from bytes and FLOPs, check, measure and plot."""

from collections.abc import Callable, Iterator

from megawatt.lab import attention, fusion, launches, recomputation, roofline, shapes, threads, vector_add
from megawatt.lab.context import Lab
from megawatt.lab.figures import Figure

EXPERIMENTS: dict[str, Callable[[Lab], Iterator[Figure]]] = {
    "vector-add": vector_add.experiment,
    "roofline": roofline.experiment,
    "fusion": fusion.experiment,
    "recomputation": recomputation.experiment,
    "coalescing": threads.coalescing,
    "divergence": threads.divergence,
    "tiling": threads.tiling,
    "alignment": shapes.alignment,
    "waves": shapes.waves,
    "attention": attention.experiment,
    "megakernel": launches.megakernel,
    "denoising": launches.denoising,
}
