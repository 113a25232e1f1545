"""Whole-model benchmarks: one model, trained by each contender in turn."""

import contextlib
import importlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch

from megawatt.harness import models
from megawatt.harness.bench import first_line, why_missing
from megawatt.harness.results import Row, Table
from megawatt.harness.training import Trainer, release_memory, step_cost
from megawatt.measure.limits import Limits
from megawatt.measure.timing import wall_ms
from megawatt.ops.attention.spec import document_lengths
from megawatt.patch.explain import explain
from megawatt.patch.optimize import optimize

_ROWS, _LENGTH = 4, 4096
_SHAPE = f"Llama-3.2-1B shape, {_ROWS} x {_LENGTH} tokens, bf16"
# Of the first step's loss and gradient norm, against stock. bf16 alone moves the norm by about a thousandth.
_TOLERANCES = torch.tensor([1e-3, 1e-2])


class Contender(NamedTuple):
    name: str
    prepare: Callable[[Any], contextlib.AbstractContextManager[Any]]
    package: str = "torch"


@contextlib.contextmanager
def _with_liger(model: Any) -> Iterator[Any]:
    # Liger rebinds names in transformers for the whole process.
    with mock.patch.dict(vars(sys.modules[type(model).__module__])):
        importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama(model=model)
        yield model


CONTENDERS = [
    Contender("stock", contextlib.nullcontext),
    Contender("megawatt", lambda model: contextlib.nullcontext(optimize(model))),
    Contender("Liger", _with_liger, "liger_kernel"),
    Contender("torch.compile", lambda model: contextlib.nullcontext(torch.compile(model))),
]


def training_batch(*, packed: bool) -> dict[str, Any]:
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(models.LLAMA_1B["vocab_size"], (_ROWS, _LENGTH), generator=generator).cuda()
    batch = {"input_ids": tokens, "labels": tokens}
    if packed:
        rows = [torch.cat([torch.arange(n) for n in document_lengths(_LENGTH, row)]) for row in range(_ROWS)]
        batch["position_ids"] = torch.stack(rows).cuda()
    return batch


def _train(name: str, limits: Limits, *, packed: bool) -> Table:
    table = Table(name, _SHAPE + (", documents of 64 to 1,151" if packed else ""), "training step")
    batch = training_batch(packed=packed)
    stock_signs: list[torch.Tensor] = []
    for contender in CONTENDERS:
        row = Row(
            contender.name,
            "ours" if contender.name == "megawatt" else "peer",
            note=why_missing(contender.package) or "",
        )
        table.rows.append(row)
        release_memory()
        try:
            if not row.note:
                _measure(contender, batch, stock_signs, row, limits)
        except torch.OutOfMemoryError:
            row.note = "out of memory"
        except Exception as error:
            if row.role == "ours":
                raise
            row.note = first_line(error)
    release_memory()
    return table


def _measure(
    contender: Contender, batch: dict[str, Any], stock_signs: list[torch.Tensor], row: Row, limits: Limits
) -> None:
    torch.compiler.reset()
    model = models.llama(models.LLAMA_1B, "cuda", torch.bfloat16)
    with contender.prepare(model) as prepared:
        trainer = Trainer(prepared)
        loss = trainer.backward(batch)
        norms = torch.stack([torch.linalg.vector_norm(p.grad, dtype=torch.float32) for p in model.parameters()])
        signs = torch.stack((loss.float(), norms.norm())).cpu()
        trainer.update()
        if contender.name == "stock":
            stock_signs.append(signs)
        elif not stock_signs:
            row.note = "not checked, since stock did not run; "
        elif not ((signs - stock_signs[0]).abs() <= _TOLERANCES * stock_signs[0]).all():
            row.wrong = row.role == "ours"
            row.note = f"WRONG, so not timed: loss and gradient norm {signs.tolist()}, stock {stock_signs[0].tolist()}"
            return
        row.ms, row.gib, row.joules = step_cost(trainer, batch)
    row.share = 1e3 * _step_flops(model, batch) / limits.flops_per_second / row.ms
    row.note += ", ".join(f"{op} by cuDNN" for op, backends in explain(model).backends.items() if "vendor" in backends)


def _step_flops(model: Any, batch: dict[str, Any]) -> float:
    positions = batch.get("position_ids", torch.arange(_LENGTH).expand(_ROWS, -1))
    attention = 14 * int((positions + 1).sum()) * model.config.hidden_size * model.config.num_hidden_layers
    return float(attention + 6 * positions.numel() * sum(p.numel() for p in model.parameters() if p.ndim == 2))


def first_step_ms() -> float:
    model, batch = models.llama(models.LLAMA_1B, "cuda", torch.bfloat16), training_batch(packed=False)
    return wall_ms(lambda: Trainer(optimize(model)).step(batch))


def _first_step(name: str, _: Limits) -> Table:
    release_memory()
    with tempfile.TemporaryDirectory() as empty:
        caches = {"TRITON_CACHE_DIR": f"{empty}/triton", "CUDA_CACHE_PATH": f"{empty}/cuda"}
        program = f"from {__name__} import first_step_ms; print(first_step_ms())"
        printed = subprocess.check_output([sys.executable, "-c", program], env=os.environ | caches, text=True)
    row = Row("megawatt", "ours", float(printed.split()[-1]))
    return Table(name, _SHAPE, "optimize and one step, in a new process with empty caches", [row])


WORKLOADS: dict[str, Callable[[str, Limits], Table]] = {
    "train": lambda name, limits: _train(name, limits, packed=False),
    "packed": lambda name, limits: _train(name, limits, packed=True),
    "first-step": _first_step,
}
