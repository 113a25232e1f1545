"""Correctness checks for the decoding benchmarks, against the stock model in fp32."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from megawatt.harness.models import sharing_weights
from megawatt.measure.accuracy import OUTPUT_FACTOR, check_accuracy
from megawatt.patch.integrations.transformers.decoding.decoder import Decoder

CHECKED_STEPS, CHECKED_STEPS_WITH_EXPERTS = 4, 32
# The relative errors allowed in the logits, with random weights.
_INT8_ERROR, _REROUTED_STEP_ERROR = 0.15, 0.5


@torch.no_grad()
def reference_logits(stock: Any, ids: Tensor, count: int) -> list[Tensor]:
    """Returns the logits of the last `count` positions, in the model's dtype and in fp32.

    The model is left as it is, and only one layer at a time is held in fp32.
    """
    model = sharing_weights(stock)
    baseline = model(ids, logits_to_keep=count, use_cache=False).logits  # compressed-tensors expands its weights here
    if getattr(model, "is_loaded_in_4bit", False):
        model.dequantize()
    model.set_experts_implementation("eager")  # grouped GEMM kernels are for bf16
    for part in _parts_with_weights(model):
        _widen_during_calls(part)
    return [baseline, model(ids, logits_to_keep=count, use_cache=False).logits]


def _parts_with_weights(module: nn.Module) -> Iterator[nn.Module]:
    """Yields each whole decoder layer, since one may read its children's weights without calling them, and the rest."""
    if isinstance(module, nn.ModuleList):
        yield from module
    elif module._parameters:
        yield module
    else:
        for child in module.children():
            yield from _parts_with_weights(child)


def _widen_during_calls(part: nn.Module) -> None:
    originals = {weight: weight.data for weight in part.parameters() if weight.is_floating_point()}

    def widen(*_: object) -> None:
        for weight, original in originals.items():
            weight.data = original.float()

    def restore(*_: object) -> None:
        for weight, original in originals.items():
            weight.data = original

    part.register_forward_pre_hook(widen)
    part.register_forward_hook(restore)


def teacher_forced_logits(decoder: Decoder, ids: Tensor, count: int) -> Tensor:
    """Feeds the last `count` tokens of `ids` one at a time, and returns their logits, [B, count, V]."""
    decoder.prefill(ids[:, :-count])
    return torch.stack([decoder.step(tokens) for tokens in ids[:, -count:].t()], 1)


def logits_agree(logits: Tensor, expected: list[Tensor], *, is_int8: bool = False, has_experts: bool = False) -> bool:
    """Compares logits with `reference_logits`, by the accuracy rule where that applies."""
    baseline, exact = expected
    if is_int8:
        return bool((logits - exact).norm() < _INT8_ERROR * exact.norm())
    if not has_experts:
        return check_accuracy("logits", logits.to(baseline.dtype), baseline, exact, OUTPUT_FACTOR).ok
    # Rounding sends some tokens to other experts, in stock too, and those steps' errors are several times the rest's.
    # A wrong layer shows in every step, so a quarter of ours must be within the rule's factor of stock's median step.
    ours, stocks = ((each - exact).norm(dim=-1) / exact.norm(dim=-1) for each in (logits, baseline))
    return bool(ours.quantile(0.25) <= OUTPUT_FACTOR * stocks.quantile(0.5) and ours.max() < _REROUTED_STEP_ERROR)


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
