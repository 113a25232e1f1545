"""Routing at its extremes, and what the experts and the grouped matmul save and refuse."""

import dataclasses

import pytest
import torch
from support import DEVICE, SPECS, needs_fp8, randn

import megawatt
from megawatt import ops
from megawatt.harness.check import ReferenceResults, run_forward_backward
from megawatt.ops.matmul.kernel.groups import largest_first
from megawatt.ops.moe import reference
from megawatt.ops.moe.kernel.routing import route
from megawatt.ops.moe.op import experts
from megawatt.ops.moe.options import ExpertGate, ExpertLayer
from megawatt.ops.moe.spec import GPT_OSS, moe_case
from megawatt.ops.spec import normal

SPEC = SPECS["moe"]
ROUTINGS = {
    "all on one expert": lambda indices: torch.full_like(indices[:, :1], 2),
    "every expert": lambda indices: torch.arange(4, device=DEVICE).expand(len(indices), 4),
    "one expert twice": lambda indices: indices[:, :1].expand(-1, 2),
    "all remote": lambda indices: torch.full_like(indices, 4),
    "negative and far too large": lambda indices: torch.where(
        indices == 0, -1, torch.where(indices == 1, 2**40, indices)
    ),
}


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.usefixtures("backend", "poisoned")
def test_an_extreme_routing_is_right_and_leaves_idle_experts_a_zero_gradient(routing):
    inputs = moe_case("", (150,), 16, 24, 2, 4, biased=True).inputs(torch.bfloat16, DEVICE)
    indices = ROUTINGS[routing](inputs["indices"])
    inputs |= {"indices": indices, "weights": randn(*indices.shape).requires_grad_()}
    found = run_forward_backward(ops.moe, inputs)
    assert [error for error in ReferenceResults(SPEC, inputs).check_accuracy(found) if not error.ok] == []
    is_idle = ~torch.isin(torch.arange(4, device=DEVICE), indices)
    assert not any(x[is_idle].any() for x in found.values() if len(x) == 4)


def with_adapters(function):
    def run(x, indices, weights, w_gate_up, w_down, a1, b1, a2, b2, b_gate_up=None, b_down=None, gate="halves", **rest):
        layers = ExpertLayer(w_gate_up, b_gate_up, a1, b1), ExpertLayer(w_down, b_down, a2, b2)
        return function(x, indices, weights, *layers, ExpertGate(layout=gate), **rest)

    return run


def add_adapters(case, rank):
    count, width, hidden = case.inputs(torch.float32, "meta")["w_down"].shape
    shapes = {"a1": (rank, width), "b1": (2 * hidden, rank), "a2": (rank, hidden), "b2": (width, rank)}
    case.arguments |= {name: normal(count, *shape, std=shape[1] ** -0.5) for name, shape in shapes.items()}
    return case


@pytest.mark.parametrize(
    ("rank", "options"),
    [(4, {}), (16, {"transposed": True, "biased": True, "remote": 1}), (72, {"gate": "interleaved"})],
    ids=str,
)
@pytest.mark.usefixtures("backend", "poisoned")
def test_adapters_meet_the_accuracy_rule(rank, options):
    tokens, width, hidden = (700, 264, 200) if DEVICE == "cuda" else (37, 24, 40)
    inputs = add_adapters(moe_case("", (tokens,), width, hidden, 2, 3, **options), rank).inputs(torch.bfloat16, DEVICE)
    standard = ReferenceResults(dataclasses.replace(SPEC, reference=with_adapters(reference.experts)), inputs)
    found = run_forward_backward(with_adapters(experts), inputs)
    assert [error for error in standard.check_accuracy(found) if not error.ok] == []


FP8_CASES = {
    "a fused gate": moe_case("", (150,), 136, 128, 2, 3, biased=True, remote=1),
    "halves that share a scale": moe_case("", (40,), 264, 72, 2, 3),
    "as gpt-oss": moe_case("", (40,), 136, 200, 2, 2, biased=True, transposed=True, **GPT_OSS),
    "with adapters": add_adapters(moe_case("", (40,), 24, 256, 2, 2, transposed=True), 72),
}


@needs_fp8
@pytest.mark.parametrize("name", FP8_CASES)
@pytest.mark.usefixtures("backend", "poisoned")
def test_fp8_rounds_as_the_reference_does(name):
    inputs = FP8_CASES[name].inputs(torch.float32 if DEVICE == "cpu" else torch.float16, DEVICE)
    with torch.no_grad():  # each token and each block of the weights gets a scale of its own
        inputs["x"] *= 0.5 + torch.rand_like(inputs["x"][:, :1])
        for weight in (inputs["w_gate_up"], inputs["w_down"]):
            weight[1, 128:] *= 3
            weight[0, :, 128:] /= 3
    ours, theirs = (
        (with_adapters(experts), with_adapters(reference.experts)) if "a1" in inputs else (ops.moe, reference.moe)
    )
    found, expected = (run_forward_backward(each, inputs | {"precision": "fp8"}) for each in (ours, theirs))
    exact = run_forward_backward(theirs, inputs)
    for key, value in exact.items():
        error, allowed, apart = (
            (x - y).float().norm()
            for x, y in ((found[key], value), (expected[key], value), (found[key], expected[key]))
        )
        assert error <= 1.5 * allowed + 2e-3 * value.float().norm(), key
        # The routing weights' gradient comes from the backward's GEMM, and the reference's from the forward's.
        assert key == "dweights" or apart <= (2e-3 if DEVICE == "cpu" else 0.015) * value.float().norm(), key


