"""Calls of `rotate_heads`, for its tests in the interpreter and in the compile tier."""

import torch

from megawatt.ops.rope.options import RopeOptions
from megawatt.ops.spec import Case, normal


def heads_case(name, sizes, columns=None, *, k_dim=None, trains_norms=True, parameters=None, **options):
    """Returns a case whose q and k are views of [B, S, H, D]. `parameters` is the dtype of weights and tables."""
    batch, length, q_heads, k_heads, width = sizes
    q, k = (
        normal(batch, length, heads, dim, std=3).then(lambda x: x.transpose(1, 2))
        for heads, dim in ((q_heads, width), (k_heads, k_dim or width))
    )
    table = normal(batch, length, columns or width, learned=False, dtype=parameters)
    weight = normal(width, mean=1, std=0.3, learned=trains_norms, dtype=parameters) if "eps" in options else None
    options = RopeOptions(**{"interleaved": False, "interleaved_out": False} | options)
    return Case(name, q=q, k=k, cos=table, sin=table, q_weight=weight, k_weight=weight, options=options)


def _without_weights(case):
    return Case(case.name, **case.arguments | {"q_weight": None, "k_weight": None})


NEIGHBOURS = {"interleaved": True, "interleaved_out": True}
CASES = [
    heads_case("a norm", (2, 7, 6, 3, 128), eps=1e-6),
    heads_case("a frozen norm with an offset", (1, 5, 2, 1, 32), trains_norms=False, eps=0.1, offset=1.0),
    heads_case("fp32 weights and tables", (1, 5, 2, 1, 32), parameters=torch.float32, eps=1e-6, k_in_fp32=True),
    heads_case("a norm, partial", (2, 5, 3, 1, 40), 12, eps=0.0, offset=1.0),
    heads_case(
        "a norm, neighbours at the end", (1, 5, 2, 2, 24), 8, eps=1e-6, tables="pairs", at_end=True, **NEIGHBOURS
    ),
    _without_weights(heads_case("a norm without weights", (1, 5, 2, 1, 16), eps=1e-6)),
    heads_case("a table of pairs", (2, 5, 4, 2, 24), 12, tables="pairs"),
    heads_case("neighbours into halves", (2, 5, 3, 1, 24), 4, k_dim=8, tables="pairs", at_end=True, interleaved=True),
    heads_case("a complex table", (2, 5, 2, 1, 16), tables="complex", **NEIGHBOURS),
]
