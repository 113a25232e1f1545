"""One launch of a product, in the terms that every engine takes: what is multiplied, and what becomes of the sums."""

import functools
import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.launch_modes import launches_skipped
from megawatt.runtime.observer import count_gemm_flops

_ENGINES = {"triton": "kernel.tiled", "sm90": "sm90.launcher", "vendor": "vendor"}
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


def run_gemm(engine: str, terms: Sequence[GemmTerm], epilogue: Epilogue) -> Tensor | None:
    """Fills the outputs. Returns a softmax's partials."""
    if launches_skipped():
        return None
    if epilogue.is_apart:
        if not all(_has_work(term) for term in terms):
            for term, output in zip(terms, epilogue.outputs, strict=True):
                run_gemm(engine, [term], epilogue._replace(outputs=[output]))
            return None
    elif epilogue.outputs[0].numel() == 0:
        return None
    elif not all(_has_work(term) for term in terms):
        terms = [term if _has_work(term) else _zero(term) for term in terms]
    if epilogue.softmax is None or epilogue.softmax.only_if is None:
        count_gemm_flops(sum(2.0 * term.a.numel() * term.b.shape[-1] for term in terms), terms[0].a.dtype)
    partials: Tensor | None = _module_of(engine).run(terms, epilogue)
    return partials


def gemm_of(engine: str, a: Tensor, b: Tensor) -> Tensor:
    """a @ b, in the dtype of b."""
    out = b.new_empty((*a.shape[:-1], b.shape[-1]))
    run_gemm(engine, [GemmTerm(a, b)], Epilogue("plain", [out]))
    return out


def empty_matrix(like: Tensor, rows: int, cols: int, dtype: torch.dtype | None = None) -> Tensor:
    """Its rows begin at multiples of 16 elements, whatever its width."""
    padded = like.new_empty((rows, ceil_div(cols, 16) * 16), dtype=dtype)
    return padded if padded.shape[1] == cols else padded[:, :cols]


def empty_scales(like: Tensor, rows: int, depth: int, sharing: int) -> Tensor:
    """For an FP8 operand in which `sharing` rows have one scale. Padded, so that a tile's are read without bounds."""
    return like.new_empty((ceil_div(depth, FP8_BLOCK), ceil_div(rows, 512) * 512 // sharing), dtype=torch.float32)


@functools.cache
def _module_of(engine: str) -> ModuleType:
    return importlib.import_module(f"megawatt.ops.matmul.{_ENGINES[engine]}")


def _has_work(term: GemmTerm) -> bool:
    return term.a.numel() > 0 and term.b.numel() > 0


def _zero(term: GemmTerm) -> GemmTerm:
    """A sum over nothing, as a sum over zeros."""
    (*batch, rows, _), cols = term.a.shape, term.b.shape[-1]
    a, b = term.a.new_zeros((*batch, rows, 16)), term.b.new_zeros((*batch, cols, 16)).mT
    if term.a_scales is None:
        return GemmTerm(a, b, term.bias)
    return GemmTerm(a, b, term.bias, empty_scales(a, rows, 1, 1).zero_(), empty_scales(b, cols, 1, FP8_BLOCK).zero_())
