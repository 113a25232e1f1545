"""Benchmarks of `generate` on published model shapes with random weights, for a fixed number of new tokens."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.harness import models
from megawatt.harness.contenders import Selection, role_of
from megawatt.harness.decoding_checks import CHECKED_STEPS, output_agrees, reference_logits, teacher_forced_logits_agree
from megawatt.harness.interleaving import Budget, Meter, time_interleaved
from megawatt.harness.results import Row, Table
from megawatt.harness.training import release_memory
from megawatt.measure.roofline import Roofline
from megawatt.measure.timing import time_side_by_side, wall_ms
from megawatt.patch.explain import explain
from megawatt.patch.integrations.transformers.decoding.decoder import Decoder
from megawatt.patch.optimize import optimize
from megawatt.runtime.backends import use_backend

NEW_TOKENS = 256


class DecodeContender(NamedTuple):
    name: str
    options: Mapping[str, Any] = {}  # passed to generate
    precision: str | None = None
    backend: str | None = None

    def backend_context(self) -> contextlib.AbstractContextManager[None]:
        return use_backend(self.backend, ops="decode") if self.backend else contextlib.nullcontext()


class DecodeJob(NamedTuple):
    label: str
    architecture: models.Architecture
    batch: int = 1
    prompt: int = 32
    cached: int = 0  # tokens before the prompt, in a KV cache that the caller passes
    new_tokens: int = NEW_TOKENS
    options: Mapping[str, Any] = {}  # passed to generate
    extra_contenders: tuple[DecodeContender, ...] = ()
    may_fall_back: bool = False  # to the stock loop; generate's output is then checked, and not Decoder's
    budget: Budget = Budget(5, seconds=3)
    device: str = "cuda"


def _never_stop(input_ids: Tensor, scores: object, **_: object) -> Tensor:
    """Acts as a stopping criterion that reads the last tokens on the host, as a user's does."""
    return torch.tensor([token < 0 for token in input_ids[:, -1].tolist()], device=input_ids.device)


_1B, _LLAMA_1B = "Llama-3.2-1B shape", models.Architecture("llama", models.LLAMA_1B)
_short = partial(DecodeJob, new_tokens=32, may_fall_back=True, budget=Budget(15, seconds=4.5))
JOBS = {
    "decode": DecodeJob(
        _1B,
        _LLAMA_1B,
        extra_contenders=(
            DecodeContender("megawatt, top-p", {"do_sample": True, "top_p": 0.9, "top_k": 0}),
            DecodeContender("megawatt, int8", precision="int8"),
            DecodeContender("megawatt, portable engine", backend="triton"),
            DecodeContender("torch.compile", {"cache_implementation": "static"}),  # which makes generate compile
        ),
    ),
    "decode-long": DecodeJob(_1B, _LLAMA_1B, prompt=8192),
    "decode-batch": DecodeJob(_1B, _LLAMA_1B, batch=8),
    "decode-8b": DecodeJob("Llama-3-8B shape", models.Architecture("llama", models.LLAMA_8B)),
    "chat-turn": _short(
        f"{_1B}, a kept KV cache of 519 tokens, a Python stopping criterion, output_scores",
        _LLAMA_1B,
        prompt=33,
        cached=519,
        options={"stopping_criteria": [_never_stop], "output_scores": True, "return_dict_in_generate": True},
    ),
    "moe-decode": _short("6 layers of the Qwen3-30B-A3B shape", models.QWEN3_30B_A3B_6_LAYERS, new_tokens=64),
    "beam": _short(f"{_1B}, 4 beams", _LLAMA_1B, options={"num_beams": 4}),
}


def bench_decode(name: str, roofline: Roofline, selection: Selection) -> Table:
    job = JOBS[name]
    shape = f"{job.label}, {job.batch} x {job.prompt} tokens in, {job.new_tokens} out, bf16"
    table = Table(name, shape, "generate, for each step")
    contenders = [
        each
        for each in (DecodeContender("stock"), DecodeContender("megawatt"), *job.extra_contenders)
        if selection.selects(each.name)
    ]
    if not contenders:
        return table
    release_memory()
    stock = job.architecture.build(job.device)
    ids = random_prompt(stock, job.batch, job.cached + job.prompt + CHECKED_STEPS)
    expected = None if job.may_fall_back else reference_logits(stock, ids, CHECKED_STEPS)
    meters = []
    for contender in contenders:
        table.rows.append(row := Row(contender.name, role_of(contender.name)))
        meters.append(meter := Meter(row))
        with meter.active(), contender.backend_context():
            table.rows += _prepare(job, contender, stock, ids, expected, meter)
            release_memory()
    time_interleaved(meters, job.budget, job.new_tokens)
    for row in table.rows:
        if row.ms is not None:
            row.share = roofline.memory_ms(_bytes_per_step(stock) / (2 if "int8" in row.contender else 1)) / row.ms
            row.note = "; ".join(filter(None, (f"{1e3 * job.batch / row.ms:,.0f} tokens per second", row.note)))
    return table


