"""Benchmarks of `generate` on published model shapes with random weights, for a fixed number of new tokens."""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megawatt.harness import decoding_checks as checks
from megawatt.harness import decoding_contenders as contenders
from megawatt.harness import models
from megawatt.harness.bench import why_missing
from megawatt.harness.contenders import Selection, role_of
from megawatt.harness.decoding_contenders import DecodeContender
from megawatt.harness.decoding_jobs import JOBS, LLAMA_1B, NEW_TOKENS, DecodeJob
from megawatt.harness.interleaving import Meter, time_interleaved
from megawatt.harness.results import Row, Table
from megawatt.harness.training import release_memory
from megawatt.measure.roofline import Roofline
from megawatt.measure.timing import time_side_by_side, wall_ms
from megawatt.patch.explain import explain
from megawatt.patch.integrations.transformers.decoding.decoder import Decoder
from megawatt.patch.optimize import optimize

_WARM_UP_CALLS = 2  # the second captures the prompt and records the preparation


def bench_decode(name: str, roofline: Roofline, selection: Selection) -> Table:
    job, bench = JOBS[name], _DecodeBench(JOBS[name], roofline)
    shape = f"{job.label}, {job.batch} x {job.prompt} tokens in, {job.new_tokens} out, bf16"
    table = Table(name, shape, "a call of generate" if job.times_whole_calls else "generate, for each step")
    if selected := [each for each in job.contenders if selection.selects(each.name)]:
        release_memory()
        table.rows += bench.measure(selected)
    return table


class _DecodeBench:
    """One run of a job. Contenders share the bf16 model's weights and its reference logits, made when first needed."""

    def __init__(self, job: DecodeJob, roofline: Roofline) -> None:
        self.job, self.roofline = job, roofline
        self._limits_ms: dict[str, float] = {}  # for one step, by contender
        self._steps_alone: dict[str, Row] = {}
        self._on_our_loop: dict[str, Any] = {}  # the models that must stay on it, by contender

    @functools.cached_property
    def _shared_model(self) -> Any:
        return self.job.architecture.build(self.job.device)

    @functools.cached_property
    def _shared_logits(self) -> list[Tensor]:
        return self._reference_logits(self._shared_model)

    def measure(self, selected: list[DecodeContender]) -> list[Row]:
        meters = {each.name: self._meter(each) for each in selected}
        for meter in meters.values():
            _warm_up_again(meter)
        time_interleaved(list(meters.values()), self.job.budget)
        rows = []
        for contender in selected:
            rows.append(row := meters[contender.name].row)
            model = self._on_our_loop.get(contender.name)
            if model is not None and (fallback := explain(_without_wrapper(model)).fallbacks.get("")):
                row.add_note(f"while it was timed, {fallback}")
            if row.ms is not None:
                if contender.compared_with is not None:
                    row.add_note(_comparison(row, meters[contender.compared_with].row))
                rows += self._complete(contender, row, row.ms)
        return rows

    def _meter(self, contender: DecodeContender) -> Meter:
        """Returns a meter that is ready to be timed, or whose row says why it is not."""
        job, shared_bytes = self.job, 0
        row = Row(contender.name, role_of(contender.name), note=why_missing(contender.package) or "")
        if row.note:
            return Meter(row)
        expected = None
        if contender.build is None:  # outside the meter, which would charge them to the first contender
            shared_bytes = sum(weight.nbytes for weight in self._shared_model.parameters())
            expected = self._shared_logits if row.role == "ours" and not job.may_fall_back else None
        meter = Meter(row, 1 if job.times_whole_calls else job.tokens_of(contender), shared_bytes)
        with meter.active(), contender.backend_context():
            self._prepare(contender, meter, expected)
            release_memory()
        return meter

    def _prepare(self, contender: DecodeContender, meter: Meter, expected: list[Tensor] | None) -> None:
        job, row, tokens = self.job, meter.row, self.job.tokens_of(contender)
        if contender.build is None:
            model = models.sharing_weights(self._shared_model)
        else:
            model = contender.build(job.architecture, job.device)
            expected = self._reference_logits(model) if row.role == "ours" else None
        prompt, options = self._ids(model)[:, : -job.checked_steps], {**job.options, **contender.options}
        self._limits_ms[row.contender] = self.roofline.memory_ms(bytes_per_step(model, contender.precision))
        if contender.inductor_options is not None:
            torch.compiler.reset()
            options |= contenders.compiling_options(model, job.prompt + tokens, contender.inductor_options)
        generate = generation(model, prompt, options, job.cached)

        def run() -> Any:
            with contender.backend_context():
                return generate(tokens)

        if row.role == "ours":
            optimize(model, precision=contender.precision)
        output = run()  # in full, since cuDNN builds a plan for each sequence length in stock attention
        if row.role == "ours":
            row.note, fell_back = _describe_decode_loop(model)
            if expected is None:
                beams = job.options.get("num_beams", 1)
                if not checks.output_agrees(self._shared_model, prompt, output, tokens, beams):
                    row.mark_wrong("its tokens or scores are not the stock model's")
            elif fell_back:
                row.mark_wrong("generate fell back")
            else:
                self._on_our_loop[contender.name] = model
                self._check_and_time_steps(contender, model, expected, row)
        meter.run = None if row.wrong else run

    def _check_and_time_steps(self, contender: DecodeContender, model: Any, expected: list[Tensor], row: Row) -> None:
        decoder, ids = Decoder(model, precision=contender.precision), self._ids(model)
        logits = checks.teacher_forced_logits(decoder, ids, self.job.checked_steps)
        is_int8 = contender.precision == "int8"
        if not checks.logits_agree(logits, expected, is_int8=is_int8, has_experts=self.job.has_experts):
            row.mark_wrong("its logits miss the accuracy rule")
        elif not contender.options and contender.backend is None:
            step = time_side_by_side({"": partial(decoder.step, ids[:, -1].contiguous())}, round_ms=60)[""]
            self._steps_alone[row.contender] = Row(f"{row.contender}, one step alone", "yardstick", *step)

    def _complete(self, contender: DecodeContender, row: Row, ms: float) -> list[Row]:
        """Adds the rates to a timed row, and returns the rows that follow it."""
        job, limit_ms, tokens = self.job, self._limits_ms[row.contender], self.job.tokens_of(contender)
        add_rates(row, ms / tokens if job.times_whole_calls else ms, limit_ms, job.batch)
        if tokens < job.new_tokens:
            row.add_note(f"{tokens} out")
        if (step := self._steps_alone.get(row.contender)) is None or step.ms is None:
            return []
        add_rates(step, step.ms, limit_ms, job.batch)
        note = f"the call less {tokens} steps, one of which stands for the prompt"
        beyond = Row(f"{row.contender}, beyond its steps", "yardstick", ms - tokens * step.ms, note=note)
        return [step, beyond] if job.times_whole_calls else [step]

    def _ids(self, model: Any) -> Tensor:
        return random_prompt(model, self.job.batch, self.job.cached + self.job.prompt + self.job.checked_steps)

    def _reference_logits(self, model: Any) -> list[Tensor]:
        return checks.reference_logits(_without_wrapper(model), self._ids(model), self.job.checked_steps)


