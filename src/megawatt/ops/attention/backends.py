"""Attention: autograd and the choice of backend."""

from typing import Any

import torch
from torch import Tensor

from megawatt.ops.attention import reference
from megawatt.ops.attention.block_mask.packing import pack_blocks
from megawatt.ops.attention.configs import head_dim_parts
from megawatt.ops.attention.problem import UNBOUNDED, AttentionOptions, AttentionProblem, Operands, SpanOptions
from megawatt.ops.seed import draw_seed
from megawatt.runtime import private
from megawatt.runtime.autograd import KernelOp, Tensors, needs_gradient
from megawatt.runtime.backends import Backend, Dispatcher
from megawatt.runtime.device import is_hopper, shared_bytes, why_no_kernel

MAX_HEAD_DIM = 512
_WIDE_BACKWARD_BYTES = 4 * 16 * 512 * 4  # four fp32 tiles of the fewest rows
_ROUND_LENGTH, _MANY_IMAGES = 512, 16
_MIN_HOPPER_WORK = 1 << 31  # B * H * Sq * Sk * D
_FEW_KEYS = 64 * 128  # B * H * Sk: a block of 128 for half of the SMs


def solve(problem: AttentionProblem) -> tuple[Tensor, Any]:
    """Runs the problem on the best backend. Returns the output, and the log-sum-exp if the options ask for it."""
    if problem.options.scale <= 0:
        # Kernels take the maximum of the scores before they scale them.
        problem = problem._replace(q=problem.q * problem.options.scale, options=problem.options._replace(scale=1.0))
    dispatch = dense if problem.spans is None and problem.sequences is None else _varlen
    out, lse = dispatch(problem)
    return out, lse


def _save_for_backward(inputs: Tensors, results: Tensors, _: AttentionOptions) -> Tensors:
    out, _lse, statistics = results
    return *inputs, out, statistics


def _padding(results: Any) -> Any:
    out, _lse, statistics = results
    return statistics[..., out.shape[2] :]


def _kernel_op(launchers: str) -> KernelOp:
    return KernelOp(
        launchers,
        AttentionOptions,
        inputs=len(Operands._fields),
        outputs=2,
        extras=1,
        keep=_save_for_backward,
        padding=_padding,
    )


_portable = _kernel_op("megawatt.ops.attention.kernel:attention")
_hopper = _kernel_op("megawatt.ops.attention.sm90:hopper_attention")
_sequence_spans = KernelOp(
    "megawatt.ops.attention.kernel.spans:sequence_spans", SpanOptions, inputs=2, outputs=1, keep=lambda *_: ()
)


def _arguments(problem: AttentionProblem) -> tuple[Any, ...]:
    """Returns the fields of `Operands`, then the options."""
    q, k, v, options, sinks, bias, mask, spans, sequences, slopes, q_positions, block_table, block_mask = problem
    if sequences is not None:
        (spans,) = _sequence_spans(*sequences, SpanOptions(q.shape[2], k.shape[2], options.left, options.right))
    sinks, spans, block_table = (None if x is None else x.contiguous() for x in (sinks, spans, block_table))
    seed = draw_seed(q) if options.dropout else None
    blocks = (None, None) if block_mask is None else pack_blocks(block_mask, q.shape[0], q.shape[1])
    return q, k, v, sinks, bias, mask, spans, slopes, q_positions, block_table, seed, *blocks, options


def _why_no_kernel(problem: AttentionProblem) -> str | None:
    head_dim = max(problem.q.shape[3], problem.v.shape[3])
    if head_dim > MAX_HEAD_DIM:
        return f"it takes head sizes up to {MAX_HEAD_DIM}, and got {head_dim}"
    if head_dim > 256 and problem.q.dtype == torch.float32 and (reason := _why_no_wide_backward(problem)):
        return reason
    return why_no_kernel(*problem)


def _why_no_wide_backward(problem: AttentionProblem) -> str | None:
    learned = problem.q, problem.k, problem.v, problem.sinks, problem.bias, problem.slopes
    if needs_gradient(*learned) and shared_bytes(problem.q) < _WIDE_BACKWARD_BYTES:
        return "its backward for fp32 heads over 256 needs more shared memory than this GPU has"
    return None


def _why_no_hopper(problem: AttentionProblem) -> str | None:
    q, k, v = problem[:3]
    if not is_hopper(q) or q.dtype not in (torch.bfloat16, torch.float16):
        return "it takes bfloat16 and float16 on a Hopper GPU"
    if any(x.shape[3] % 8 or not 32 < x.shape[3] <= 256 for x in (q, v)):
        return "it takes head sizes that are multiples of 8, from 40 to 256"
    if problem.slopes is not None or problem.block_table is not None:
        return "it takes no ALiBi or pages"
    if any(x is not None and x.shape[2] > 1 and x.stride(2) != 0 for x in (problem.bias, problem.mask)):
        return "it takes a bias or a mask only if it is the same for all queries"
    on_keys = problem.bias is not None or problem.mask is not None
    if on_keys + (problem.block_mask is not None) + (problem.spans is not None) > 1:
        return "it takes only one of a block mask, a bias or mask on the keys, and padded sequences"
    if q.numel() == 0 or k.numel() == 0:
        return "it takes no empty tensor"
    return why_no_kernel(*problem)


