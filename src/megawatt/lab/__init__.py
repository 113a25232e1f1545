"""Each principle of GPU speed as an experiment: predict from bytes and FLOPs, check the result, measure, plot."""

from collections.abc import Callable, Iterator

from megawatt.lab import attention, fusion, launches, recomputation, roofline, shapes, threads, vector_add
from megawatt.lab.bench import Lab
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
    "megakernel": launches.layer,
    "denoising": launches.denoising,
}
