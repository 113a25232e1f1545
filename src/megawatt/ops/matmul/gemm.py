"""One launch of a product, in the terms that every engine takes: what is multiplied, and what becomes of the sums."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megawatt.runtime.arithmetic import ceil_div

MAX_TERMS = 3
FP8_BLOCK = 128


class GemmTerm(NamedTuple):
    """a @ b + bias. Either both have a batch dimension or neither has."""

    a: Tensor  # [M, K]
    b: Tensor  # [K, N]
    bias: Tensor | None = None  # [N]
    # For operands in FP8, whose K runs along memory. From `empty_scales`.
    a_scales: Tensor | None = None  # [K / 128, M]
    b_scales: Tensor | None = None  # [K / 128, N / 128]
    # [M], to be filled with the sums of a's rows. Only on "sm90", in 16 bits, and with an output to each term.
    row_sums: Tensor | None = None


class Epilogue(NamedTuple):
    """What is made of z, the sum of the terms, with f the activation and d the dropout's factor.

    | kind         | inputs     | outputs; those in brackets may be left out                                  |
    | plain        |            | z; or, given an output for each term, the terms                             |
    | activate     | (residual) | d f(z) + residual, (z)                                                      |
    | slope        | x          | z d f'(x), (d f(x))                                                         |
    | gate         |            | f(g) u, (g, u), for the two terms g and u of one `a`                        |
    | gate_slope   | g, u       | z u f'(g), z f(g), (f(g) u)                                                 |
    | exponentiate |            | see `SoftmaxEpilogue`                                                               |

    The first output of `plain` and `activate` may have any row stride. All others come from `empty_matrix`.
    """

    kind: str
    outputs: Sequence[Tensor]
    inputs: Sequence[Tensor] = ()
    activation: str = "identity"
    dropout: float = 0.0
    seed: Tensor | None = None
    accumulate: bool = False  # plain adds to its output, which is fp32
    softmax: "SoftmaxEpilogue | None" = None

    @property
    def is_apart(self) -> bool:
        return self.kind == "plain" and len(self.outputs) > 1


class SoftmaxEpilogue(NamedTuple):
    """The output is 2^(logit - level) times the cap's slope, where logit is scale z, or cap tanh(scale z).

    The label's column is left out, as zero. Each tile of columns leaves the maximum of its exponents and the sum of its
    powers, for each row.
    """

    labels: Tensor  # int32 [M]
    levels: Tensor  # fp32 [M]
    scale: float
    cap: float | None
    only_if: Tensor | None = None  # an int32; the launch does nothing if it is zero
    partials: Tensor | None = None  # fp32 [tiles, M, 2], from an earlier launch

    def partials_for(self, tiles: int) -> Tensor:
        return self.levels.new_empty((tiles, len(self.levels), 2)) if self.partials is None else self.partials


def empty_matrix(like: Tensor, rows: int, cols: int, dtype: torch.dtype | None = None) -> Tensor:
    """Its rows begin at multiples of 16 elements, whatever its width."""
    padded = like.new_empty((rows, ceil_div(cols, 16) * 16), dtype=dtype)
    return padded if padded.shape[1] == cols else padded[:, :cols]


def empty_scales(like: Tensor, rows: int, depth: int, sharing: int) -> Tensor:
    """For an FP8 operand in which `sharing` rows have one scale. Padded, so that a tile's are read without bounds."""
    return like.new_empty((ceil_div(depth, FP8_BLOCK), ceil_div(rows, 512) * 512 // sharing), dtype=torch.float32)