def _run_cudnn(problem: AttentionProblem) -> Tensors:
    q, k, v, options = problem[:4]
    attend = private.cudnn_attention if torch.compiler.is_compiling() else private.eager_cudnn_attention
    out = attend(q, k, v, None, needs_gradient(q, k, v), 0.0, _is_causal(problem), False, scale=options.scale)[0]
    return out, None


def _is_causal(problem: AttentionProblem) -> bool:
    return problem.options.right == 0 and problem.q.shape[2] > 1


def _why_no_cudnn(problem: AttentionProblem) -> str | None:
    q, k, v, options = problem[:4]
    if not q.is_cuda or torch.version.hip or q.dtype not in (torch.bfloat16, torch.float16):
        return "cuDNN takes bfloat16 and float16 on an NVIDIA GPU"
    optional_tensors = problem[4:]
    if any(x is not None for x in (*optional_tensors, options.softcap)) or options.dropout or options.return_lse:
        return "it takes no option but causal and scale"
    if options.left < k.shape[2] - 1 or options.right not in (0, UNBOUNDED):
        return "it takes no window"
    if _is_causal(problem) and q.shape[2] != k.shape[2]:
        return "it aligns the first query with the first key"
    if options.deterministic or torch.are_deterministic_algorithms_enabled():
        return "its backward is not deterministic"
    if q.numel() == 0 or max(q.shape[:2]) > 65535 or any(stride % 8 for x in (q, k, v) for stride in x.stride()[:3]):
        return "it takes strides that are multiples of 8, and from 1 to 65,535 sequences and heads"
    if torch.compiler.is_compiling():  # tracing cannot ask PyTorch, so keep to what is known to work
        plain = all(x.stride(3) == 1 and x.shape[2] > 1 and x.shape[3] == q.shape[3] for x in (q, k, v))
        known = is_hopper(q) and plain and q.shape[3] % 8 == 0 and q.shape[3] <= 128
        return None if known else "under torch.compile it takes heads of up to 128 on a Hopper GPU"
    if any(x.data_ptr() % 16 for x in (q, k, v)):
        return "it takes 16-byte aligned tensors"
    call = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, _is_causal(problem), q.shape[1] != k.shape[1])
    return None if torch.backends.cuda.can_use_cudnn_attention(call) else "PyTorch does not offer it for this input"


def _lengths_repeat(problem: AttentionProblem) -> bool:
    """Guesses whether these lengths recur: round ones do, as do large non-causal batches of short ones (images)."""
    (batch, _, seqlen_q, _), seqlen_k = problem.q.shape, problem.k.shape[2]
    if seqlen_q == seqlen_k < _ROUND_LENGTH and not _is_causal(problem):
        return batch >= _MANY_IMAGES
    return seqlen_q % _ROUND_LENGTH == 0 and seqlen_k % _ROUND_LENGTH == 0


def _why_cudnn_is_slower(problem: AttentionProblem) -> str | None:
    """Returns why to avoid cuDNN here, or None. The thresholds were measured on an H100 and an H200."""
    q, k = problem[:2]
    if not _lengths_repeat(problem):  # cuDNN builds a plan for each length, which costs many calls
        return "it would compile for this length"
    if not is_hopper(q):
        return None
    work, trains = q.numel() * k.shape[2], needs_gradient(q, k, problem.v)
    if work >= _MIN_HOPPER_WORK and head_dim_parts(q)[1] and not trains:
        return "it pads the head further than our Hopper kernel does"
    if work < 1 << 35:  # under 0.1 ms, where its cheaper call counts for more
        return None
    if trains and q.shape[:2].numel() * k.shape[2] <= _FEW_KEYS:
        return "its backward leaves most SMs idle with so few keys"
    if trains and 64 < q.shape[3] <= 128 and k.shape[2] < 2048 and k.shape[1] == q.shape[1]:
        return None  # without GQA it is within 2% of our kernel, and its call is cheaper
    if _is_causal(problem) or (k.shape[2] >= 2048 and (q.shape[3] <= 128 or not trains)):
        return "our Hopper kernel is faster"
    return None


def _why_hopper_is_slower(problem: AttentionProblem) -> str | None:
    """Returns why to avoid the Hopper kernels here, or None. The threshold was measured on an H100."""
    q, k, _, options = problem[:4]
    if q.numel() * min(k.shape[2], options.left + options.right + 1) < _MIN_HOPPER_WORK:
        return "its set-up, on the host and in each program, outweighs so little work"
    return None


_OWN_BACKENDS = (
    Backend("sm90", lambda problem: _hopper(*_arguments(problem)), _why_no_hopper, _why_hopper_is_slower),
    Backend("triton", lambda problem: _portable(*_arguments(problem)), _why_no_kernel),
    Backend("reference", reference.solve),
)
dense = Dispatcher("attention", Backend("vendor", _run_cudnn, _why_no_cudnn, _why_cudnn_is_slower), *_OWN_BACKENDS)
_varlen = Dispatcher("attention_varlen", *_OWN_BACKENDS)
