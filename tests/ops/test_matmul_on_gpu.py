"""The Hopper product: each tile with each epilogue, splits, great sizes, races and stray accesses."""

import pytest
import torch
from sanitizer import FP8_SCALES, assert_clean, each_tool
from support import assert_accurate, fenced, randn

import megawatt
from megawatt import ops
from megawatt.ops.matmul.dispatch import run_gemm
from megawatt.ops.matmul.gemm import Epilogue, GemmTerm, empty_matrix
from megawatt.ops.matmul.kernel.quantize import quantize
from megawatt.ops.matmul.operands import Fp8Layouts
from megawatt.ops.matmul.sm90 import launcher, plan
from megawatt.ops.matmul.sm90 import quantize as hopper
from megawatt.runtime.device import is_hopper
from megawatt.runtime.replay import cache as plans

pytestmark = pytest.mark.gpu
BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def _hopper():
    if not is_hopper(randn(1)):
        pytest.skip("needs a Hopper card")
    with megawatt.use_backend("sm90"):
        yield


def weights(**shapes):
    return {name: (randn(*shape) * shape[-1] ** -0.5).to(BF16).requires_grad_() for name, shape in shapes.items()}


CALLS = {
    "mlp": lambda: weights(x=(2500, 520), w1=(2100, 520), b1=(2100,), w2=(521, 2100), b2=(521,)),
    "gated_mlp": lambda: weights(x=(2500, 520), w_gate=(2104, 520), w_up=(2104, 520), w_down=(520, 2104)),
    "linear_cross_entropy": lambda: weights(x=(900, 520), weight=(9001, 520)) | {"target": torch.arange(900).cuda()},
}


each_tile = pytest.mark.parametrize("tiles", plan.STEP_TIMES, ids=lambda tiles: f"{tiles.tile_rows}x{tiles.cols}")


def force(monkeypatch, tiles, splits):
    def forced(variant, sizes, processors):
        suitable = tiles if plan._suits(variant, tiles) else next(iter(plan.STEP_TIMES))
        return plan.plan_with(suitable, splits, variant, sizes, processors)

    monkeypatch.setattr(launcher, "plan_for", forced)
    plans.forget()


@pytest.mark.parametrize("name", CALLS)
@each_tile
@pytest.mark.usefixtures("poisoned")
def test_each_tile_whole_and_split(monkeypatch, name, tiles):
    for splits in (1, 3):
        force(monkeypatch, tiles, splits)
        assert_accurate(name, CALLS[name](), "sm90")


@each_tile
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.usefixtures("poisoned")
def test_row_sums_are_exact_on_whole_numbers(monkeypatch, tiles, transposed):
    b = randn(1000, 300, dtype=BF16)
    lefts = [torch.randint(-2, 3, (rows, 1000), device="cuda").to(BF16) for rows in (333, 8, 64)]
    lefts = [a.t().contiguous().t() if transposed else a for a in lefts]
    for splits in (1, 3):
        force(monkeypatch, tiles, splits)
        terms = [GemmTerm(a, b, row_sums=None if len(a) == 8 else a.new_empty(len(a))) for a in lefts]
        run_gemm("sm90", terms, Epilogue("plain", [empty_matrix(b, len(a), 300) for a in lefts]))
        assert all(torch.equal(term.row_sums, term.a.sum(1)) for term in terms[::2])


@pytest.mark.parametrize("shape", [(300, 9000, 500), (3000, 700, 3000)], ids=["split", "whole"])
def test_a_thousand_products_give_one_result(shape):
    a, b = randn(*shape[:2], dtype=BF16), randn(*shape[1:], dtype=BF16)
    first = ops.matmul(a, b)
    assert not torch.stack([(ops.matmul(a, b) != first).any() for _ in range(1000)]).any()


@pytest.mark.parametrize("at_end", [False, True])
def test_touches_no_page_beside_its_inputs(at_end):
    inputs = weights(x=(131, 72), weight=(200, 72), bias=(200,), residual=(131, 200))
    assert_accurate("linear", {name: fenced(x, at_end) for name, x in inputs.items()}, "sm90")


@pytest.mark.whole_gpu
@pytest.mark.parametrize("backend", ["sm90", "triton"])
@pytest.mark.parametrize("width", [4096, 4097])
def test_offsets_past_32_bits(backend, width):
    x, weight = randn(524_800, 64, dtype=BF16, grad=True), randn(width, 64, dtype=BF16)
    with megawatt.use_backend(backend):
        y = ops.linear(x, weight)
    (dx,) = torch.autograd.grad(y, x, y.detach())
    for found, exact in ((y, x[-3:].double() @ weight.double().t()), (dx, y[-3:].double() @ weight.double())):
        assert (found[-3:] - exact).norm() < 0.004 * exact.norm()


RAGGED = {
    "bf16": """
    both_ways(ops.gated_mlp(randn(301, 77), randn(131, 77), randn(131, 77), randn(77, 131)))
    both_ways(ops.linear(randn(33, 5001), randn(77, 5001), randn(77), activation="relu"))
    both_ways(ops.linear_cross_entropy(randn(301, 77), randn(1001, 77), torch.arange(301, device="cuda")))
""",
    "fp8": """
    both_ways(ops.linear(randn(33, 5001), randn(77, 5001), randn(77), precision="fp8"))
    both_ways(ops.linear(randn(133, 264), randn(72, 264), randn(72), activation="gelu", precision="fp8"))
""",
}


@each_tool
@pytest.mark.parametrize("precision", RAGGED)
def test_the_sanitizer_finds_nothing_on_ragged_shapes(tool, precision):
    assert_clean(tool, f'with megawatt.use_backend("sm90"):{RAGGED[precision]}', FP8_SCALES * (precision == "fp8"))


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("kind", ["plain", "activate", "gate", "slope", "gate_slope"])
def test_the_quantiser_agrees_with_the_portable_one(kind, dtype):
    sums = [randn(300, 264, dtype=dtype) * randn(300, 1, dtype=dtype) for _ in range(1 + (kind == "gate"))]
    inputs = [randn(300, 264, dtype=dtype) for _ in range(("slope" in kind) + (kind == "gate_slope"))]
    rate = 0.25 * (kind in ("activate", "slope"))
    epilogue = Epilogue(kind, (), inputs, "gelu", rate, torch.tensor([5 << 40], device="cuda"))
    wants = [Fp8Layouts(1, 1, True), Fp8Layouts(128, 128), Fp8Layouts(0, 128)][: 1 + len(inputs)]
    assert hopper.takes(sums, epilogue)
    for want, *both in zip(wants, hopper.quantize(sums, epilogue, wants), quantize(sums, epilogue, wants), strict=True):
        for layout, sharing in enumerate(want[:2]):
            if sharing:
                found, expected = (dequantized(forms[layout], sharing) for forms in both)
                assert (found - expected).norm() < 0.02 * expected.norm()  # half of FP8's own error
        if want.sums:
            assert (both[0].sums - both[1].sums).norm() < 0.004 * both[1].sums.norm()


def dequantized(operand, sharing):
    rows, depth = operand.values.shape
    scales = operand.scales.t().repeat_interleave(sharing, 0).repeat_interleave(128, 1)
    return operand.values.float() * scales[:rows, :depth]
