"""The registry of whole-model benchmarks, and the training benchmark, which runs each contender in turn."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from megawatt.harness import (
    batching,
    decoding,
    decoding_jobs,
    decoding_rows,
    denoising,
    finetuning,
    longest,
    loops,
    sampling,
)
from megawatt.harness.bench import first_line, why_missing
from megawatt.harness.contenders import Selection, role_of
from megawatt.harness.denoisers import NETWORKS
from megawatt.harness.jobs import JOBS, TrainingJob
from megawatt.harness.liger import IsolatedGlobals, apply_liger
from megawatt.harness.pipelines import PIPELINES
from megawatt.harness.results import Row, Table
from megawatt.harness.training import release_memory, step_cost
from megawatt.measure.roofline import Roofline
from megawatt.measure.timing import wall_ms
from megawatt.patch.explain import explain
from megawatt.patch.optimize import optimize, patches_of
from megawatt.patch.verify import without_dropout
from megawatt.runtime.backends import Unsupported


class Contender(NamedTuple):
    name: str
    prepare: Callable[[Any], contextlib.AbstractContextManager[Any]]
    package: str = "torch"
    # Relative, for the first step's loss and gradient norm against stock. bf16 alone moves the norm by about 1e-3.
    tolerances: tuple[float, float] = (1e-3, 1e-2)


@contextlib.contextmanager
def _with_liger(model: Any) -> Iterator[Any]:
    with IsolatedGlobals(model):
        apply_liger(model)
        yield model


def contenders_for(job: TrainingJob) -> list[Contender]:
    fp8 = Contender(
        "megawatt, FP8", lambda model: contextlib.nullcontext(optimize(model, precision="fp8")), tolerances=(1e-2, 5e-2)
    )
    return [
        Contender("stock", contextlib.nullcontext),
        Contender("megawatt", lambda model: contextlib.nullcontext(optimize(model))),
        *[fp8] * job.has_fp8_row,
        *[Contender("Liger", _with_liger, "liger_kernel")] * job.has_liger_row,
        Contender("torch.compile", _compiled),
    ]


def _compiled(model: Any) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext(torch.compile(denoising.channels_last(model)))


def _bench_training(name: str, roofline: Roofline, selection: Selection) -> Table:
    job, missing = JOBS[name], why_missing(JOBS[name].package)
    table, batch = Table(name, job.shape, job.mode), job.batch()
    stock_metrics: list[torch.Tensor] = []
    for contender in contenders_for(job):
        if not selection.selects(contender.name):
            continue
        role = role_of(contender.name)
        table.rows.append(row := Row(contender.name, role, note=missing or why_missing(contender.package) or ""))
        release_memory()
        try:
            if not row.note:
                _measure(job, contender, batch, stock_metrics, row, roofline)
        except torch.OutOfMemoryError:
            row.note = "out of memory"
        except Exception as error:
            if row.role == "ours" and not isinstance(error, Unsupported):
                raise
            row.note = first_line(error)
    release_memory()
    return table


def _measure(
    job: TrainingJob,
    contender: Contender,
    batch: dict[str, Any],
    stock_metrics: list[torch.Tensor],
    row: Row,
    roofline: Roofline,
) -> None:
    torch.compiler.reset()
    model = job.model()
    if row.role == "peer":
        job.for_peers(model)
    with contender.prepare(model) as prepared:
        trainer = job.trainer(prepared)
        # Without its dropout, a compiled model would be compiled a second time.
        if not (job.has_dropout and prepared is not model):
            with without_dropout(model) if job.has_dropout else contextlib.nullcontext():
                metrics = trainer.step_with_metrics(batch)
            if contender.name == "stock":
                stock_metrics.append(metrics)
            elif not stock_metrics:
                row.note = "not checked, since stock did not run; "
            elif not _are_close(metrics, stock_metrics[0], contender.tolerances):
                row.mark_wrong(f"loss and gradient norm {metrics.tolist()}, stock {stock_metrics[0].tolist()}")
                return
        if job.has_dropout:
            for patch in patches_of(model, helpers=True):  # other backends ran without dropout
                patch.backend_log.entries.clear()
            trainer.step(batch)
        row.ms, row.gib, row.joules = step_cost(trainer, batch)
    if "src" in batch or (job.package != "diffusers" and hasattr(model, "config")):
        row.share = roofline.compute_ms(step_flops(model, batch)) / row.ms
    row.note += ", ".join(f"{op} by a vendor" for op, names in explain(model).backends.items() if "vendor" in names)


def _are_close(metrics: torch.Tensor, stock: torch.Tensor, tolerances: Sequence[float]) -> bool:
    return bool(((metrics - stock).abs() <= torch.tensor(tolerances) * stock.abs()).all())


def step_flops(model: Any, batch: dict[str, Any]) -> float:
    """Returns the FLOPs of a training step's GEMMs and attention, without what checkpointing recomputes."""
    if "src" in batch:
        (batch_size, seq_len, hidden_size), layers = batch["src"].shape, len(model.layers)
        attended_pairs = batch_size * seq_len * seq_len
    else:
        (batch_size, seq_len), hidden_size = batch["input_ids"].shape, model.config.hidden_size
        recurrent = (getattr(model.config, "layer_types", None) or []).count("linear_attention")
        layers = model.config.num_hidden_layers - recurrent
        attended_pairs = int((batch.get("position_ids", torch.arange(seq_len).expand(batch_size, -1)) + 1).sum())
    weights = {
        getattr(module, name, None)
        for module in model.modules()
        if not isinstance(module, torch.nn.Embedding)
        for name in ("weight", "in_proj_weight")
    }
    sizes = {weight: weight.numel() for weight in weights if weight is not None and weight.ndim == 2}
    for module in (module for module in model.modules() if module._modules.get("experts") is not None):
        routed = model.config.num_experts_per_tok / module.experts.num_experts
        sizes |= {weight: weight.numel() * routed for weight in module.experts.parameters()}
    gemm_flops_per_token = sum(size * (4 + 2 * weight.requires_grad) for weight, size in sizes.items())
    return float(14 * attended_pairs * hidden_size * layers + batch_size * seq_len * gemm_flops_per_token)


