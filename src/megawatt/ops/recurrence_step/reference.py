"""One token of each recurrence in plain PyTorch. Sums stand in for matmuls, which autocast and TF32 would round."""

from torch import Tensor

from megawatt.ops.precision import upcast
from megawatt.ops.recurrence.reference import l2_normalize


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
    q, k = (_for_each_head(x, v.shape[1]) for x in (q, k))
    if normalize_qk:
        q, k = l2_normalize(q), l2_normalize(k)
    decayed = state * upcast(g).exp()[..., None, None]
    delta = (v - (decayed * k[..., None]).sum(-2)) * beta[..., None]
    updated = decayed + k[..., None] * delta[..., None, :]
    state.copy_(updated)
    return ((updated * q[..., None]).sum(-2) * (q.shape[-1] ** -0.5 if scale is None else scale)).to(v.dtype)


def ssd_step(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, state: Tensor, *, d: Tensor | None = None
) -> Tensor:
    b, c = (_for_each_head(each, x.shape[1])[..., None, :] for each in (b, c))
    dt = upcast(dt)
    updated = state * (dt * a).exp()[..., None, None] + (dt[..., None] * x)[..., None] * b
    state.copy_(updated)
    y = (updated * c).sum(-1)
    return (y if d is None else y + upcast(d)[:, None] * x).to(x.dtype)


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    return upcast(x).repeat_interleave(heads // x.shape[1], 1)
