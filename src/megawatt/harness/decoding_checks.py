"""Correctness checks for the decoding benchmarks, against the stock model in fp32."""

import copy
from typing import Any

import torch
from torch import Tensor

from megawatt.measure.accuracy import OUTPUT_FACTOR, check_accuracy
from megawatt.patch.integrations.transformers.decoding.decoder import Decoder

CHECKED_STEPS = 4
_INT8_ERROR = 0.15  # the relative error allowed in the logits, with random weights


@torch.no_grad()
def reference_logits(stock: Any, ids: Tensor, count: int) -> list[Tensor]:
    """Returns the logits of the last `count` positions, in the model's dtype and in fp32."""
    exact = copy.deepcopy(stock).float()
    exact.set_experts_implementation("eager")  # grouped GEMM kernels are for bf16
    return [model(ids, logits_to_keep=count, use_cache=False).logits for model in (stock, exact)]


def teacher_forced_logits_agree(decoder: Decoder, ids: Tensor, expected: list[Tensor], *, is_exact: bool) -> bool:
    """Feeds the last tokens of `ids` one at a time, and compares the logits with `reference_logits`."""
    decoder.prefill(ids[:, :-CHECKED_STEPS])
    logits = torch.stack([decoder.step(tokens) for tokens in ids[:, -CHECKED_STEPS:].t()], 1)
    baseline, exact = expected
    if is_exact:
        return check_accuracy("logits", logits.to(baseline.dtype), baseline, exact, OUTPUT_FACTOR).ok
    return bool((logits - exact).norm() < _INT8_ERROR * exact.norm())


def output_agrees(stock: Any, prompt: Tensor, output: Any, new_tokens: int, beams: int) -> bool:
    """Returns whether each new token is among the `beams` most likely after those before it, and any scores are right.

    Rounding reorders near ties, so tokens cannot be compared with stock's. Their mean shortfall in the exact logits,
    and the RMS error of the scores, may each be twice the RMS error of stock's logits.
    """
    sequences, length = getattr(output, "sequences", output), prompt.shape[1]
    if sequences.shape[1] != length + new_tokens or not torch.equal(sequences[:, :length], prompt):
        return False
    baseline, exact = reference_logits(stock, sequences[:, :-1], new_tokens)
    tolerance = OUTPUT_FACTOR * _rms(baseline - exact)
    if (eos := stock.generation_config.eos_token_id) is not None:
        exact[..., eos] = -torch.inf  # as min_new_tokens does
    chosen = exact.gather(-1, sequences[:, length:, None])
    shortfall = float((exact.topk(beams).values[..., -1:] - chosen).clamp(min=0).mean())
    scores = getattr(output, "scores", None)
    return shortfall <= tolerance and (
        not scores or _rms((torch.stack(scores, 1) - exact)[exact.isfinite()]) <= tolerance
    )


def _rms(x: Tensor) -> float:
    return float(x.square().mean().sqrt())
