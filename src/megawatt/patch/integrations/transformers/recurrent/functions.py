"""Our versions of the functions that transformers' mixers call. Each runs an op, or adds it to a trace as one node.

They have the library's signatures, after the library's function itself, which gets whatever our ops do not take.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.graph.rules.recurrent import convolve
from megawatt.graph.tracer import active_tracer, zeros_like
from megawatt.ops.causal_conv.op import causal_conv1d_step
from megawatt.ops.precision import upcast
from megawatt.ops.recurrence.op import gated_delta_rule, ssd
from megawatt.ops.recurrence_step.op import gated_delta_rule_step, ssd_step
from megawatt.patch.integrations.transformers.recurrent.boundaries import LEAKS, STARTS, starts_for
from megawatt.runtime.autograd import needs_gradient
from megawatt.runtime.backend_log import FALLBACK, BackendLog
from megawatt.runtime.private import no_torch_functions
from megawatt.runtime.refusal import Refusal

Library = Callable[..., Any]
STEP = "recurrent_step"  # the kind of node that writes into its first argument
_ACTIVATIONS = {None: None, "silu": "silu", "swish": "silu"}
_NO_LIMIT = (0.0, math.inf)


def causal_conv1d_fn(
    library: Library,
    /,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **kwargs: Any,
) -> Any:
    if activation not in _ACTIVATIONS or dilation != 1 or weight.shape[1] < 2:
        _decline("its convolution has a dilation, one tap or another activation than SiLU", kwargs)
        return library(hidden_states, weight, bias, activation, *[dilation] * (dilation != 1), **kwargs)
    x = hidden_states.transpose(1, 2)
    starts = starts_for(library, x, kwargs, "seq_idx")
    if starts is not None and starts.shape[1] != x.shape[1]:  # a cache has put its past tokens first
        starts = F.pad(starts, (x.shape[1] - starts.shape[1], 0))
    return _call(convolve, zeros_like, x, weight, bias, _ACTIVATIONS[activation], starts).transpose(1, 2)


def causal_conv1d_update(
    library: Library,
    /,
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    is_step = hidden_states.shape[2] == 1 < weight.shape[1] and activation in _ACTIVATIONS
    if not is_step or needs_gradient(hidden_states, conv_state, weight, bias):
        return library(hidden_states, conv_state, weight, bias, activation)
    x = hidden_states.squeeze(2)
    return _step(_convolution_step, conv_state, x, weight, bias, _ACTIVATIONS[activation]).unsqueeze(2)


def torch_chunk_gated_delta_rule(
    library: Library,
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> Any:
    starts = starts_for(library, value, kwargs, "cu_seqlens")
    given = *_before_repeats(query, key), value, g, beta, initial_state, starts, use_qk_l2norm_in_kernel
    result = _call(_delta_rule, _like_delta_rule, *given, output_final_state)
    return result if output_final_state else (result, None)


def torch_recurrent_gated_delta_rule(
    library: Library,
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> Any:
    given = query, key, value, g, beta
    if initial_state is None or value.shape[1] != 1 or needs_gradient(*given, initial_state):
        options = initial_state, output_final_state, use_qk_l2norm_in_kernel
        return torch_chunk_gated_delta_rule(library, *given, 64, *options, **kwargs)
    # A cache that can be rolled back keeps the old one.
    state = initial_state.clone() if initial_state.dtype == torch.float32 else initial_state.float()
    out = _step(_delta_rule_step, state, value, *_before_repeats(query, key), g, beta, use_qk_l2norm_in_kernel)
    return out, state if output_final_state else None


def mamba2_split_conv1d_scan_combined(library: Library, /, *args: Any, **kwargs: Any) -> None:
    """Returns None, as the library does without mamba-ssm. The mixer then calls the convolution and the scan."""


def mamba2_chunk_scan(
    library: Library,
    /,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] = _NO_LIMIT,
    return_final_states: bool = False,
    **kwargs: Any,
) -> Any:
    if kwargs.get("z") is not None:
        _decline("its scan has a gate of its own", kwargs)
        options = D, dt_bias, initial_states, dt_softplus, dt_limit, return_final_states
        names = "D", "dt_bias", "initial_states", "dt_softplus", "dt_limit", "return_final_states"
        return library(hidden_states, dt, A, B, C, chunk_size, **dict(zip(names, options, strict=True)), **kwargs)
    starts = starts_for(library, hidden_states, kwargs, "seq_idx")
    dt = _time_step(dt, dt_bias, dt_softplus)
    dt = dt if dt_softplus and tuple(dt_limit) == _NO_LIMIT else dt.clamp(*dt_limit)
    return _call(_scan, _like_scan, hidden_states, dt, A, B, C, D, initial_states, starts, return_final_states)


def mamba2_selective_state_update(
    library: Library,
    /,
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    # The mixer expands what each head has once.
    by_head = not (dt.stride(2) or any(any(x.stride()[1:]) for x in (A, D, dt_bias) if x is not None))
    if not by_head or needs_gradient(state, hidden_states, dt, A, B, C, D, dt_bias):
        return library(state, hidden_states, dt, A, B, C, D, z=z, dt_bias=dt_bias, dt_softplus=dt_softplus, **kwargs)
    d, bias = (None if x is None else x[:, 0] for x in (D, dt_bias))
    out = _step(_scan_step, state, hidden_states, _time_step(dt[..., 0], bias, dt_softplus), A[:, 0, 0], B, C, d)
    return out if z is None else out * F.silu(z)


SCANS = (torch_chunk_gated_delta_rule, mamba2_chunk_scan)
_OTHERS = (
    causal_conv1d_fn, causal_conv1d_update, torch_recurrent_gated_delta_rule, mamba2_split_conv1d_scan_combined,
    mamba2_selective_state_update,
)  # fmt: skip
OURS: dict[str, Any] = {function.__name__: function for function in (*SCANS, *_OTHERS)}


def _call(function: Callable[..., Any], fake: Callable[..., Any], *args: Any) -> Any:
    if (tracer := active_tracer.value) is None:
        return function(*args)
    return tracer.leaf(function, fake, *args, kind="recurrent")


def _step(function: Callable[..., Tensor], state: Tensor, x: Tensor, *args: Any) -> Tensor:
    """Runs a one-token op, which updates `state` in place and returns a tensor like `x`."""
    if (tracer := active_tracer.value) is None:
        return function(state, x, *args)
    return tracer.leaf(function, lambda _, x, *__: zeros_like(x), state, x, *args, kind=STEP, is_effect=True)


def _convolution_step(state: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    return causal_conv1d_step(x, state, weight, bias, activation=activation).to(x.dtype)


def _delta_rule_step(state: Tensor, v: Tensor, q: Tensor, k: Tensor, g: Tensor, beta: Tensor, norms: bool) -> Tensor:
    q, k, x, g, beta = (each.squeeze(1) for each in (q, k, v, g, beta))
    return gated_delta_rule_step(q, k, x, g, beta, state, normalize_qk=norms).unsqueeze(1).to(v.dtype)


def _scan_step(state: Tensor, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor | None) -> Tensor:
    return ssd_step(x, dt, a, b, c, state, d=d).to(x.dtype)


def _decline(reason: str, kwargs: dict[str, Any]) -> None:
    if active_tracer.value is not None:
        raise Refusal(reason)
    BackendLog.note({(FALLBACK, f"{reason}, {LEAKS}" if STARTS in kwargs else reason)})


def _before_repeats(q: Tensor, k: Tensor) -> Sequence[Any]:
    """In a trace, returns q and k as they were before their heads were repeated, since the op reads them so."""
    if (tracer := active_tracer.value) is None:
        return q, k
    with no_torch_functions():
        nodes = [tracer.value_of(x) for x in (q, k)]
    if not all(x.kind == "repeat_interleave" and len(x.reads) == 1 and x.kwargs == {"dim": 2} for x in nodes):
        return q, k
    return [x.args[0] for x in nodes] if nodes[0].args[1:] == nodes[1].args[1:] else (q, k)


def _time_step(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = upcast(dt) if bias is None else dt + upcast(bias)
    return F.softplus(dt) if softplus else dt


def _delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None, starts: Tensor | None,
    normalize_qk: bool, return_state: bool,
) -> Any:  # fmt: skip
    options: dict[str, Any] = {"initial_state": _own(state), "return_state": return_state, "starts": starts}
    return _in_dtype(gated_delta_rule(q, k, v, g, beta, normalize_qk=normalize_qk, **options), v.dtype)


def _scan(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor | None, state: Tensor | None,
    starts: Tensor | None, return_state: bool,
) -> Any:  # fmt: skip
    result = ssd(x, dt, a, b, c, d=d, initial_state=_own(state), return_state=return_state, starts=starts)
    return _in_dtype(result, x.dtype)


def _own(state: Tensor | None) -> Tensor | None:
    """Returns a copy of a cache's state if the op may save it, since the cache then overwrites its own."""
    return state.clone() if state is not None and torch.is_grad_enabled() else state


def _in_dtype(result: Any, dtype: torch.dtype) -> Any:
    return result.to(dtype) if isinstance(result, Tensor) else (result[0].to(dtype), result[1])


def _like_delta_rule(q: Any, k: Any, v: Any, *rest: Any) -> Any:
    return _like_results(v, (k.shape[3], v.shape[3]), rest[-1])


def _like_scan(x: Any, dt: Any, a: Any, b: Any, *rest: Any) -> Any:
    return _like_results(x, (x.shape[3], b.shape[3]), rest[-1])


def _like_results(v: Any, state_shape: tuple[int, int], return_state: bool) -> Any:
    state = torch.zeros(v.shape[0], v.shape[2], *state_shape, dtype=torch.float32, device=v.device)
    return (zeros_like(v), state) if return_state else zeros_like(v)
