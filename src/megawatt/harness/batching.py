"""Benchmarks of `generate_batch` on many prompts, with random weights and a fixed number of new tokens."""

import random
import statistics
import time
from typing import Any, NamedTuple

import torch

from megawatt.harness import models
from megawatt.harness.contenders import Selection, role_of
from megawatt.harness.decoding import mark_wrong
from megawatt.harness.decoding_checks import reference_logits
from megawatt.harness.interleaving import Budget
from megawatt.harness.results import Row, Table
from megawatt.harness.training import release_memory
from megawatt.measure.accuracy import OUTPUT_FACTOR
from megawatt.measure.roofline import Roofline
from megawatt.patch.explain import explain
from megawatt.patch.optimize import optimize
from megawatt.runtime.backends import Unsupported

_CHECKED_PROMPTS = 4
_FP8_SHORTFALL = 0.5  # of the logits' standard deviation; a random token falls short by about 4
_PRECISIONS = {"megawatt": None, "megawatt, FP8": "fp8"}


class BatchingJob(NamedTuple):
    label: str
    architecture: models.Architecture
    prompts: int
    lengths: tuple[int, int]  # the least and the greatest
    new_tokens: int
    contenders: tuple[str, ...] = ("stock", "megawatt")
    stock_prompts: int | None = None  # if all would take it minutes
    budget: Budget = Budget(3)
    device: str = "cuda"

    def inputs(self, vocab_size: int) -> list[list[int]]:
        rng = random.Random(0)
        return [rng.choices(range(vocab_size), k=rng.randint(*self.lengths)) for _ in range(self.prompts)]


JOBS = {
    "many-prompts": BatchingJob("Qwen3-0.6B shape", models.QWEN3_06B, 256, (20, 500), 64),
    "many-prompts-8b": BatchingJob(
        "Llama-3-8B shape",
        models.Architecture("llama", models.LLAMA_8B),
        1000,
        (128, 128),
        128,
        contenders=("stock", *_PRECISIONS),
        stock_prompts=128,
        budget=Budget(1),
    ),
}


def bench_batching(name: str, _: Roofline, selection: Selection) -> Table:
    job = JOBS[name]
    lengths = " to ".join(map(str, dict.fromkeys(job.lengths)))
    shape = f"{job.label}, {job.prompts:,} prompts of {lengths} tokens, {job.new_tokens} out, bf16"
    table = Table(name, shape, "generate_batch, for each 1,000 new tokens")
    if selected := list(filter(selection.selects, job.contenders)):
        release_memory()
        stock = job.architecture.build(job.device)
        for contender in selected:
            table.rows.append(row := Row(contender, role_of(contender)))
            try:
                _measure(job, stock, row)
            except Unsupported as error:
                row.note = str(error)
            release_memory()
    return table


def _measure(job: BatchingJob, stock: Any, row: Row) -> None:
    model, inputs, is_ours = models.sharing_weights(stock), job.inputs(stock.config.vocab_size), row.role == "ours"
    if is_ours:
        optimize(model, precision=_PRECISIONS[row.contender])
    elif job.stock_prompts is not None:
        inputs, row.note = inputs[: job.stock_prompts], f"on the first {job.stock_prompts} prompts"
    results: list[Any] = []

    def call(prompts: list[list[int]], new_tokens: int) -> float:
        """Returns its milliseconds. The tokens are on the host by then."""
        start = time.perf_counter()
        config = models.transformers().GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1)
        results[:] = model.generate_batch(prompts, config).values()
        return 1e3 * (time.perf_counter() - start)

    # The stock loop keeps nothing from call to call, and takes long enough to be timed once.
    call(*(inputs, job.new_tokens) if is_ours else (inputs[:2], 2))
    if job.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    times = [call(inputs, job.new_tokens) for _ in range(job.budget.runs if is_ours else 1)]
    gib = torch.cuda.max_memory_allocated() / 2**30 if job.device == "cuda" else None
    if is_ours and "stock loop" in (report := " ".join(explain(model).fallbacks.values())):
        mark_wrong(row, report)
    elif is_ours and not _outputs_agree(stock, inputs, results, job.new_tokens, _PRECISIONS[row.contender] is not None):
        mark_wrong(row, "its tokens are not the most likely ones")
    elif errors := {result.error for result in results} - {None}:
        row.add_note(f"failed: {errors.pop()}")
    else:
        row.ms, row.gib = statistics.median(times) / (len(inputs) * job.new_tokens / 1e3), gib
        row.note = "; ".join(filter(None, (f"{1e6 / row.ms:,.0f} tokens per second", row.note)))


def _outputs_agree(stock: Any, inputs: list[list[int]], results: list[Any], new_tokens: int, is_fp8: bool) -> bool:
    """Checks all lengths, and for some prompts how far the tokens fall short of the best, in the exact logits."""
    if [(each.prompt_ids, len(each.generated_tokens)) for each in results] != [(each, new_tokens) for each in inputs]:
        return False
    for result in results[:: -max((len(results) - 1) // (_CHECKED_PROMPTS - 1), 1)]:
        text = torch.tensor([result.prompt_ids + result.generated_tokens], device=stock.device)
        baseline, exact = reference_logits(stock, text[:, :-1], new_tokens)
        shortfall = (exact.amax(-1, keepdim=True) - exact.gather(-1, text[:, -new_tokens:, None])).mean()
        rounding = (baseline - exact).square().mean().sqrt()
        if not shortfall <= (_FP8_SHORTFALL * exact.std() if is_fp8 else OUTPUT_FACTOR * rounding):
            return False
    return True
