"""Benchmarks of fine-tuning in a plain loop: padded batches whose length never repeats, and QLoRA."""

import importlib
import itertools
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.harness import finetuning, models
from megawatt.harness.contenders import Selection, role_of
from megawatt.harness.first_step import FirstStep, Tolerance, contender_rows
from megawatt.harness.interleaving import Budget, time_training
from megawatt.harness.liger import IsolatedGlobals, apply_liger
from megawatt.harness.random_text import random_lengths
from megawatt.harness.results import Table
from megawatt.harness.training import Trainer
from megawatt.measure.roofline import Roofline
from megawatt.measure.timing import Run
from megawatt.patch.optimize import optimize

Batch = dict[str, Tensor]
_IGNORED = -100


class LoopJob(NamedTuple):
    label: str
    architecture: models.Architecture
    rows: int
    lengths: tuple[int, int]  # the min and max number of tokens in a row; if they differ, batches are padded
    lora_config: Mapping[str, Any] | None = None  # a model with adapters is also checkpointed
    nf4: bool = False
    offloads: bool = False  # its checkpoints, to the host
    device: str = "cuda"
    warmup: int = 3
    budget: Budget = Budget(15)

    @property
    def packages(self) -> list[str]:
        return ["transformers", *["peft"] * bool(self.lora_config), *["bitsandbytes"] * self.nf4]

    def full_batch(self, length: int, seed: int = 0) -> Batch:
        """Returns random tokens, all of them labelled."""
        generator = torch.Generator().manual_seed(seed)
        tokens = torch.randint(self.architecture.shape["vocab_size"], (self.rows, length), generator=generator)
        return dict.fromkeys(("input_ids", "labels"), tokens.to(self.device))

    def batches(self, count: int) -> list[Batch]:
        if self.lengths[0] == self.lengths[1]:
            return [self.full_batch(self.lengths[0], seed) for seed in range(count)]
        batches = random_lengths({"text": self.lengths}, self.rows, count)
        return [self._padded_batch([row["text"] for row in rows], seed) for seed, rows in enumerate(batches)]

    def _padded_batch(self, lengths: list[int], seed: int) -> Batch:
        """Returns rows that are padded on the right to the longest, with no labels on their first third."""
        tokens = self.full_batch(max(lengths), seed)["input_ids"]
        positions, ends = torch.arange(max(lengths), device=self.device), tokens.new_tensor(lengths)[:, None]
        padding = positions >= ends
        return {
            "input_ids": tokens.masked_fill(padding, 0),
            "attention_mask": (~padding).long(),
            "labels": tokens.masked_fill(padding | (positions < ends // 3), _IGNORED),
        }


_SFT = finetuning.JOBS["sft"]
_RAGGED = "8 rows of 40 to 700 tokens, a third of each unlabelled"
_QLORA = "in NF4 with nested scales, fp32 adapters of rank 16, checkpointed"
_WITHOUT_DROPOUT = {**_SFT.lora_config, "lora_dropout": 0.0}
_ragged = partial(LoopJob, architecture=_SFT.architecture, rows=_SFT.rows, lengths=_SFT.columns["text"])
_qlora = partial(LoopJob, rows=2, lengths=(2048, 2048), lora_config=_WITHOUT_DROPOUT, nf4=True)
JOBS = {
    "ragged": _ragged(f"Qwen3-0.6B shape, bf16, {_RAGGED}"),
    "ragged-lora": _ragged(
        f"Qwen3-0.6B shape, bf16, fp32 adapters of rank 16 with dropout 0.05, checkpointed, {_RAGGED}",
        lora_config=_SFT.lora_config,
    ),
    "qlora": _qlora(f"Llama-3.2-1B shape {_QLORA}, 2 x 2048 tokens", models.Architecture("llama", models.LLAMA_1B)),
    "qlora-8b": _qlora(
        f"Llama-3-8B shape {_QLORA}, 2 x 2048 tokens", models.Architecture("llama", models.LLAMA_8B), budget=Budget(7)
    ),
}


class LoopTrainer(Trainer):
    """Builds a job's model for one contender, and trains it."""

    def __init__(self, job: LoopJob, contender: str) -> None:
        model = (job.architecture.build_in_nf4 if job.nf4 else job.architecture.build)(job.device)
        if job.lora_config:
            model.gradient_checkpointing_enable(**{"offload": True} if job.offloads else {})
            peft = importlib.import_module("peft")
            model = peft.get_peft_model(model, peft.LoraConfig(**job.lora_config))
        self._isolated = IsolatedGlobals(model)
        if contender == "Liger":
            with self._isolated:
                apply_liger(model)
        super().__init__((optimize(model) if role_of(contender) == "ours" else model).train())

    def backward(self, batch: dict[str, Any]) -> Tensor:
        with self._isolated:
            return super().backward(batch)

    def first_step(self, batch: Batch) -> FirstStep:
        return FirstStep(*self.step_with_metrics(batch).tolist())


def bench_loop(name: str, _: Roofline, selection: Selection) -> Table:
    job = JOBS[name]

    def start(contender: str) -> tuple[FirstStep, Run]:
        trainer = LoopTrainer(job, contender)
        batches = itertools.cycle(job.batches(job.warmup + job.budget.runs + finetuning.SPARE_BATCHES))
        return trainer.first_step(next(batches)), lambda: trainer.step(next(batches))

    table = Table(name, job.label, "training step", contender_rows(selection, job.packages))
    time_training(table.rows, start, job.warmup, job.budget, Tolerance())
    return table
