"""The layouts of RoPE that only fused programs use, and the norm before it."""

import dataclasses

import pytest
import torch
from rope_cases import CASES, heads_case
from support import DEVICE, LAYOUTS, SPECS

from megawatt.harness.check import ReferenceResults, differentiable_inputs, run_forward_backward
from megawatt.ops.rope import reference
from megawatt.ops.rope.op import rotate_heads

pytestmark = pytest.mark.usefixtures("triton_forced", "poisoned")
SPEC = dataclasses.replace(SPECS["rope"], reference=reference.rotate_heads)


def assert_accurate(inputs):
    errors = ReferenceResults(SPEC, inputs).check_accuracy(run_forward_backward(rotate_heads, inputs))
    assert errors
    assert [error for error in errors if not error.ok] == []


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_meets_the_accuracy_rule(case, dtype):
    assert_accurate(case.inputs(dtype, DEVICE))


@pytest.mark.gpu
@pytest.mark.parametrize("trains_norms", [False, True])
def test_meets_the_accuracy_rule_at_full_size(trains_norms):
    case = heads_case("", (1, 3001, 16, 8, 128), trains_norms=trains_norms, eps=1e-6)
    assert_accurate(case.inputs(torch.bfloat16, DEVICE))


@pytest.mark.parametrize("trained", [("q", "k"), ("q",), ("k_weight",), ("k", "q_weight")], ids="+".join)
def test_any_input_may_be_frozen(trained):
    inputs = heads_case("", (1, 3, 2, 1, 16), eps=1e-6).inputs(torch.float32, DEVICE)
    for name, leaf in differentiable_inputs(inputs).items():
        leaf.requires_grad_(name in trained)
    assert_accurate(inputs)
    assert [x.requires_grad for x in rotate_heads(**inputs)] == [any(x[0] == side for x in trained) for side in "qk"]


@pytest.mark.parametrize("used", [0, 1])
def test_an_unused_output_gives_its_inputs_no_gradient(used):
    inputs = heads_case("", (1, 3, 2, 1, 16), eps=1e-6).inputs(torch.float32, DEVICE)
    leaves = list(differentiable_inputs(inputs).values())
    ours, plain = (
        torch.autograd.grad(function(**inputs)[used].sum(), leaves, allow_unused=True)
        for function in (rotate_heads, reference.rotate_heads)
    )
    torch.testing.assert_close(ours, plain)


@pytest.mark.parametrize("layout", ["every other", "a chunk", "misaligned"])
def test_the_norm_takes_any_strides(layout):
    inputs = heads_case("", (2, 3, 2, 1, 16), eps=1e-6).inputs(torch.float32, DEVICE)
    tensors = {name: x for name, x in inputs.items() if torch.is_tensor(x)}
    assert_accurate(
        inputs | {name: LAYOUTS[layout](x.detach()).requires_grad_(x.requires_grad) for name, x in tensors.items()}
    )


def test_results_and_gradients_keep_the_layout_of_the_projections():
    inputs = heads_case("", (2, 3, 4, 2, 16), eps=1e-6).inputs(torch.float32, DEVICE)
    q, k = rotate_heads(**inputs)
    grads = torch.autograd.grad((q, k), (inputs["q"], inputs["k"]), (q.contiguous(), k.contiguous()))
    assert all(x.transpose(1, 2).is_contiguous() for x in (q, k, *grads))