@pytest.mark.parametrize("tokens", [9, 33, 333], ids=["a small block", "one block", "several"])
def test_the_sort_is_stable(tokens):
    indices = torch.randint(7, (tokens, 3), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    routing = route(indices, indices.float(), 6)
    chosen, pairs = (x[: routing.ends[-1]] for x in indices.flatten().sort(stable=True))
    assert torch.equal(routing.tokens[: len(pairs)], pairs // 3)
    assert torch.equal(routing.scores[: len(pairs)], chosen)
    assert torch.equal(routing.rows.flatten()[pairs], torch.arange(len(pairs), device=DEVICE))
    assert torch.equal(largest_first(routing.ends), chosen.bincount().argsort(descending=True, stable=True))


@pytest.mark.usefixtures("backend")
def test_it_repeats_bit_for_bit_and_saves_no_row_of_the_tokens_width():
    tokens = 3000 if DEVICE == "cuda" else 40
    inputs, saved = moe_case("", (tokens,), 64, 8, 4, 5).inputs(torch.bfloat16, DEVICE), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        first = run_forward_backward(ops.moe, inputs)
    assert max(x.numel() for x in saved if x.ndim < 3) == tokens * 64
    torch.testing.assert_close(run_forward_backward(ops.moe, inputs), first, atol=0, rtol=0)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.usefixtures("backend")
def test_a_weights_gradient_has_the_weights_layout(transposed):
    inputs = moe_case("", (9,), 16, 24, 2, 3, transposed=transposed).inputs(torch.bfloat16, DEVICE)
    weights = inputs["w_gate_up"], inputs["w_down"]
    grads = torch.autograd.grad(ops.moe(**inputs).sum(), weights)
    assert [x.stride() for x in grads] == [x.stride() for x in weights]


@pytest.mark.usefixtures("backend")
def test_a_nan_stays_in_its_own_group():
    a, b = (randn(*shape).bfloat16().requires_grad_() for shape in ((30, 16), (2, 16, 8)))
    with torch.no_grad():
        a[10:] = torch.nan
    out = ops.grouped_matmul(a, b, torch.tensor([10, 25], device=DEVICE))
    (db,) = torch.autograd.grad(out, b, out)
    assert out.isnan().any(1).tolist() == [False] * 10 + [True] * 15 + [False] * 5
    assert db.isnan().flatten(1).any(1).tolist() == [False, True]


@pytest.mark.usefixtures("triton_forced")
def test_offsets_may_begin_with_a_zero():
    a, b, offsets = randn(9, 8), randn(2, 8, 4), torch.tensor([0, 4, 9], device=DEVICE)
    assert torch.equal(ops.grouped_matmul(a, b, offsets), ops.grouped_matmul(a, b, offsets[1:]))


@pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU it is a device assertion, which test_on_gpu.py trips")
@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize("offsets", [[5, 4], [-1, 4], [4, 10], [1, 4, 9]], ids=str)
def test_bad_offsets_are_an_error(offsets, backend):
    with megawatt.use_backend(backend), pytest.raises(RuntimeError, match="offsets must"):
        ops.grouped_matmul(randn(9, 8), randn(2, 8, 4), torch.tensor(offsets))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gate": "up first"}, "gate must be one of"),
        ({"alpha": 2.0, "activation": "gelu"}, "needs activation='silu'"),
        ({"precision": "int4"}, "precision must be"),
        ({"limit": -1}, "limit must be"),
        ({"gate": None, "up_offset": 1.0}, "needs an up projection"),
        ({"gate": None}, r"w_down must have shape \[5, out, 32\]"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        ops.moe(**SPEC.samples[0].inputs(torch.float32, DEVICE) | options)


@pytest.mark.whole_gpu
@pytest.mark.gpu
@pytest.mark.usefixtures("backend")
def test_rows_past_two_to_the_31_elements_equal_their_lone_run():
    inputs = moe_case("", (70_000,), 4096, 64, 8, 16).inputs(torch.bfloat16, DEVICE)
    tail = {
        name: x[-50:].detach().requires_grad_(x.requires_grad) if len(x) == 70_000 else x for name, x in inputs.items()
    }
    results = []
    for given in (inputs, tail):
        out = ops.moe(**given)[-50:]
        grads = torch.autograd.grad(out, [given[name] for name in ("x", "weights", "w_gate_up", "w_down")], out)
        results.append([out, *(x[-50:] for x in grads)])
    for whole, alone in zip(*results, strict=True):
        assert (whole.float() - alone.float()).norm() <= 5e-3 * alone.float().norm()
