"""Benchmarks of generate: published shapes with random weights, and always the same number of new tokens."""

import contextlib
import copy
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.harness import models
from megawatt.harness.bench import first_line
from megawatt.harness.results import Row, Table
from megawatt.harness.training import release_memory
from megawatt.measure.accuracy import judge
from megawatt.measure.resources import GIB, joules_per_call
from megawatt.measure.roofline import Roofline
from megawatt.measure.timing import time_side_by_side, wall_ms
from megawatt.patch.decoding.decoder import Decoder
from megawatt.patch.explain import explain
from megawatt.patch.optimize import optimize, restore
from megawatt.runtime.backends import use_backend

NEW_TOKENS = 256
_CHECKED_STEPS = 4
_INT8_ERROR = 0.15  # of the logits, whose weights are random


class Contender(NamedTuple):
    name: str
    options: tuple[tuple[str, Any], ...] = ()
    precision: str | None = None
    backend: str | None = None

    @property
    def is_ours(self) -> bool:
        return self.name.startswith("megawatt")


class Job(NamedTuple):
    label: str
    shape: dict[str, int]
    batch: int = 1
    prompt: int = 32
    more: tuple[Contender, ...] = ()


_1B = "Llama-3.2-1B shape"
JOBS = {
    "decode": Job(
        _1B,
        models.LLAMA_1B,
        more=(
            Contender("megawatt, top-p", (("do_sample", True), ("top_p", 0.9), ("top_k", 0))),
            Contender("megawatt, int8", precision="int8"),
            Contender("megawatt, portable engine", backend="triton"),
            Contender("torch.compile", (("cache_implementation", "static"),)),  # which makes generate compile
        ),
    ),
    "decode-long": Job(_1B, models.LLAMA_1B, prompt=8192),
    "decode-batch": Job(_1B, models.LLAMA_1B, batch=8),
    "decode-8b": Job("Llama-3-8B shape", models.LLAMA_8B),
}


def bench_decode(name: str, limits: Roofline) -> Table:
    job = JOBS[name]
    release_memory()
    shape = f"{job.label}, {job.batch} x {job.prompt} tokens in, {NEW_TOKENS} out, bf16"
    table, model = Table(name, shape, "generate, for each step"), models.llama(job.shape, "cuda", torch.bfloat16).eval()
    ids = random_prompt(model, job.batch, job.prompt + _CHECKED_STEPS)
    with torch.no_grad():
        expected = [each(ids, logits_to_keep=_CHECKED_STEPS).logits for each in (model, copy.deepcopy(model).float())]
    weight_bytes = sum(layer.weight.nbytes for layer in model.modules() if isinstance(layer, torch.nn.Linear))
    for contender in (Contender("stock"), Contender("megawatt"), *job.more):
        table.rows.append(row := Row(contender.name, "ours" if contender.is_ours else "peer"))
        restore(model)
        release_memory()
        try:
            with use_backend(contender.backend, ops="decode") if contender.backend else contextlib.nullcontext():
                table.rows += _measure(model, contender, ids, expected, row)
        except Exception as error:
            if contender.is_ours:
                raise
            row.note = first_line(error)
    for row in table.rows:
        if row.ms is not None:
            row.share = limits.memory_ms(weight_bytes / (2 if "int8" in row.contender else 1)) / row.ms
            row.note = f"{1e3 * job.batch / row.ms:,.0f} tokens a second{row.note}"
    return table


def _measure(model: Any, contender: Contender, ids: Tensor, expected: list[Tensor], row: Row) -> list[Row]:
    """Fills `row`, and returns that of the kernel alone if there is one."""
    prompt, alone = ids[:, :-_CHECKED_STEPS], []
    if contender.is_ours:
        decoder = Decoder(optimize(model, precision=contender.precision), precision=contender.precision)
        decoder.prefill(prompt)
        found = torch.stack([decoder.step(tokens) for tokens in ids[:, -_CHECKED_STEPS:].t()], 1)
        plain, exact = expected
        if contender.precision is None:
            right = judge("logits", found.to(plain.dtype), plain, exact, 2).ok
        else:
            right = bool((found - exact).norm() < _INT8_ERROR * exact.norm())
        if not right:
            row.wrong, row.note = True, "WRONG, so not timed: its logits miss the accuracy rule"
            return []
        if not contender.options and contender.backend is None:
            step = time_side_by_side({"": partial(decoder.step, ids[:, -1].contiguous())}, round_ms=60)[""]
            alone = [Row(f"{contender.name}, one step alone", "yardstick", *step)]
        del decoder
    run = generation(model, prompt, dict(contender.options))
    run()  # in full, since cuDNN makes a plan for each length that stock attention meets
    torch.cuda.reset_peak_memory_stats()
    times = [wall_ms(run)]
    times += [wall_ms(run) for _ in range(4 if times[0] < 3000 else 0)]
    row.ms, row.gib = statistics.median(times) / NEW_TOKENS, torch.cuda.max_memory_allocated() / GIB
    row.joules = (joules := joules_per_call(run, 0.6)) and joules / NEW_TOKENS
    if contender.is_ours:
        if (report := explain(model)).fallbacks.get(""):
            raise RuntimeError(f"generate did not take our loop: {report.fallbacks['']}")
        row.note = "; by the portable engine" * (contender.backend is None and report.backends["decode"] != ["cuda"])
    return alone


def random_prompt(model: Any, batch: int, length: int) -> Tensor:
    return torch.randint(model.config.vocab_size, (batch, length), generator=torch.Generator().manual_seed(0)).cuda()


def generation(model: Any, prompt: Tensor, options: dict[str, Any]) -> Callable[..., Any]:
    options = {"do_sample": False, "attention_mask": torch.ones_like(prompt), "pad_token_id": 0} | options
    return lambda count=NEW_TOKENS: model.generate(prompt, max_new_tokens=count, min_new_tokens=count, **options)


def first_call_ms() -> float:
    model = models.llama(models.LLAMA_1B, "cuda", torch.bfloat16).eval()
    return wall_ms(lambda: generation(optimize(model), random_prompt(model, 1, 32), {})())
