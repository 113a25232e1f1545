"""The one recurrence of which the gated delta rule and SSD are cases."""

from typing import NamedTuple

from torch import Tensor

from megawatt.ops.precision import upcast

NORM_EPS = 1e-6


class Recurrence(NamedTuple):
    """For each head and token: S = exp(g) S, then S += beta k eᵀ, and the output is scale Sᵀ q + skip v.

    e is v - Sᵀ k under the delta rule, and otherwise v.
    """

    q: Tensor  # [B, T, key heads, K]
    k: Tensor
    v: Tensor  # [B, T, H, V]
    g: Tensor  # [B, T, H]
    beta: Tensor
    skip: Tensor | None  # [H]; only without the delta rule
    initial_state: Tensor | None  # [sequences, H, K, V]
    cu_seqlens: Tensor | None
    starts: Tensor | None  # bool [B, T]: the tokens before which S is set to zero

    @property
    def state_shape(self) -> tuple[int, int, int, int]:
        sequences = len(self.v) if self.cu_seqlens is None else len(self.cu_seqlens) - 1
        return sequences, self.v.shape[2], self.k.shape[3], self.v.shape[3]


class RecurrenceOptions(NamedTuple):
    scale: float
    delta_rule: bool
    normalize_qk: bool
    return_state: bool
    engine: str = ""


def of_ssd(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor | None, initial_state: Tensor | None,
    cu_seqlens: Tensor | None, starts: Tensor | None,
) -> Recurrence:  # fmt: skip
    state = None if initial_state is None else initial_state.mT
    return Recurrence(c, b, x, dt * upcast(a), dt, d, state, cu_seqlens, starts)
