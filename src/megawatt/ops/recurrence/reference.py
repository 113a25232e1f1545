"""The recurrence in plain PyTorch: token by token, which is the specification, and chunk by chunk.

The state is kept in fp32 or wider, and every matmul takes operands in the inputs' dtype.
"""

import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.precision import accumulator_dtype, cast_for_matmul, upcast
from megawatt.ops.recurrence.options import NORM_EPS, Recurrence, RecurrenceOptions, of_ssd
from megawatt.ops.validate import check_offset_values

# Takes q, k, v, g and beta as [B, H, T, ...], the state, and whether it is the delta rule. Returns outputs and state.
Scan = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, bool], tuple[Tensor, Tensor]]
_CHUNK = 64


def by_token(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, delta_rule: bool
) -> tuple[Tensor, Tensor]:
    outputs = []
    for q_t, k_t, v_t, g_t, beta_t in zip(*(x.split(1, 2) for x in (q, k, v, g, beta)), strict=True):
        state = state * g_t.exp()[..., None]
        error = v_t - k_t @ state.to(v.dtype) if delta_rule else v_t
        state = state + k_t.mT @ (beta_t[..., None] * error).to(v.dtype)
        outputs.append(q_t @ state.to(v.dtype))
    return torch.cat(outputs, 2), state


def by_chunk(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, delta_rule: bool
) -> tuple[Tensor, Tensor]:
    length, dtype, padding = v.shape[2], v.dtype, -v.shape[2] % _CHUNK
    q, k, v = (F.pad(x, (0, 0, 0, padding)).unflatten(2, (-1, _CHUNK)) for x in (q, k, v))
    g, beta = (F.pad(x, (0, padding)).unflatten(2, (-1, 1, _CHUNK)) for x in (g, beta))
    # Each decay has its own sum, since a difference of running sums would lose a small gate after a large one.
    weights = g.mT.expand(*g.shape[:3], _CHUNK, _CHUNK).tril(-1).cumsum(-2).exp().tril() * beta
    from_start, scores = g.mT.cumsum(-2).exp(), (q @ k.mT * weights).to(dtype)
    if delta_rule:
        identity = torch.eye(_CHUNK, dtype=g.dtype, device=g.device)
        system = (k @ k.mT * weights).tril(-1)
        inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True).to(dtype)
    each = (x.unbind(2) for x in (q, k, v, from_start, weights[..., -1:, :].mT, scores, inverse if delta_rule else v))
    outputs = []
    for q_c, k_c, error, decay, write, scores_c, inverse_c in zip(*each, strict=True):
        if delta_rule:
            error = inverse_c @ (error - decay * (k_c @ state.to(dtype))).to(dtype)
        outputs.append(decay * (q_c @ state.to(dtype)) + scores_c @ error)
        state = state * decay[..., -1:, :] + k_c.mT @ (write * error).to(dtype)
    return torch.cat(outputs, 2)[:, :, :length], state


def recurrence(given: Recurrence, options: RecurrenceOptions, scan: Scan = by_chunk) -> tuple[Tensor, Tensor]:
    q, k, v = (cast_for_matmul(x).transpose(1, 2) for x in (given.q, given.k, given.v))
    wide = accumulator_dtype(v.dtype)
    if options.normalize_qk:
        q, k = l2_normalize(q), l2_normalize(k)
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    g = given.g if given.starts is None else given.g.masked_fill(given.starts[..., None], -torch.inf)
    inputs = q, k, v, g.to(wide).mT, given.beta.to(wide).mT
    state = v.new_zeros(given.state_shape, dtype=wide) if given.initial_state is None else given.initial_state.to(wide)
    with torch.autocast(v.device.type, enabled=False):
        if given.cu_seqlens is None:
            out, state = _scan_any_length(scan, inputs, state, options.delta_rule)
        else:
            check_offset_values("cu_seqlens", given.cu_seqlens, v.shape[2])
            out, state = _scan_packed(scan, inputs, state, options.delta_rule, given.cu_seqlens.tolist())
    out = out.transpose(1, 2) * options.scale
    if given.skip is not None:
        offsets, tokens = given.cu_seqlens, torch.arange(v.shape[2], device=v.device)[:, None, None]
        skipped = given.skip[:, None] * v.transpose(1, 2)
        out = out + (skipped if offsets is None else skipped.where((tokens >= offsets[0]) & (tokens < offsets[-1]), 0))
    return out.to(v.dtype).contiguous(), state


def l2_normalize(x: Tensor) -> Tensor:
    return (x * (upcast(x).square().sum(-1, keepdim=True) + NORM_EPS).rsqrt()).to(x.dtype)


def _scan_any_length(scan: Scan, inputs: tuple[Tensor, ...], state: Tensor, delta_rule: bool) -> tuple[Tensor, Tensor]:
    q, k, v, g, beta = inputs
    if v.shape[2]:
        return scan(q, k, v, g, beta, state, delta_rule)
    nothing = sum(x.sum() for x in inputs)  # which gives each its empty gradient
    return v + nothing, state + nothing


def _scan_packed(
    scan: Scan, inputs: tuple[Tensor, ...], states: Tensor, delta_rule: bool, offsets: list[int]
) -> tuple[Tensor, Tensor]:
    outputs, finals = [], []
    for at, (begin, end) in enumerate(itertools.pairwise(offsets)):
        own = tuple(x[:, :, begin:end] for x in inputs)
        out, final = _scan_any_length(scan, own, states[at : at + 1], delta_rule)
        outputs.append(out)
        finals.append(final)
    _, _, v, _, _ = inputs
    return F.pad(torch.cat(outputs, 2), (0, 0, offsets[0], v.shape[2] - offsets[-1])), torch.cat(finals)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    initial_state: Tensor | None = None,
    return_state: bool = False,
    cu_seqlens: Tensor | None = None,
    starts: Tensor | None = None,
    scan: Scan = by_token,
) -> Tensor | tuple[Tensor, Tensor]:
    options = RecurrenceOptions(q.shape[-1] ** -0.5 if scale is None else scale, True, normalize_qk, return_state)
    out, state = recurrence(Recurrence(q, k, v, g, beta, None, initial_state, cu_seqlens, starts), options, scan)
    return (out, state) if return_state else out


def ssd(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    *,
    d: Tensor | None = None,
    initial_state: Tensor | None = None,
    return_state: bool = False,
    cu_seqlens: Tensor | None = None,
    starts: Tensor | None = None,
    scan: Scan = by_token,
) -> Tensor | tuple[Tensor, Tensor]:
    given = of_ssd(x, dt, a, b, c, d, initial_state, cu_seqlens, starts)
    out, state = recurrence(given, RecurrenceOptions(1.0, False, False, return_state), scan)
    return (out, state.mT.contiguous()) if return_state else out