def first_step_ms(name: str = "train", prepare: Callable[[Any], Any] = optimize) -> float:
    model, batch = JOBS[name].model(), JOBS[name].batch()
    return wall_ms(lambda: JOBS[name].trainer(prepare(model)).step(batch))


def first_own_step_ms() -> float:
    return first_step_ms("own-gpt")


def first_compiled_own_step_ms() -> float:
    return first_step_ms("own-gpt", torch.compile)


def _in_a_new_process(
    function: Callable[[], float],
    shape: str,
    what: str,
    name: str,
    _: Roofline,
    selection: Selection,
    compiled: Callable[[], float] | None = None,
) -> Table:
    table = Table(name, shape, f"optimize and {what}, in a new process with empty caches")
    for contender, measure in (("megawatt", function), ("torch.compile", compiled)):
        if measure is not None and selection.selects(contender):
            table.rows.append(Row(contender, role_of(contender), _ms_in_a_new_process(measure)))
    return table


def _ms_in_a_new_process(function: Callable[[], float]) -> float:
    release_memory()
    with tempfile.TemporaryDirectory() as empty:
        caches = {
            "TRITON_CACHE_DIR": f"{empty}/triton",
            "CUDA_CACHE_PATH": f"{empty}/cuda",
            "TORCHINDUCTOR_CACHE_DIR": f"{empty}/inductor",
            "MEGAWATT_CACHE_DIR": empty,
        }
        program = f"from {function.__module__} import {function.__name__} as measure; print(measure())"
        printed = subprocess.check_output([sys.executable, "-c", program], env=os.environ | caches, text=True)
    return float(printed.split()[-1])


WORKLOADS: dict[str, Callable[[str, Roofline, Selection], Table]] = {
    **dict.fromkeys(JOBS, _bench_training),
    **dict.fromkeys(finetuning.JOBS, finetuning.bench_trainer),
    **dict.fromkeys(loops.JOBS, loops.bench_loop),
    **dict.fromkeys(longest.JOBS, longest.bench_longest),
    "first-step": partial(_in_a_new_process, first_step_ms, JOBS["train"].shape, "one step"),
    "first-own-step": partial(
        _in_a_new_process, first_own_step_ms, JOBS["own-gpt"].shape, "one step", compiled=first_compiled_own_step_ms
    ),
    **dict.fromkeys(decoding_jobs.JOBS, decoding.bench_decode),
    "decode-rows": decoding_rows.bench_rows,
    "decode-draft": decoding_rows.bench_draft,
    **dict.fromkeys(batching.JOBS, batching.bench_batching),
    "first-call": partial(
        _in_a_new_process, decoding.first_call_ms, decoding_jobs.JOBS["decode"].label, "one generate"
    ),
    **dict.fromkeys(NETWORKS, denoising.bench_network),
    "policy": denoising.bench_policy,
    "first-denoise": partial(_in_a_new_process, denoising.first_call_ms, NETWORKS["unet"].label, "one call"),
    **dict.fromkeys(PIPELINES, sampling.bench_pipeline),
    "first-image": partial(
        _in_a_new_process, sampling.first_image_ms, PIPELINES["flux-pipeline"].label, "one call, less a second call"
    ),
    "first-video": partial(
        _in_a_new_process, sampling.first_video_ms, PIPELINES["wan-pipeline"].label, "one call, less a second call"
    ),
}