def _warm_up_again(meter: Meter) -> None:
    """Repeats our warm-up, since a later contender may have patched a library, which invalidates our guards."""
    if meter.row.role == "ours" and (run := meter.run) is not None:
        with meter.active():
            for _ in range(_WARM_UP_CALLS):
                run()
            release_memory()


def add_rates(row: Row, step_ms: float, limit_ms: float, batch: int) -> None:
    row.share = limit_ms / step_ms
    row.prepend_note(f"{1e3 * batch / step_ms:,.0f} tokens per second")


def _comparison(row: Row, other: Row) -> str:
    if not (row.ms and other.ms):
        return ""
    memory = f", in {row.gib / other.gib:.0%} of its memory" if row.gib and other.gib else ""
    return f"{other.ms / row.ms:.2f}× the speed of `{other.contender}`{memory}"


def _without_wrapper(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _describe_decode_loop(model: Any) -> tuple[str, bool]:
    """Returns what ran the model's generate, and whether that was the stock loop or steps without a graph."""
    report = explain(_without_wrapper(model))
    fallback, engines = report.fallbacks.get("", ""), report.backends.get("decode", [])
    words = [*(f"by the {name} engine" for name in engines), fallback]
    return "; ".join(filter(None, words)) or "by no decode engine", bool(fallback or not engines)


def bytes_per_step(model: Any, precision: str | None = None) -> float:
    """Counts the weights that one token reads, as they are stored: no embedding table, and only its own experts."""
    config = model.config
    routed = config.num_experts_per_tok / config.num_experts if hasattr(config, "num_experts") else 1
    weights = {name: weight for name, weight in model.state_dict().items() if ".embed_tokens." not in name}
    total = sum(weight.nbytes * (routed if ".experts." in name else 1) for name, weight in weights.items())
    return float(total / 2 if precision == "int8" else total)


def random_prompt(model: Any, batch: int, length: int) -> Tensor:
    ids = torch.randint(model.config.vocab_size, (batch, length), generator=torch.Generator().manual_seed(0))
    return ids.to(model.device)


def generation(model: Any, prompt: Tensor, options: dict[str, Any], cached: int = 0) -> Callable[..., Any]:
    """Returns a call of generate. Each call starts from a KV cache of the prompt's first `cached` tokens."""
    static_cache = options.get("past_key_values")
    options = {"do_sample": False, "attention_mask": torch.ones_like(prompt), "pad_token_id": 0} | options
    if cached:
        with torch.no_grad():
            cache = model(prompt[:, :cached], use_cache=True, logits_to_keep=1).past_key_values
        options["past_key_values"] = cache

    def generate(count: int = NEW_TOKENS) -> Any:
        if cached:
            cache.crop(cached - cache.get_seq_length())
        elif static_cache is not None:
            static_cache.reset()
        return model.generate(prompt, max_new_tokens=count, min_new_tokens=count, **options)

    return generate


def first_call_ms() -> float:
    model = LLAMA_1B.build("cuda")
    return wall_ms(lambda: generation(optimize(model), random_prompt(model, 1, 32), {})())
