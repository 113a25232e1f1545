"""Tests of SwiGLU, GeGLU, RoPE and softmax."""

import pytest
import torch
from support import assert_accurate, assert_values, randn, tensor, zeros

from megawatt import ops

pytestmark = pytest.mark.usefixtures("triton_forced")


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "mish", "relu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_activations_survive_large_inputs(activation, dtype):
    w_gate = tensor([[-1e4], [-100], [100], [1e4]], dtype, grad=True)
    identity = torch.eye(4, dtype=dtype, device=w_gate.device)
    y = ops.gated_mlp(tensor([1], dtype), w_gate, torch.ones_like(w_gate), identity, activation=activation)
    y.sum().backward()
    assert_values(y, [0, 0, 100, 1e4], atol=1e-3)
    assert_values(w_gate.grad.flatten(), [0, 0, 1, 1])


def test_the_two_forms_of_gelu_differ():
    assert_values(ops.geglu(tensor([-3]), tensor([1]), approximate="none"), -0.004050, atol=1e-6)
    assert_values(ops.geglu(tensor([-3]), tensor([1])), -0.003637, atol=1e-6)
    with pytest.raises(ValueError, match="approximate must be one of 'tanh', 'none', got 'erf'"):
        ops.geglu(tensor([-3]), tensor([1]), approximate="erf")


def test_one_saved_tensor_as_both_inputs():
    x = randn(3, 8, grad=True)
    e = x.exp()
    ours, plain = (
        torch.autograd.grad(y.sum(), x, retain_graph=True)[0]
        for y in (ops.swiglu(e, e), torch.nn.functional.silu(e) * e)
    )
    torch.testing.assert_close(ours, plain)


def test_gated_mlp_does_not_save_its_activation():
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.shape) or x, lambda x: x):
        ops.gated_mlp(randn(5, 8, grad=True), *(randn(*shape, grad=True) for shape in ((32, 8), (32, 8), (8, 32))))
    assert sizes.count((5, 32)) == 2


def test_rope_leaves_the_rest_of_a_head_and_keeps_the_layout():
    q, k = randn(2, 3, 2, 80).transpose(1, 2), randn(2, 1, 3, 80)
    rotated_q, rotated_k = ops.rope(q, k, randn(2, 3, 20), randn(2, 3, 20))
    assert torch.equal(rotated_q[..., 20:], q[..., 20:])
    assert torch.equal(rotated_k[..., 20:], k[..., 20:])
    assert rotated_q.stride() == q.stride()


@pytest.mark.parametrize("shape", [(3, 3, 16), (4, 16), (3, 15), (3, 18), (2, 1, 3, 16)])
def test_rope_refuses_tables_that_do_not_fit(shape):
    with pytest.raises(ValueError, match="cos must have shape"):
        ops.rope(zeros(2, 2, 3, 16), zeros(2, 2, 3, 16), zeros(*shape), zeros(*shape))


@pytest.mark.parametrize("width", [4, 40_000])
def test_softmax_of_a_masked_row_is_nan_and_of_large_values_is_not(width):
    x = zeros(2, width)
    x[0], x[1, -1] = -torch.inf, 1e4
    y = ops.softmax(x)
    assert y[0].isnan().all()
    assert_values(y[1, -2:], [0, 1])


def test_softmax_of_the_widest_row():
    assert_accurate("softmax", {"x": randn(1, 262_144, grad=True)})


def test_softmax_names_a_bad_dim():
    with pytest.raises(IndexError, match=r"dim must be in \[-2, 1\].*got 2"):
        ops.softmax(zeros(2, 3), 2)
