"""The benchmarks of one decode step as the batch grows, across the change of engine, and as it verifies a draft."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from megawatt.engines.decode.columns import MAX_POSITIONS
from megawatt.engines.decode.loop import run_step
from megawatt.harness import decoding, decoding_jobs, models
from megawatt.harness.contenders import Selection
from megawatt.harness.decoding_checks import CHECKED_STEPS, logits_agree, reference_logits, teacher_forced_logits
from megawatt.harness.results import Row, Table
from megawatt.harness.training import release_memory
from megawatt.measure.roofline import Roofline
from megawatt.measure.timing import time_side_by_side, wall_ms
from megawatt.patch.integrations.transformers.decoding.decoder import Decoder
from megawatt.patch.optimize import optimize
from megawatt.runtime.backend_log import BackendLog

BATCHES = (1, 8, 16, 17, 32, 64, 128, 256)
DRAFT_CONTEXTS = (32, 8192)


def bench_rows(name: str, roofline: Roofline, selection: Selection) -> Table:
    """Times a step at several batch sizes. Every row is a yardstick, since ratios between batches mean nothing."""
    job = decoding_jobs.JOBS["decode"]
    table = Table(name, f"{job.label}, after {job.prompt} tokens, bf16", "one step, without sampling")
    has_stock, has_ours = selection.selects("stock"), selection.selects("megawatt")
    if not (has_stock or has_ours):
        return table
    release_memory()
    stock = job.architecture.build(job.device)
    ids = decoding.random_prompt(stock, max(BATCHES), job.prompt + CHECKED_STEPS)
    limit_ms = roofline.memory_ms(decoding.bytes_per_step(stock))
    if has_ours:
        expected = reference_logits(stock, ids, CHECKED_STEPS)
        decoder = Decoder(optimize(models.sharing_weights(stock)))
    for batch in BATCHES:
        rows = [_stock_row(stock, ids[:batch])] if has_stock else []
        rows += [_our_row(decoder, ids[:batch], [each[:batch] for each in expected])] if has_ours else []
        for row in rows:
            row.contender += f", batch {batch}"
            if row.ms is not None:
                decoding.add_rates(row, row.ms, limit_ms, batch)
        table.rows += rows
    return table


def bench_draft(name: str, roofline: Roofline, selection: Selection) -> Table:
    """Times a step of one row, plain and with a whole draft. Every row is a yardstick."""
    job = decoding_jobs.JOBS["decode"]
    table = Table(name, f"{job.label}, one row, bf16", "one step, without sampling")
    if selection.selects("stock") or selection.selects("megawatt"):
        release_memory()
        stock = job.architecture.build(job.device)
        decoder = Decoder(optimize(models.sharing_weights(stock)))
        for context in DRAFT_CONTEXTS:
            ids = decoding.random_prompt(stock, 1, context + MAX_POSITIONS)
            rows = [_stock_row(stock, ids, MAX_POSITIONS)] if selection.selects("stock") else []
            for row in rows:
                row.contender += f", {MAX_POSITIONS} positions"
            for row in rows + (_draft_rows(stock, decoder, ids) if selection.selects("megawatt") else []):
                row.contender += f" after {context:,} tokens"
                table.rows.append(row)
    return table


def _our_row(decoder: Decoder, ids: Tensor, expected: list[Tensor]) -> Row:
    with BackendLog() as log:
        logits = teacher_forced_logits(decoder, ids, CHECKED_STEPS)
    row = Row("megawatt", "yardstick")
    row.note = "; ".join(f"by the {backend} engine" for op, backend in log.entries if op == "decode")
    if logits_agree(logits, expected):
        row.ms, row.host_ms = time_side_by_side({"": partial(decoder.step, ids[:, -1].contiguous())})[""]
    else:
        row.mark_wrong("its logits miss the accuracy rule")
    return row


def _draft_rows(stock: Any, decoder: Decoder, ids: Tensor) -> list[Row]:
    plain, draft = Row("megawatt, 1 position", "yardstick"), Row(f"megawatt, {MAX_POSITIONS} positions", "yardstick")
    context = ids.shape[1] - MAX_POSITIONS
    session = decoder._analyses.current().acquire(1, context, MAX_POSITIONS)
    session.prefill(ids[:, :context], [0], MAX_POSITIONS, False)

    def step(count: int) -> Tensor:
        logits = run_step(session.engine, ids[0, context : context + count], [0] * count)
        session.engine.cache.rollback([count])
        return logits

    if not logits_agree(step(MAX_POSITIONS)[None], reference_logits(stock, ids, MAX_POSITIONS)):
        draft.mark_wrong("its logits miss the accuracy rule")
        return [draft]
    times = time_side_by_side({"plain": partial(step, 1), "draft": partial(step, MAX_POSITIONS)})
    (plain.ms, plain.host_ms), (draft.ms, draft.host_ms) = times["plain"], times["draft"]
    draft.note = f"{draft.ms / plain.ms:.2f}× the time of a plain step"
    return [plain, draft]


@torch.no_grad()
def _stock_row(model: Any, ids: Tensor, count: int = 1) -> Row:
    cache = model(ids[:, :-count], use_cache=True, logits_to_keep=1).past_key_values

    def step() -> None:
        model(ids[:, -count:], past_key_values=cache)
        cache.crop(-count)  # since cuDNN builds a plan for each sequence length

    return Row("stock", "yardstick", sorted(wall_ms(step) for _ in range(5))[2])
