"""Benchmarks of TRL's trainers with their defaults, on published shapes with random weights and random text."""

import contextlib
import importlib
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

from megawatt.harness import models
from megawatt.harness.contenders import Selection, role_of
from megawatt.harness.first_step import FirstStep, Tolerance, contender_rows
from megawatt.harness.interleaving import Budget, time_training
from megawatt.harness.liger import IsolatedGlobals
from megawatt.harness.random_text import random_rows, word_tokenizer
from megawatt.harness.results import Row, Table
from megawatt.harness.stepping import SteppedTrainer
from megawatt.measure.roofline import Roofline
from megawatt.measure.timing import Run
from megawatt.patch.optimize import optimize

_LORA_CONFIG = {
    "r": 16,
    "lora_alpha": 32,
    "lora_dropout": 0.05,
    "target_modules": "all-linear",
    "task_type": "CAUSAL_LM",
}
SPARE_BATCHES = 20  # for the steps that measure energy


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
    table = Table(name, job.label, f"a step of {job.trainer}Trainer", contender_rows(selection, ("trl", "peft")))
    if not all(row.note for row in table.rows):
        _measure(job, table.rows)
    return table


def _measure(job: TrainerJob, rows: list[Row]) -> None:
    vocab_size = job.architecture.shape["vocab_size"]
    dataset = random_rows(job.columns, job.rows, job.warmup + job.budget.runs + SPARE_BATCHES, vocab_size)
    tokenizer = word_tokenizer(vocab_size)

    def start(contender: str) -> tuple[FirstStep, Run]:
        stepped = _start(job, contender, dataset, tokenizer, folder)
        running.callback(stepped.close)
        stepped.step()
        log = stepped.trainer.state.log_history[0]
        return FirstStep(log["loss"], log["grad_norm"]), stepped.step

    with _offline_and_quiet(), tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        time_training(rows, start, job.warmup, job.budget, job.tolerance)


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
    return SteppedTrainer(trainer, IsolatedGlobals(model))


@contextlib.contextmanager
def _offline_and_quiet() -> Iterator[None]:
    """Turns off TRL's telemetry and the progress bars of datasets."""
    datasets = importlib.import_module("datasets")
    with mock.patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True), contextlib.ExitStack() as undo:
        if not datasets.are_progress_bars_disabled():
            datasets.disable_progress_bars()
            undo.callback(datasets.enable_progress_bars)
        yield
