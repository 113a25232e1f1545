"""Diffusion benchmarks: one call of a network, and a policy's whole sampling loop."""

import copy
import statistics
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megawatt.harness.bench import first_line, why_missing
from megawatt.harness.contenders import Selection, role_of
from megawatt.harness.denoisers import NETWORKS, BenchNetwork, diffusers
from megawatt.harness.policy import Policy
from megawatt.harness.results import Row, Table
from megawatt.harness.training import release_memory
from megawatt.measure.accuracy import OUTPUT_FACTOR, check_accuracy
from megawatt.measure.resources import GIB, STEADY_STATE_SECONDS, joules_per_call
from megawatt.measure.roofline import Roofline
from megawatt.measure.timing import time_side_by_side, wall_ms
from megawatt.patch.integrations.diffusers.sampler import Sampler
from megawatt.patch.optimize import optimize
from megawatt.runtime.backends import Unsupported
from megawatt.runtime.private import pytree

Run = Callable[[], Any]
POLICY_STEPS = 100
SAMPLER_STEPS = 50
_MAX_HOST_BOUND_MS = 15
_LOOP_ERROR = 0.02  # against the stock loop, whose convolutions are TF32 or fp16
FP8_ERROR = 0.1  # against fp32. Rounding both operands to e4m3 costs one GEMM about 0.04
FP8_ROWS = {"megawatt, FP8": "fp8", "megawatt, FP8 with attention": "fp8+attention"}


def compiled(model: Any) -> Any:
    torch.compiler.reset()
    return torch.compile(channels_last(model), mode="reduce-overhead")


def channels_last(model: Any) -> Any:
    has_3d_convolution = any(weight.ndim > 4 for weight in model.parameters())  # whose weight has no such layout
    return model if has_3d_convolution else model.to(memory_format=torch.channels_last)


@torch.no_grad()
def bench_network(name: str, _: Roofline, selection: Selection) -> Table:
    network = NETWORKS[name]
    table = Table(name, network.label, "one call")
    if (missing := why_missing("diffusers")) is not None:
        table.rows.append(Row("megawatt", "ours", note=missing))
        return table
    arguments = network.arguments()
    baseline = pytree.tree_leaves(network.model()(**arguments))[0]
    exact = pytree.tree_leaves(network.model().float()(**network.arguments(torch.float32)))[0]

    def contender(prepare: Callable[[Any], Any]) -> Callable[[], Run]:
        def make() -> Run:
            model = prepare(network.model())
            return lambda: pytree.tree_leaves(model(**arguments))[0]

        return make

    def is_accurate(output: Tensor) -> bool:
        return check_accuracy("output", output, baseline, exact, OUTPUT_FACTOR).ok

    table.rows = _rows({"stock": contender(lambda x: x), "megawatt": contender(optimize)}, is_accurate, selection)
    if network.has_fp8_rows:
        in_fp8 = {name: contender(partial(optimize, precision=each)) for name, each in FP8_ROWS.items()}
        table.rows += _rows(in_fp8, partial(is_close, exact, error=FP8_ERROR), selection)
    table.rows += _rows({"torch.compile": contender(network.compile or compiled)}, is_accurate, selection)
    if network.has_sampler_row and selection.selects("megawatt"):
        table.rows.append(_step_in_sampler(network))
    return table


def _step_in_sampler(network: BenchNetwork) -> Row:
    """Times a whole Sampler call on the batch of the other rows, and returns the row for one step of it."""
    release_memory()
    model, conditioning = network.model(), network.arguments()
    noise, _ = conditioning.pop(next(iter(conditioning))), conditioning.pop("timestep")
    # Stable Diffusion's schedule.
    scheduler = diffusers().DDIMScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", clip_sample=False, steps_offset=1
    )
    scheduler.set_timesteps(SAMPLER_STEPS)
    expected = noise.float()
    for t in scheduler.timesteps:
        prediction = model(expected.to(noise.dtype), timestep=t.to(noise.device).expand(len(noise)), **conditioning)
        expected = scheduler.step(prediction.sample[:, : noise.shape[1]].float(), t, expected).prev_sample
    sampler = Sampler(optimize(model), scheduler, steps=SAMPLER_STEPS)
    row = Row("megawatt, in a Sampler", "ours", note=f"a call of {SAMPLER_STEPS} DDIM steps, for each step")
    _measure(lambda: sampler(noise, **conditioning), row, partial(is_close, expected), SAMPLER_STEPS)
    return row


