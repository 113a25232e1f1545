"""The engine that a Hopper GPU would choose for a GEMM. The choice depends on sizes alone, so it needs no GPU."""

import pytest
import torch

from megawatt.ops.matmul.engines import GemmWork, backends


@pytest.mark.parametrize(
    ("side", "options", "expected"),
    [
        (257, {}, "vendor"),
        (1792, {}, "vendor"),
        (1793, {}, "triton"),
        (1793, {"fused": True}, "sm90"),
        (1793, {"fp8": True}, "sm90"),
        (4096, {}, "sm90"),
        (4097, {}, "sm90"),
    ],
)
def test_the_engine_for_a_square_gemm(side, options, expected):
    work = GemmWork((), torch.bfloat16, side, side, side, **options)
    assert next(each.name for each in backends(None, None) if each.why_slower(work) is None) == expected
