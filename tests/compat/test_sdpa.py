import pytest
import torch
import torch.nn.functional as F
from support import COMPILER, DEVICE, assert_values, randn, zeros
from torch.nn.attention import SDPBackend, sdpa_kernel

import megawatt
from megawatt.compat import scaled_dot_product_attention
from megawatt.harness.check import run_forward_backward

pytestmark = pytest.mark.usefixtures("triton_forced")


def inputs(q, k, v=None):
    return {"query": randn(*q, grad=True), "key": randn(*k, grad=True), "value": randn(*(v or k), grad=True)}


CALLS = {
    "causal, more keys": lambda: inputs((1, 2, 5, 16), (1, 2, 9, 16)) | {"is_causal": True},
    "causal, fewer keys": lambda: inputs((1, 2, 20, 16), (1, 2, 4, 16)) | {"is_causal": True, "scale": 0.3},
    "matrices": lambda: inputs((5, 8), (7, 8), (7, 3)) | {"attn_mask": randn(7) > -0.5},
    "three dimensions": lambda: inputs((3, 5, 8), (3, 7, 8)) | {"attn_mask": randn(3, 1, 7, grad=True)},
    "five dimensions": lambda: inputs((2, 2, 1, 5, 8), (2, 2, 1, 7, 8)) | {"attn_mask": randn(2, 1, 5, 7) > 1},
    "broadcast": lambda: inputs((2, 1, 5, 8), (1, 3, 7, 8), (7, 8)),
    "grouped": lambda: inputs((1, 6, 5, 8), (1, 2, 7, 8), (1, 3, 7, 8)) | {"enable_gqa": True},
    "no keys": lambda: inputs((1, 2, 5, 8), (1, 2, 0, 8)),
}


@pytest.mark.parametrize("name", CALLS)
def test_matches_pytorch(name):
    call = CALLS[name]()
    with sdpa_kernel(SDPBackend.MATH):
        expected = run_forward_backward(F.scaled_dot_product_attention, call)
    torch.testing.assert_close(run_forward_backward(scaled_dot_product_attention, call), expected, atol=1e-5, rtol=1e-4)


def test_causal_is_top_left():
    v = torch.arange(1.0, 5, device=DEVICE)[:, None].repeat(1, 1, 1, 16)
    assert_values(scaled_dot_product_attention(zeros(1, 1, 2, 16), v * 0, v, None, 0.0, True)[0, 0, :, 0], [1, 1.5])


@pytest.mark.parametrize(
    "change",
    [
        {"key": zeros(1, 2, 4, 16), "value": zeros(1, 2, 4, 16)},
        {"key": zeros(1, 4, 4, 8)},
        {"value": zeros(1, 4, 4, 16, dtype=torch.bfloat16)},
        {"attn_mask": zeros(4, 4, dtype=torch.int64)},
        {"attn_mask": zeros(3, 4)},
    ],
)
def test_a_bad_input_gets_the_error_of_pytorch(change):
    call = dict.fromkeys(("query", "key", "value"), zeros(1, 4, 4, 16)) | change
    with pytest.raises(RuntimeError) as ours:
        scaled_dot_product_attention(**call)
    with pytest.raises(RuntimeError) as theirs:
        F.scaled_dot_product_attention(**call)
    assert str(ours.value) == str(theirs.value)


def test_a_forced_backend_does_not_fall_back():
    class Wrapped(torch.Tensor):
        pass

    q = zeros(1, 1, 4, 16).as_subclass(Wrapped)
    with pytest.raises(megawatt.Unsupported, match="plain, dense tensors"):
        scaled_dot_product_attention(q, q, q)


def test_compiles_as_one_graph():
    call = CALLS["causal, more keys"]()
    compiled = torch.compile(scaled_dot_product_attention, fullgraph=True, backend=COMPILER)
    torch.testing.assert_close(
        run_forward_backward(compiled, call), run_forward_backward(scaled_dot_product_attention, call)
    )
