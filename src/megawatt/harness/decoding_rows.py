"""The benchmark of one decode step as the batch grows, across the change from the megakernel to a CUDA graph."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from megawatt.harness import decoding, models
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


def bench_rows(name: str, roofline: Roofline, selection: Selection) -> Table:
    """Every row is a yardstick, since a ratio between different batches would mean nothing."""
    job = decoding.JOBS["decode"]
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


def _our_row(decoder: Decoder, ids: Tensor, expected: list[Tensor]) -> Row:
    with BackendLog() as log:
        logits = teacher_forced_logits(decoder, ids, CHECKED_STEPS)
    row = Row("megawatt", "yardstick")
    row.note = "; ".join(f"by the {backend} engine" for op, backend in log.entries if op == "decode")
    if logits_agree(logits, expected):
        row.ms, row.host_ms = time_side_by_side({"": partial(decoder.step, ids[:, -1].contiguous())})[""]
    else:
        decoding.mark_wrong(row, "its logits miss the accuracy rule")
    return row


@torch.no_grad()
def _stock_row(model: Any, ids: Tensor) -> Row:
    cache = model(ids[:, :-1], use_cache=True, logits_to_keep=1).past_key_values

    def step() -> None:
        model(ids[:, -1:], past_key_values=cache)
        cache.crop(-1)  # since cuDNN builds a plan for each sequence length

    return Row("stock", "yardstick", sorted(wall_ms(step) for _ in range(5))[2])
