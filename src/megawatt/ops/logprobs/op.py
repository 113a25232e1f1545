"""token_logprobs: validation, autograd and the choice of backend."""

from typing import Any, NamedTuple

from torch import Tensor

from megawatt.ops.logprobs import reference
from megawatt.ops.logprobs.dispatch import UnplannedOp, head_dispatcher, head_work, reference_logits, trains_only_x
from megawatt.ops.logprobs.options import IGNORE_INDEX, LogprobOptions, tempered
from megawatt.ops.loss.op import check_head, check_target
from megawatt.ops.matmul.engines import GemmWork
from megawatt.ops.precision import matmul_dtype
from megawatt.ops.validate import check_number, check_softcap
from megawatt.runtime.autograd import Tensors


class TokenStatistics(NamedTuple):
    """The statistics that a trainer reads of each token's distribution. Only the first two have gradients."""

    logprobs: Tensor
    entropy: Tensor | None
    log_sum_squares: Tensor | None  # of the probabilities
    mean_logit: Tensor | None
    is_top1: Tensor | None  # whether the target is the first of the largest logits, as argmax has it


def token_logprobs(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    return_entropy: bool = False,
) -> Any:
    """Returns the fp32 log-probability of each target under a linear head, holding one chunk of the logits at a time.

    x is [..., N], weight [V, N], bias [V] and target [...]. The logits are linear(x, weight, bias) * logit_scale,
    capped as in `cross_entropy`, and then divided by `temperature`. With `return_entropy` it returns (logprobs,
    entropy), and both are differentiable. A target of -100 gives zeros.

    With a frozen head, the forward and the backward take two GEMMs together. A gradient of the head or of the entropy
    computes the logits again.
    """
    check_head(x, weight, bias)
    if check_number("temperature", temperature) <= 0:
        raise ValueError(f"temperature must be positive, got {temperature}")
    scale, cap = tempered(check_number("logit_scale", logit_scale), check_softcap(softcap), temperature)
    results = token_statistics(
        x, weight, bias, target, LogprobOptions(matmul_dtype(x), scale, cap, bool(return_entropy))
    )
    return (results.logprobs, results.entropy) if return_entropy else results.logprobs


def token_statistics(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: LogprobOptions
) -> TokenStatistics:
    """Returns the results that `options` names, and None for the others. It casts the head to the options' dtype."""
    check_target(target, x, weight.shape[0], IGNORE_INDEX)
    tensors = x, weight, bias, target
    return TokenStatistics(*_dispatch(head_work(tensors, options.matmul_dtype), *tensors, options))


def _keep(inputs: Tensors, results: Tensors, _: LogprobOptions) -> Tensors:
    return *inputs, *results[len(TokenStatistics._fields) :]


_kernel = UnplannedOp(
    "megawatt.ops.logprobs.launchers:token_logprobs", LogprobOptions,
    inputs=4, outputs=2, extras=5, returned_extras=3, keep=_keep,
)  # fmt: skip


def _run_kernel(
    engine: str, _: GemmWork, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: LogprobOptions
) -> Tensors:
    early_dx = options.early_dx and trains_only_x(x, weight, bias)
    return _kernel(x, weight, bias, target, options._replace(engine=engine, early_dx=early_dx))


def _run_reference(x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: LogprobOptions) -> Tensors:
    logits = reference_logits((x, weight, bias), options.matmul_dtype, options.logit_scale, options.softcap)
    results = reference.token_statistics(logits, target)
    wanted = True, options.entropy, options.log_sum_squares, options.mean_logit, options.is_top1
    return tuple(result if is_wanted else None for result, is_wanted in zip(results, wanted, strict=True))


_dispatch = head_dispatcher("token_logprobs", _run_kernel, _run_reference)
