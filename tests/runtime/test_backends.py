import pytest
import torch
from support import randn

import megawatt
from megawatt import ops
from megawatt.ops.softmax import op as softmax_op
from megawatt.runtime.backend_log import BackendLog


def backends_used(call):
    with BackendLog() as backend_log:
        call()
    return dict(backend_log.entries)


def two_ops():
    ops.softmax(ops.rms_norm(randn(2, 8)))


def test_the_default_is_the_kernel_and_what_it_cannot_take_falls_back():
    assert backends_used(two_ops) == {"rms_norm": "triton", "softmax": "triton"}
    assert backends_used(lambda: ops.softmax(randn(2, 8).double())) == {"softmax": "reference"}
    assert backends_used(lambda: ops.softmax(randn(2, 8).to("meta"))) == {"softmax": "reference"}


def test_forcing_nests_and_may_name_ops(monkeypatch):
    with megawatt.use_backend("reference"):
        with megawatt.use_backend("triton", ops="softmax"):
            assert backends_used(two_ops) == {"rms_norm": "reference", "softmax": "triton"}
        assert backends_used(two_ops) == {"rms_norm": "reference", "softmax": "reference"}
    monkeypatch.setenv("MEGAWATT_BACKEND", "reference")
    with megawatt.use_backend("triton", ops=["rms_norm"]):
        assert backends_used(two_ops) == {"rms_norm": "triton", "softmax": "reference"}


def test_forcing_ends_whichever_thread_leaves_its_block_first():
    first, second = megawatt.use_backend("reference"), megawatt.use_backend("reference", ops="softmax")
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert backends_used(two_ops)["softmax"] == "reference"
    second.__exit__(None, None, None)
    assert backends_used(two_ops) == {"rms_norm": "triton", "softmax": "triton"}


def test_forcing_may_begin_within_a_compiled_function():
    def forced(x):
        with megawatt.use_backend("reference"):
            return ops.softmax(x)

    graphs = []
    torch.compile(forced, backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)(randn(2, 8))
    assert ["megawatt" in code for code in graphs] == [False]
    assert backends_used(two_ops) == {"rms_norm": "triton", "softmax": "triton"}


def test_a_forced_backend_never_falls_back():
    with megawatt.use_backend("triton"), pytest.raises(megawatt.Unsupported, match="got float64"):
        ops.softmax(randn(2, 8).double())
    with megawatt.use_backend("cuda"), pytest.raises(megawatt.Unsupported, match="softmax has no cuda backend"):
        ops.softmax(randn(2, 8))


def test_unknown_names_are_errors(monkeypatch):
    with pytest.raises(ValueError, match="name is 'trition'"), megawatt.use_backend("trition"):
        pass
    with pytest.raises(ValueError, match="ops names 'rmsnorm'"), megawatt.use_backend("triton", ops="rmsnorm"):
        pass
    monkeypatch.setenv("MEGAWATT_BACKEND", "fast")
    with pytest.raises(ValueError, match="MEGAWATT_BACKEND is 'fast'"):
        two_ops()


def test_the_backward_uses_the_forwards_backend(monkeypatch):
    calls, backward = [], softmax_op._kernel.backward
    monkeypatch.setattr(softmax_op._kernel, "backward", lambda *args: calls.append(1) or backward(*args))
    with megawatt.use_backend("triton"):
        y = ops.softmax(randn(2, 8, grad=True))
    with megawatt.use_backend("reference"):
        y.sum().backward()
    assert calls == [1]


def test_an_error_in_a_kernel_is_not_swallowed(monkeypatch):
    monkeypatch.setattr(softmax_op._kernel, "forward", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ops.softmax(randn(2, 8))


def test_forward_mode_is_an_error_and_not_a_lost_tangent():
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        ops.softmax(torch.autograd.forward_ad.make_dual(randn(2, 8), randn(2, 8)))


def test_the_custom_op_passes_opcheck():
    torch.library.opcheck(softmax_op._kernel.custom_op, (randn(3, 8, grad=True), torch.float32, torch.float32))