def _prepare(
    job: DecodeJob, contender: DecodeContender, stock: Any, ids: Tensor, expected: list[Tensor] | None, meter: Meter
) -> list[Row]:
    """Checks and warms up a contender on a copy of the model. Returns the row for one decode step alone, if any."""
    model, row, step_rows = copy.deepcopy(stock), meter.row, []
    generate = generation(model, ids[:, :-CHECKED_STEPS], {**job.options, **contender.options}, job.cached)

    def run() -> Any:
        with contender.backend_context():
            return generate(job.new_tokens)

    if row.role == "ours":
        optimize(model, precision=contender.precision)
    if row.role == "ours" and expected is not None:
        decoder = Decoder(model, precision=contender.precision)
        if not teacher_forced_logits_agree(decoder, ids, expected, is_exact=contender.precision is None):
            row.wrong, row.note = True, "WRONG, so not timed: its logits miss the accuracy rule"
            return []
        if not contender.options and contender.backend is None:
            step = time_side_by_side({"": partial(decoder.step, ids[:, -1].contiguous())}, round_ms=60)[""]
            step_rows = [Row(f"{contender.name}, one step alone", "yardstick", *step)]
        del decoder
    output = run()  # in full, since cuDNN builds a plan for each sequence length in stock attention
    if row.role == "ours":
        beams = job.options.get("num_beams", 1)
        if job.may_fall_back and not output_agrees(stock, ids[:, :-CHECKED_STEPS], output, job.new_tokens, beams):
            row.wrong, row.note = True, "WRONG, so not timed: its tokens or scores are not the stock model's"
            return []
        row.note = _describe_decode_loop(model, job)
    meter.run = run
    return step_rows


def _describe_decode_loop(model: Any, job: DecodeJob) -> str:
    report = explain(model)
    fallback, engines = report.fallbacks.get("", ""), report.backends.get("decode", [])
    if fallback and not job.may_fall_back:
        raise RuntimeError(f"generate fell back to the stock loop: {fallback}")
    return "; ".join(filter(None, (*(f"by the {name} engine" for name in engines), fallback))) or "by no decode engine"


def _bytes_per_step(model: Any) -> float:
    """Counts the linear layers' weights, and those of the experts that one token is routed to."""
    dense = sum(layer.weight.nbytes for layer in model.modules() if isinstance(layer, torch.nn.Linear))
    active_experts = getattr(model.config, "num_experts_per_tok", 0)
    return float(dense + sum(active_experts * weight[0].nbytes for weight in model.parameters() if weight.ndim == 3))


def random_prompt(model: Any, batch: int, length: int) -> Tensor:
    ids = torch.randint(model.config.vocab_size, (batch, length), generator=torch.Generator().manual_seed(0))
    return ids.to(model.device)


def generation(model: Any, prompt: Tensor, options: dict[str, Any], cached: int = 0) -> Callable[..., Any]:
    """Returns a call of generate. Each call starts from a KV cache of the prompt's first `cached` tokens."""
    options = {"do_sample": False, "attention_mask": torch.ones_like(prompt), "pad_token_id": 0} | options
    if cached:
        with torch.no_grad():
            cache = model(prompt[:, :cached], use_cache=True, logits_to_keep=1).past_key_values
        options["past_key_values"] = cache

    def generate(count: int = NEW_TOKENS) -> Any:
        if cached:
            cache.crop(cached - cache.get_seq_length())
        return model.generate(prompt, max_new_tokens=count, min_new_tokens=count, **options)

    return generate


def first_call_ms() -> float:
    model = _LLAMA_1B.build("cuda")
    return wall_ms(lambda: generation(optimize(model), random_prompt(model, 1, 32), {})())
