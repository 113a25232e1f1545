"""The gated delta rule and SSD: validation, autograd and the choice of backend."""

import functools
from typing import Any

from torch import Tensor

from megawatt.ops.precision import cast_for_matmul
from megawatt.ops.recurrence import reference
from megawatt.ops.recurrence.options import Recurrence, RecurrenceOptions, of_ssd
from megawatt.ops.validate import check_number, check_tensor, count_sequences
from megawatt.runtime.autograd import KernelOp, Tensors
from megawatt.runtime.backends import Backend, Dispatcher
from megawatt.runtime.device import is_hopper, why_no_kernel

_ONE_BLOCK = 128  # of a key's columns, which the gradient of its norm needs in one program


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
) -> Any:
    """Returns Gated DeltaNet's output [B, T, H, V], for q and k [B, T, Hk, K], v [B, T, H, V], g and beta [B, T, H].

    Each head has a state S [K, V]. For each token S = exp(g) S, then S += beta k (v - Sᵀk)ᵀ, and the output is
    `scale` Sᵀq. `scale` defaults to 1 / √K. Hk divides H, and value head h reads key head h // (H / Hk).
    `normalize_qk` first divides q and k by √(sum of squares + 1e-6).

    `cu_seqlens` [N + 1] packs N sequences into a batch of one, and tokens outside them give zeros. `initial_state` is
    [B or N, H, K, V]. With `return_state`, the result is the output and the final state, in fp32. `starts`, a bool
    [B, T], also packs documents: it sets the state to zero before the tokens that it marks, as g = -inf does.
    """
    q, k, v = map(cast_for_matmul, (q, k, v))
    check_tensor("q", q)
    _check_heads("q", q, "k", k, "v", v, q)
    for name, gate in (("g", g), ("beta", beta)):
        check_tensor(name, gate, same_device_as=q, shape=v.shape[:3])
    given = Recurrence(q, k, v, g, beta, None, initial_state, cu_seqlens, starts)
    _check_state(initial_state, v, count_sequences("v", v, cu_seqlens, starts), v.shape[2], k.shape[3], v.shape[3])
    scale = q.shape[3] ** -0.5 if scale is None else check_number("scale", scale)
    out, state = _gated_delta_rule(given, RecurrenceOptions(scale, True, bool(normalize_qk), bool(return_state)))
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
) -> Any:
    """Returns Mamba-2's output [B, T, H, P], for x [B, T, H, P], dt [B, T, H], a and d [H], b and c [B, T, G, N].

    Each head has a state S [P, N]. For each token S = exp(dt a) S + dt x bᵀ, and the output is S c + d x. So `dt` is
    given after its softplus, and `a` is negative. G divides H. The states are [sequences, H, P, N], and the other
    options are those of `gated_delta_rule`.
    """
    x, b, c = map(cast_for_matmul, (x, b, c))
    check_tensor("x", x)
    _check_heads("c", c, "b", b, "x", x, x)
    check_tensor("dt", dt, same_device_as=x, shape=x.shape[:3])
    check_tensor("a", a, same_device_as=x, shape=x.shape[2:3])
    if d is not None:
        check_tensor("d", d, same_device_as=x, shape=x.shape[2:3])
    _check_state(initial_state, x, count_sequences("x", x, cu_seqlens, starts), *x.shape[2:], b.shape[3])
    given = of_ssd(x, dt, a, b, c, d, initial_state, cu_seqlens, starts)
    out, state = _ssd(given, RecurrenceOptions(1.0, False, False, bool(return_state)))
    return (out, state.mT.contiguous()) if return_state else out


def _check_heads(q_name: str, q: Tensor, k_name: str, k: Tensor, v_name: str, v: Tensor, first: Tensor) -> None:
    for name, x in ((q_name, q), (k_name, k), (v_name, v)):
        check_tensor(name, x, same_device_as=first, dtypes=(first.dtype,))
        if x.ndim != 4 or 0 in x.shape[2:]:
            raise ValueError(f"{name} must have shape [B, T, heads, D] with heads and D above 0, got {list(x.shape)}")
    check_tensor(k_name, k, shape=q.shape)
    check_tensor(v_name, v, shape=(*q.shape[:2], *v.shape[2:]))
    if v.shape[2] % q.shape[2]:
        raise ValueError(f"the {q.shape[2]} heads of {k_name} must divide the {v.shape[2]} heads of {v_name}")


def _check_state(state: Tensor | None, like: Tensor, sequences: int, *shape: int) -> None:
    if not sequences and len(like):
        raise ValueError("cu_seqlens must hold at least one sequence")
    if state is not None:
        check_tensor("initial_state", state, same_device_as=like, shape=(sequences, *shape))


def _keep(inputs: Tensors, results: Tensors, options: RecurrenceOptions) -> Tensors:
    return *Recurrence(*inputs)._replace(starts=None), *results[2:]  # type: ignore[arg-type]


_kernel = KernelOp(
    "megawatt.ops.recurrence.launchers:recurrence", RecurrenceOptions, inputs=9, outputs=2, extras=8, keep=_keep
)


def _run(engine: str, given: Recurrence, options: RecurrenceOptions) -> tuple[Any, ...]:
    if options.normalize_qk and given.k.shape[3] > _ONE_BLOCK:
        given = given._replace(q=reference.l2_normalize(given.q), k=reference.l2_normalize(given.k))
        options = options._replace(normalize_qk=False)
    return _kernel(*given, options._replace(engine=engine))


def _why_no_triton(given: Recurrence, _: RecurrenceOptions) -> str | None:
    return "it takes keys up to 256 wide" if given.k.shape[3] > 256 else why_no_kernel(*given)


def _why_no_hopper(given: Recurrence, _: RecurrenceOptions) -> str | None:
    if not is_hopper(given.v) or given.v.dtype.itemsize != 2:
        return "it takes bfloat16 and float16 on a Hopper GPU"
    if given.k.shape[3] > 128 or given.k.shape[3] % 8 or given.v.shape[3] % 8 or not given.v.numel():
        return "it takes keys up to 128 wide, widths that are multiples of 8, and at least one token"
    return why_no_kernel(*given)


_BACKENDS = (
    Backend("sm90", functools.partial(_run, "sm90"), _why_no_hopper),
    Backend("triton", functools.partial(_run, "triton"), _why_no_triton),
    Backend("reference", reference.recurrence),
)
_gated_delta_rule, _ssd = Dispatcher("gated_delta_rule", *_BACKENDS), Dispatcher("ssd", *_BACKENDS)