def is_close(expected: Tensor, output: Tensor, error: float = _LOOP_ERROR) -> bool:
    return bool((output.float() - expected).norm() <= error * expected.float().norm())


@torch.no_grad()
def bench_policy(name: str, _: Roofline, selection: Selection) -> Table:
    table = Table(name, "Diffusion Policy's U-Net shape, horizon 16, batch 1, fp32", f"{POLICY_STEPS} steps of DDPM")
    if (missing := why_missing("diffusers")) is not None:
        table.rows.append(Row("megawatt", "ours", note=missing))
        return table
    torch.manual_seed(0)
    model, noise, observations = Policy().eval(), torch.randn(1, 16, 2).cuda(), torch.randn(1, 10).cuda()
    scheduler = diffusers().DDPMScheduler(POLICY_STEPS, beta_schedule="squaredcos_cap_v2")
    scheduler.set_timesteps(POLICY_STEPS)
    timesteps = list(scheduler.timesteps.cuda())

    def stock() -> Run:
        network_copy = copy.deepcopy(model).cuda()

        def run() -> Tensor:
            x, generator = noise, torch.Generator("cuda").manual_seed(0)
            for t, t_on_gpu in zip(scheduler.timesteps, timesteps, strict=True):
                x = scheduler.step(network_copy(x, t_on_gpu, observations), t, x, generator).prev_sample
            return x

        return run

    def ours() -> Run:
        sampler = Sampler(copy.deepcopy(model).cuda(), scheduler, steps=POLICY_STEPS)
        return lambda: sampler(noise, observations, generator=torch.Generator("cuda").manual_seed(0))

    def compiled_calls_only() -> Run:
        network_copy = compiled(copy.deepcopy(model).cuda())
        return lambda: [network_copy(noise, t, observations).shape for t in timesteps]

    expected = stock()()
    factories = {"stock": stock, "megawatt": ours, "torch.compile": compiled_calls_only}
    table.rows = _rows(factories, partial(is_close, expected), selection)
    if selection.selects("torch.compile"):
        table.rows[-1].note = table.rows[-1].note or "the U-Net's calls alone, without the scheduler"
    return table


def _rows(
    factories: Mapping[str, Callable[[], Run]], is_correct: Callable[[Tensor], bool], selection: Selection
) -> list[Row]:
    rows = [Row(name, role_of(name)) for name in factories if selection.selects(name)]
    for row in rows:
        release_memory()
        try:
            _measure(factories[row.contender](), row, is_correct)
        except Exception as error:
            if row.role == "ours" and not isinstance(error, Unsupported):
                raise
            row.note = first_line(error)
    return rows


def _measure(run: Run, row: Row, is_correct: Callable[[Tensor], bool], steps: int = 1) -> None:
    for _ in range(3):  # torch.compile captures its graph in the second call
        if not (is_correct(run()) if row.role == "ours" else run() is not None):
            row.mark_wrong("its result misses the accuracy rule")
            return
    # Reserved memory is reported, since a CUDA graph's buffers do not count as allocated.
    release_memory()
    torch.cuda.reset_peak_memory_stats()
    row.ms = statistics.median(wall_ms(run) for _ in range(5)) / steps
    row.gib, joules = torch.cuda.max_memory_reserved() / GIB, joules_per_call(run, STEADY_STATE_SECONDS)
    row.joules = joules and joules / steps
    if row.contender == "torch.compile" and row.ms < _MAX_HOST_BOUND_MS:
        row.add_note(f"{time_side_by_side({'': run})[''].ms:.3g} ms on the GPU alone, as with the fastest host")


@torch.no_grad()
def first_call_ms() -> float:
    model, arguments = NETWORKS["unet"].model(), NETWORKS["unet"].arguments()
    return wall_ms(lambda: optimize(model)(**arguments))
