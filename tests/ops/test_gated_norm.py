"""What is particular to the gated RMSNorm: its two orders, strided heads and recomputation."""

import re

import pytest
import torch
import torch.nn.functional as F
from support import assert_values, randn, saved_bytes

import megawatt
from megawatt import ops
from megawatt.ops.gated_norm import kernel
from megawatt.ops.gated_norm.op import gated_norm
from megawatt.runtime.offline import compiling_for

pytestmark = pytest.mark.usefixtures("triton_forced")


@pytest.mark.parametrize("backend", ["triton", "reference"])
def test_both_orders_match_their_formulas(backend):
    x, gate, weight = randn(5, 48), randn(5, 48), randn(48)
    grouped = F.rms_norm((x * F.silu(gate)).view(5, 3, 16), [16], eps=1e-6).view(5, 48)
    with megawatt.use_backend(backend):
        assert_values(ops.gated_rms_norm(x, gate, weight), F.rms_norm(x, [48], weight, 1e-6) * F.silu(gate))
        assert_values(ops.gated_rms_norm(x, gate, weight, group_size=16, norm_before_gate=False), grouped * weight)


@pytest.mark.parametrize(("shape", "group_size"), [((2, 5, 3, 16), None), ((2, 5, 48), 16), ((10, 48), None)])
def test_a_gate_that_is_a_slice_of_a_projection_is_not_copied(shape, group_size, monkeypatch):
    projection, read = randn(2, 5, 80, grad=True), []
    monkeypatch.setattr(kernel, "launch", lambda _, grid, *args, **constants: read.append(args))
    gate = projection[..., 32:].view(shape)
    ops.gated_rms_norm(randn(*shape), gate, randn(shape[-1]), group_size=group_size).sum().backward()
    addresses = [[each[0].data_ptr() for each in args if isinstance(each, tuple)] for args in read]
    assert [gate.data_ptr() in each for each in addresses] == [True, True]


@pytest.mark.parametrize("flatten_heads", [False, True])
def test_a_gemm_recomputes_the_output_instead_of_saving_it(flatten_heads):
    x, gate, weight = randn(6, 2, 16, grad=True), randn(6, 2, 16, grad=True), randn(16, grad=True)
    projection = randn(8, 32 if flatten_heads else 16, grad=True)

    def layer(recompute):
        y = gated_norm(x, gate, weight, 1e-6, recompute_output=recompute, flatten_heads=flatten_heads)
        return ops.linear(y, projection)

    assert [saved_bytes(lambda r=r: layer(r), [weight, projection]) // x.nbytes for r in (False, True)] == [3, 2]
    grads = [torch.autograd.grad(layer(r).sum(), [x, gate, weight, projection]) for r in (False, True)]
    torch.testing.assert_close(*grads, atol=0, rtol=0)


def test_the_output_may_be_narrower_than_x():
    x, gate, weight = randn(5, 32), randn(5, 32, dtype=torch.bfloat16), randn(32)
    found = gated_norm(x, gate, weight, 1e-6, dtype=torch.bfloat16)
    torch.testing.assert_close(found, ops.gated_rms_norm(x, gate, weight).bfloat16())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"group_size": 5}, "must divide the 16"), ({"group_size": 0}, "at least 1"), ({"activation": None}, "one of")],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        ops.gated_rms_norm(randn(2, 16), randn(2, 16), randn(16), **options)


@pytest.mark.compile
def test_a_gate_whose_stride_is_a_multiple_of_only_8_gets_wide_loads():
    x, projection = (
        torch.empty(4096, n, dtype=torch.bfloat16, device="meta", requires_grad=True) for n in (1536, 3352)
    )
    with compiling_for("sm_90") as builds:
        y = ops.gated_rms_norm(x, projection[:, :1536], x[0].detach(), norm_before_gate=False)
        y.backward(torch.empty_like(y))
    assert [set(re.findall(r" LDG(?!DEPBAR)\S*?(\.128)? ", build.assembly)) for build in builds] == [{".128"}] * 2
