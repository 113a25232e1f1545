"""The one-token recurrences: validation and the choice of backend."""

from typing import cast

from torch import Tensor

from megawatt.ops.in_place import check_updatable, step_dispatcher
from megawatt.ops.recurrence_step import reference
from megawatt.ops.validate import check_number, check_tensor


def gated_delta_rule_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
) -> Tensor:
    """Runs one token of the gated delta rule, updates `state` [B, H, K, V] in place, and returns scale * stateᵀ q.

    The state is multiplied by exp(g), and then gains beta k (v - stateᵀ k)ᵀ. q and k are [B, Hk, K], v and the result
    [B, H, V], and g and beta [B, H]. Value head h reads key head h // (H // Hk). `scale` defaults to K ** -0.5.
    `normalize_qk` first multiplies q and k by rsqrt(sum of squares + 1e-6). It has no backward.
    """
    _check_heads("v", v, "q", q)
    batch, heads, _ = v.shape
    check_tensor("k", k, same_device_as=v, shape=q.shape)
    check_tensor("g", g, same_device_as=v, shape=(batch, heads))
    check_tensor("beta", beta, same_device_as=v, shape=(batch, heads))
    check_tensor("state", state, same_device_as=v, shape=(batch, heads, q.shape[2], v.shape[2]))
    check_updatable("gated_delta_rule_step", state, q, k, v, g, beta)
    scale = q.shape[2] ** -0.5 if scale is None else check_number("scale", scale)
    return cast(Tensor, _dispatch_delta(state, q, k, v, g, beta, scale, bool(normalize_qk)))


def ssd_step(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, state: Tensor, *, d: Tensor | None = None
) -> Tensor:
    """Runs one token of Mamba-2: sets `state` to exp(dt a) state + dt x bᵀ in place, and returns state c + d x.

    x and the result are [B, H, P], dt is [B, H] and already positive, a and d are [H], b and c [B, G, N], and state
    [B, H, P, N]. Head h reads group h // (H // G). It has no backward.
    """
    _check_heads("x", x, "b", b)
    check_tensor("c", c, same_device_as=x, shape=b.shape)
    check_tensor("dt", dt, same_device_as=x, shape=x.shape[:2])
    check_tensor("a", a, same_device_as=x, shape=x.shape[1:2])
    if d is not None:
        check_tensor("d", d, same_device_as=x, shape=a.shape)
    check_tensor("state", state, same_device_as=x, shape=(*x.shape, b.shape[2]))
    check_updatable("ssd_step", state, x, dt, a, b, c, d)
    return cast(Tensor, _dispatch_ssd(state, x, dt, a, b, c, d))


def _check_heads(value_name: str, values: Tensor, key_name: str, keys: Tensor) -> None:
    check_tensor(value_name, values)
    check_tensor(key_name, keys, same_device_as=values)
    if values.ndim != 3:
        raise ValueError(f"{value_name} must have shape [batch, heads, width], got {list(values.shape)}")
    batch, heads, _ = values.shape
    if keys.ndim != 3 or keys.shape[0] != batch or 0 in keys.shape[1:] or heads % keys.shape[1]:
        raise ValueError(f"{key_name} must have shape [{batch}, a divisor of {heads}, width], got {list(keys.shape)}")


def _delta_reference(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float, normalize_qk: bool
) -> Tensor:
    return reference.gated_delta_rule_step(q, k, v, g, beta, state, scale=scale, normalize_qk=normalize_qk)


def _ssd_reference(state: Tensor, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor | None) -> Tensor:
    return reference.ssd_step(x, dt, a, b, c, state, d=d)


_KERNELS = "megawatt.ops.recurrence_step.kernel"
_dispatch_delta = step_dispatcher("gated_delta_rule_step", _KERNELS, _delta_reference)
_dispatch_ssd = step_dispatcher("ssd_step", _KERNELS, _ssd_reference)
