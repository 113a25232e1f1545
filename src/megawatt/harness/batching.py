"""Benchmarks of `generate_batch` on many prompts, with random weights and a fixed number of new tokens."""

import random
import statistics
import time
from typing import Any, NamedTuple

import torch

from megawatt.harness import models
from megawatt.harness.contenders import Selection, role_of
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
_WARM_UP_TOKENS = 12  # enough for all prompts to have joined before the first ends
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
        stock_prompts=64,
    ),
}


def bench_batching(name: str, _: Roofline, selection: Selection) -> Table:
    release_memory()
    bench = BatchingBench(name, selection)
    bench.time()
    return bench.checked_table()


class BatchingBench:
    """One run of a job. The constructor warms up each contender, and all share the same weights."""

    def __init__(self, name: str, selection: Selection) -> None:
        self.job = job = JOBS[name]
        lengths = " to ".join(map(str, dict.fromkeys(job.lengths)))
        shape = f"{job.label}, {job.prompts:,} prompts of {lengths} tokens, {job.new_tokens} out, bf16"
        rows = [Row(each, role_of(each)) for each in job.contenders if selection.selects(each)]
        self._table = Table(name, shape, "generate_batch, for each 1,000 new tokens", rows)
        self._models, self._results = dict[str, Any](), dict[str, list[Any]]()
        if rows:
            self._stock = job.architecture.build(job.device)
            self._inputs = job.inputs(self._stock.config.vocab_size)
        for row in rows:
            try:
                self._models[row.contender] = self._warmed_up(row.contender)
            except Unsupported as error:
                row.note = str(error)

    def time(self) -> None:
        job = self.job
        # Stock goes last, since it takes nearly all of the memory.
        for row in sorted(self._table.rows, key=lambda row: row.role != "ours"):
            if row.contender not in self._models:
                continue
            model, inputs, times, runs = self._models[row.contender], self._inputs, [], job.budget.runs
            if row.role != "ours":  # it takes seconds, and keeps nothing from call to call
                inputs, runs = inputs[: job.stock_prompts], 1
                row.note = f"on the first {len(inputs)} prompts" if job.stock_prompts else ""
            if job.device == "cuda":
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
            for _ in range(runs):
                start = time.perf_counter()
                self._results[row.contender] = _generated(model, inputs, job.new_tokens)
                times.append(time.perf_counter() - start)  # the tokens are on the host by now
            row.ms = 1e6 * statistics.median(times) / (len(inputs) * job.new_tokens)
            row.gib = torch.cuda.max_memory_allocated() / 2**30 if job.device == "cuda" else None

    def checked_table(self) -> Table:
        for row in self._table.rows:
            if row.ms is None:
                continue
            if (fault := self._fault_of(row)) is None:
                row.prepend_note(f"{1e6 / row.ms:,.0f} tokens per second")
            else:
                row.mark_wrong(fault)
                row.ms = row.gib = None
        return self._table

    def _warmed_up(self, contender: str) -> Any:
        model = models.sharing_weights(self._stock)
        if contender in _PRECISIONS:
            optimize(model, precision=_PRECISIONS[contender])
            _generated(model, self._inputs, min(self.job.new_tokens, _WARM_UP_TOKENS))
        else:
            small = models.transformers().ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=1024)
            _generated(model, self._inputs[:2], 2, continuous_batching_config=small)
        return model

    def _fault_of(self, row: Row) -> str | None:
        results, model = self._results[row.contender], self._models[row.contender]
        if errors := {result.error for result in results} - {None}:
            return str(errors.pop())
        if row.role != "ours":
            return None
        if "stock loop" in (fallbacks := " ".join(explain(model).fallbacks.values())):
            return fallbacks
        in_fp8 = model if _PRECISIONS[row.contender] else None
        agree = _outputs_agree(self._stock, self._inputs, results, self.job.new_tokens, in_fp8)
        return None if agree else "its tokens are not the most likely ones"


def _generated(model: Any, prompts: list[list[int]], new_tokens: int, **options: Any) -> list[Any]:
    config = models.transformers().GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1)
    return list(model.generate_batch(prompts, config, **options).values())


@torch.no_grad()
def _outputs_agree(stock: Any, inputs: list[list[int]], results: list[Any], new_tokens: int, in_fp8: Any) -> bool:
    """Checks all lengths, and for some prompts how far the tokens fall short of the best, in the exact logits.

    That may be twice the RMS error of a plain forward pass in the same precision: stock's, or that of `in_fp8`.
    """
    if [(each.prompt_ids, len(each.generated_tokens)) for each in results] != [(each, new_tokens) for each in inputs]:
        return False
    for result in results[:: -max((len(results) - 1) // (_CHECKED_PROMPTS - 1), 1)]:
        text = torch.tensor([result.prompt_ids + result.generated_tokens], device=stock.device)
        baseline, exact = reference_logits(stock, text[:, :-1], new_tokens)
        if in_fp8 is not None:
            baseline = in_fp8(text[:, :-1], logits_to_keep=new_tokens, use_cache=False).logits
        shortfall = (exact.amax(-1, keepdim=True) - exact.gather(-1, text[:, -new_tokens:, None])).mean()
        rounding = (baseline - exact).square().mean().sqrt()
        if not shortfall <= OUTPUT_FACTOR * rounding:
            return False
    return True
