"""Property tests of every op, on random shapes, strides, dtypes and options. EXAMPLES=N sets the count for each."""

import os

import hypothesis
import pytest
import torch
from calls import calls
from hypothesis import strategies as st
from support import DEVICE, LAYOUTS, SPECS, every_op
from torch.utils._python_dispatch import TorchDispatchMode

import megawatt
from megawatt.harness.check import ReferenceResults, backends_of, run_forward_backward
from megawatt.measure.accuracy import GRADIENT_FACTOR, check_accuracy
from megawatt.runtime.device import KERNEL_DTYPES, is_hopper

EXAMPLES = int(os.environ.get("EXAMPLES", 60 if DEVICE == "cuda" else 8))


class GuardBands(TorchDispatchMode):
    """Fills each allocation with NaN, and puts it between two guard bands that nothing may write."""

    BAND, POISON = 512, 0xFF  # as bytes, which make a NaN of every float

    def __init__(self):
        super().__init__()
        self.bands = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if "empty" not in op.name() or not result.numel():
            return result
        size = result.untyped_storage().nbytes()
        memory = torch.full((size + 2 * self.BAND,), self.POISON, dtype=torch.uint8, device=result.device)
        self.bands += memory[: self.BAND], memory[-self.BAND :]
        return result.set_(memory.untyped_storage(), self.BAND // result.itemsize, result.shape, result.stride())

    def is_intact(self):
        return all((band == self.POISON).all() for band in self.bands)


def test_the_guard_sees_a_write_past_the_end():
    with GuardBands() as guard:
        x = torch.empty(3, device=DEVICE)
    assert x.isnan().all()
    assert guard.is_intact()
    x.as_strided([4], [1]).zero_()
    assert not guard.is_intact()


@every_op
def test_a_sample_stays_inside_its_buffers(spec):
    inputs = spec.samples[1].inputs(torch.bfloat16, DEVICE)
    with megawatt.use_backend("triton"), GuardBands() as guard:
        found = run_forward_backward(spec.op, inputs)
    assert [error for error in ReferenceResults(spec, inputs).check_accuracy(found) if not error.ok] == []
    assert guard.bands
    assert guard.is_intact()


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("spec", "backend"),
    [
        pytest.param(spec, backend, id=f"{name}-{backend}", marks=[pytest.mark.gpu] * (backend != "triton"))
        for name, spec in SPECS.items()
        for backend in backends_of(spec)
        if backend != "reference"
    ],
)
@hypothesis.settings(
    max_examples=EXAMPLES, derandomize=True, deadline=None, database=None, phases=[hypothesis.Phase.generate],
    suppress_health_check=list(hypothesis.HealthCheck),
)  # fmt: skip
@hypothesis.given(data=st.data())
def test_any_call_is_right_and_stays_in_its_buffers(spec, backend, data):
    if backend == "sm90" and not is_hopper(torch.empty(0, device=DEVICE)):
        pytest.skip("needs a Hopper GPU")
    dtype = data.draw(st.sampled_from(KERNEL_DTYPES))
    inputs = data.draw(calls(spec.name)).inputs(dtype, DEVICE)
    for name, x in inputs.items():
        if torch.is_tensor(x) and (layout := data.draw(st.sampled_from([None, None, *LAYOUTS]), name)):
            inputs[name] = LAYOUTS[layout](x.detach()).requires_grad_(x.requires_grad)
    hypothesis.note({name: (x.shape, x.requires_grad) if torch.is_tensor(x) else x for name, x in inputs.items()})
    try:
        with megawatt.use_backend(backend, ops=spec.name), GuardBands() as guard:
            found = run_forward_backward(spec.op, inputs)
    except megawatt.Unsupported:
        assert backend != "triton"
        hypothesis.reject()  # so that it does not count as an example
    assert guard.is_intact()
    # Among so few values PyTorch may be exact by luck, and a whole result may cancel: hence the floor.
    standard, floor = ReferenceResults(spec, inputs), (2 if dtype.itemsize == 2 else 16) * torch.finfo(dtype).eps
    errors = [
        check_accuracy(name, found[name], standard.baseline[name], x, GRADIENT_FACTOR, floor)
        for name, x in standard.exact.items()
    ]
    assert [error for error in errors if not error.ok] == []


@every_op
@pytest.mark.usefixtures("triton_forced")
@pytest.mark.slow
def test_its_custom_ops_pass_opcheck(spec):
    seen = {}

    class CustomOpSpy(TorchDispatchMode):
        @classmethod
        def ignore_compile_internals(cls):
            return True

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "megawatt":
                seen[op] = args
            return op(*args, **(kwargs or {}))

    torch.compiler.reset()
    with CustomOpSpy():
        run_forward_backward(
            torch.compile(spec.op, backend="eager", fullgraph=True), spec.samples[0].inputs(torch.float32, DEVICE)
        )
    assert any(op.name().endswith("_backward") for op in seen)
    for op, args in seen.items():
        differentiable = not op.name().endswith("_backward")
        detached = torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda x, keep=differentiable: x.detach().requires_grad_(keep and x.requires_grad), args
        )
        torch.library.opcheck(
            op,
            detached,
            test_utils=("test_schema", "test_autograd_registration", "test_faketensor", "test_aot_dispatch_static"),
        )
