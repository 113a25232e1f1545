"""Benchmarks of TRL's trainers with their defaults, on published shapes with random weights and random text."""

import contextlib
import importlib
import math
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

from megawatt.harness import models
from megawatt.harness.bench import why_missing
from megawatt.harness.contenders import Selection, role_of
from megawatt.harness.interleaving import Budget, Meter, time_interleaved
from megawatt.harness.random_text import random_rows, word_tokenizer
from megawatt.harness.results import Row, Table
from megawatt.harness.stepping import SteppedTrainer
from megawatt.harness.training import release_memory
from megawatt.measure.roofline import Roofline
from megawatt.patch.optimize import optimize

_LORA_CONFIG = {
    "r": 16,
    "lora_alpha": 32,
    "lora_dropout": 0.05,
    "target_modules": "all-linear",
    "task_type": "CAUSAL_LM",
}
_SPARE_BATCHES = 20  # for the steps that measure energy


class Tolerance(NamedTuple):
    """Allowed error of the first step against stock's. LoRA's B starts at zero, so dropout does not move the loss."""

    loss: float = 0.02  # absolute, since GRPO's loss is zero
    grad_norm: float = 0.05  # relative


class TrainerJob(NamedTuple):
    label: str
    trainer: str  # TRL's prefix to Trainer and Config
    columns: Mapping[str, tuple[int, int]]  # the min and max number of tokens in each column
    rows: int = 8  # dataset rows per step
    config: Mapping[str, Any] = {}  # where it differs from TRL's defaults
    arguments: Mapping[str, Any] = {}  # passed to the trainer
    lora_config: Mapping[str, Any] = _LORA_CONFIG
    architecture: models.Architecture = models.QWEN3_06B
    device: str = "cuda"
    warmup: int = 3
    budget: Budget = Budget(15)
    tolerance: Tolerance = Tolerance()


def _reward_by_position(completions: list[str], **_: Any) -> list[float]:
    """Gives all contenders the same advantages, whatever they sample."""
    return [float(index % 2) for index in range(len(completions))]


_QWEN = "Qwen3-0.6B shape, bf16, adapters of rank 16 with dropout 0.05"
JOBS = {
    "sft": TrainerJob(f"{_QWEN}, 8 rows of 40 to 700 tokens", "SFT", {"text": (40, 700)}),
    "dpo": TrainerJob(
        f"{_QWEN}, 8 pairs, prompts of 20 to 200 tokens, answers of 20 to 500",
        "DPO",
        {"prompt": (20, 200), "chosen": (20, 500), "rejected": (20, 500)},
        budget=Budget(12),
    ),
    "grpo": TrainerJob(
        f"{_QWEN}, 4 prompts of 20 to 100 tokens x 8 completions of 128",
        "GRPO",
        {"prompt": (20, 100)},
        rows=4,
        config={
            "per_device_train_batch_size": 32,
            "max_completion_length": 128,
            "generation_kwargs": {"min_new_tokens": 128},
            "shuffle_dataset": False,
        },
        arguments={"reward_funcs": _reward_by_position},
        warmup=1,
        budget=Budget(9, seconds=50),
        tolerance=Tolerance(grad_norm=0.25),  # the gradient is that of other samples
    ),
}


def bench_trainer(name: str, _: Roofline, selection: Selection) -> Table:
    job = JOBS[name]
    names = filter(selection.selects, ("stock", "megawatt", "Liger"))
    table = Table(name, job.label, f"a step of {job.trainer}Trainer", [Row(each, role_of(each)) for each in names])
    for row in table.rows:
        packages = ("trl", "peft", *["liger_kernel"] * (row.contender == "Liger"))
        row.note = next(filter(None, map(why_missing, packages)), "")
    if meters := [Meter(row) for row in table.rows if not row.note]:
        release_memory()
        _measure(job, meters)
    return table


def _measure(job: TrainerJob, meters: list[Meter]) -> None:
    vocab_size, stock = job.architecture.shape["vocab_size"], None
    rows = random_rows(job.columns, job.rows, job.warmup + job.budget.runs + _SPARE_BATCHES, vocab_size)
    tokenizer = word_tokenizer(vocab_size)
    with _offline_and_quiet(), tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        for meter in meters:
            with meter.active():
                stepped = _start(job, meter.row.contender, rows, tokenizer, folder)
                running.callback(stepped.close)
                stepped.step()
                first = stepped.trainer.state.log_history[0]
                stock = first if meter.row.contender == "stock" else stock
                if _check(meter.row, first, stock, job.tolerance):
                    for _ in range(job.warmup - 1):
                        stepped.step()
                    meter.run = stepped.step
                release_memory()
        time_interleaved(meters, job.budget)


def _start(job: TrainerJob, contender: str, rows: list[dict[str, str]], tokenizer: Any, folder: str) -> SteppedTrainer:
    trl, peft, datasets = map(importlib.import_module, ("trl", "peft", "datasets"))
    model = job.architecture.build(job.device).train()
    config = getattr(trl, f"{job.trainer}Config")(
        folder,
        **{"per_device_train_batch_size": job.rows, **job.config},
        use_liger_kernel=contender == "Liger",
        use_cpu=job.device == "cpu",
        train_sampling_strategy="sequential",
        max_steps=10_000,  # more than are ever taken
        logging_first_step=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    config._n_gpu = min(config.n_gpu, 1)  # with several GPUs, Trainer would use DataParallel
    trainer = getattr(trl, f"{job.trainer}Trainer")(
        optimize(model) if role_of(contender) == "ours" else model,
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(**job.lora_config),
        **job.arguments,
    )
    trainer.remove_callback(models.transformers().PrinterCallback)  # stdout may be JSON
    return SteppedTrainer(trainer, type(model))


def _check(row: Row, first: Mapping[str, float], stock: Mapping[str, float] | None, tolerance: Tolerance) -> bool:
    """Notes how the first step's log compares with stock's, and returns whether the row may be timed."""
    row.note = f"first loss {first['loss']:.4f}, gradient norm {first['grad_norm']:.4g}"
    if stock is None:
        row.add_note("not checked, since stock did not run")
        return True
    if abs(first["loss"] - stock["loss"]) <= tolerance.loss and math.isclose(
        first["grad_norm"], stock["grad_norm"], rel_tol=tolerance.grad_norm
    ):
        return True
    row.wrong, row.note = row.role == "ours", f"WRONG, so not timed: {row.note}"
    return False


@contextlib.contextmanager
def _offline_and_quiet() -> Iterator[None]:
    """Turns off TRL's telemetry and the progress bars of datasets."""
    datasets = importlib.import_module("datasets")
    with mock.patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True), contextlib.ExitStack() as undo:
        if not datasets.are_progress_bars_disabled():
            datasets.disable_progress_bars()
            undo.callback(datasets.enable_progress_bars)
        yield
