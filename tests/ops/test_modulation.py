"""The kernels of a diffusion Transformer's adaptive norms, and of the norm, rotation and joining of its heads."""

import types

import pytest
import torch
from dit_cases import (
    JOINED,
    JOINED_CASES,
    LARGE_JOINED_CASES,
    LARGE_MODULATED_CASES,
    MODULATED,
    MODULATED_CASES,
    modulated_case,
)
from support import DEVICE, needs_fp8, randn, saved_bytes

import megawatt
from megawatt.harness.check import ReferenceResults, run_forward_backward
from megawatt.ops.matmul.joined import joined_projections
from megawatt.ops.matmul.op import projections
from megawatt.ops.matmul.operands import quantized


def every(small, large):
    """Runs each case in bf16, and the small ones in fp32 too. On a GPU each is a compilation, so most are `slow`."""
    slow = [pytest.mark.slow] * (DEVICE == "cuda")
    cases = [pytest.param(x, torch.bfloat16, id=x.name, marks=slow * (at > 2)) for at, x in enumerate(small)]
    cases += [pytest.param(x, torch.float32, id=f"{x.name}, fp32", marks=slow) for x in small]
    cases += [pytest.param(x, torch.bfloat16, id=x.name, marks=pytest.mark.gpu) for x in large]
    return pytest.mark.parametrize(("case", "dtype"), cases)


def assert_accurate(functions, inputs):
    with megawatt.use_backend("triton"):
        results = run_forward_backward(functions[0], inputs)
    reference = types.SimpleNamespace(reference=functions[1], chunked_reference=None)
    assert [error for error in ReferenceResults(reference, inputs).check_accuracy(results) if not error.ok] == []


@every(MODULATED_CASES, LARGE_MODULATED_CASES)
def test_modulated_norm(case, dtype):
    assert_accurate(MODULATED, case.inputs(dtype, DEVICE))


@every(JOINED_CASES, LARGE_JOINED_CASES)
def test_join_heads(case, dtype):
    assert_accurate(JOINED, case.inputs(dtype, DEVICE))


def test_a_frozen_gate_does_not_save_what_it_multiplies():
    inputs = modulated_case("", (2, 64, 48), "residual gate scale shift", frozen=True).inputs(torch.float32, DEVICE)
    with megawatt.use_backend("triton"):
        saved = saved_bytes(lambda: MODULATED[0](**inputs), [inputs[name] for name in ("gate", "scale", "shift")])
    assert saved == 2 * 64 * (48 + 2) * 4  # the sum, and each row's mean and rstd


@needs_fp8
def test_a_modulated_norm_quantises_its_output_as_a_gemm_would():
    case = modulated_case("", (2, 5, 384), "residual gate scale shift", settings={"fp8": True})
    with megawatt.use_backend("triton"), torch.no_grad():
        y, _ = MODULATED[0](**case.inputs(torch.bfloat16, DEVICE))
        weight = torch.randn(32, 384, device=DEVICE).bfloat16()
        found, expected = (megawatt.ops.linear(x, weight, precision="fp8") for x in (y, y.clone()))
    assert quantized.get(y) is not None
    assert torch.equal(found, expected)


@pytest.mark.parametrize("precision", [None, "fp8"])
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("backend", ["triton", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("sm90", "vendor"))])
def test_projections_write_their_values_side_by_side(backend, batch, precision):
    def stream(length):
        weights = [randn(out, 128, dtype=torch.bfloat16) for out in (32, 16, 48)]
        return randn(batch, length, 128, dtype=torch.bfloat16), weights, [weight[:, 0].clone() for weight in weights]

    streams = [stream(5), stream(300 if DEVICE == "cuda" else 9)]
    with megawatt.use_backend(backend):
        try:
            text, image = (projections(*each, precision) for each in streams)
        except megawatt.Unsupported as error:
            pytest.skip(str(error))
        found = joined_projections(streams, precision)
    torch.testing.assert_close(found, [torch.cat([text[2], image[2]], 1), *text[:2], *image[:2]])
