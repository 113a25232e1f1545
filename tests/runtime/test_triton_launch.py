"""A replayed launch gives Triton's C launcher the arguments that Triton's own Python would."""

import types

import pytest
import torch
import triton
from triton.backends.nvidia import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from megawatt.runtime.replay.launch_code import compiled_launch
from megawatt.runtime.replay.triton_launch import described

LAYOUT = {"swizzle": 3, "elem_size": 4, "elem_type": 7, "block_size": [4, 32], "fp4_padded": False}


@pytest.mark.skipif(
    not triton.__version__.startswith("3.6."), reason="other versions are launched through their Python"
)
@pytest.mark.parametrize("has_descriptor", [False, True])
def test_the_bare_launcher_gets_triton_s_arguments(has_descriptor, monkeypatch):
    utils, calls = types.SimpleNamespace(fill_tma_descriptor=lambda *args: args), []
    monkeypatch.setattr(triton.runtime.driver, "_active", types.SimpleNamespace(utils=utils))
    run = object.__new__(driver.CudaLauncher)
    vars(run).update(launch_cooperative_grid=False, launch_pdl=True, num_ctas=1)
    vars(run).update({f"{kind}_scratch_{what}": 0 for kind in ("global", "profile") for what in ("size", "align")})
    signature = dict(enumerate(["*fp32", "tensordesc<fp32[4, 32]>" if has_descriptor else "*fp32", "constexpr"]))
    run.launch = driver.wrap_handle_tensordesc(lambda *args: calls.append(args), signature, [LAYOUT])
    compiled = types.SimpleNamespace(run=run, function=11, packed_metadata=(4, 1, 0))

    def second(x, plain):
        return TensorDescriptor.from_tensor(x, [4, 32]) if has_descriptor else plain

    a, b, c = torch.zeros(3, 8, 32)
    kernel = types.SimpleNamespace(arg_names=["a", "b", "BLOCK"])
    launch, tensors = described(kernel, compiled, (5,), (a, second(b, b)), {"BLOCK": 16})
    assert launch.function is not run
    for x in (b, c, b):
        compiled_launch(launch, [0] * len(tensors))(99, a, x)
        run(5, 1, 1, 99, 11, (4, 1, 0), None, None, None, a.data_ptr(), second(x, x.data_ptr()), 16)
        assert calls[-2] == calls[-1]
