"""The one-token ops, which update a state in place."""

import pytest
import torch
from support import COMPILER, LAYOUTS, assert_values, randn, tensor

import megawatt
from megawatt import ops
from megawatt.measure.accuracy import OUTPUT_FACTOR, check_accuracy
from megawatt.runtime.offline import compiling_for
from megawatt.runtime.targets import TARGETS

pytestmark = pytest.mark.usefixtures("triton_forced")
BF16, FP32 = torch.bfloat16, torch.float32
SHAPES = {
    "causal_conv1d_step": {"x": (2, 150), "state": (2, 150, 4), "weight": (150, 4), "bias": (150,)},
    "gated_delta_rule_step": {
        "q": (2, 2, 100), "k": (2, 2, 100), "v": (2, 4, 40), "g": (2, 4), "beta": (2, 4), "state": (2, 4, 100, 40),
    },
    "ssd_step": {
        "x": (2, 4, 40), "dt": (2, 4), "a": (4,), "b": (2, 2, 100), "c": (2, 2, 100), "state": (2, 4, 40, 100),
        "d": (4,),
    },
}  # fmt: skip
OPTIONS = {"causal_conv1d_step": {"activation": "silu"}, "gated_delta_rule_step": {"normalize_qk": True}}
every_step = pytest.mark.parametrize("name", SHAPES)


def inputs_of(name, dtype=FP32, state_dtype=FP32):
    return {key: randn(*shape, dtype=state_dtype if key == "state" else dtype) for key, shape in SHAPES[name].items()}


def run(name, inputs, backend="triton", change=torch.clone):
    inputs = {key: change(value.clone()) for key, value in inputs.items()}
    with megawatt.use_backend(backend):
        return getattr(ops, name)(**inputs, **OPTIONS.get(name, {})), inputs["state"]


@every_step
@pytest.mark.parametrize(("dtype", "state_dtype"), [(FP32, FP32), (BF16, FP32), (BF16, BF16), (torch.float16,) * 2])
@pytest.mark.usefixtures("poisoned")
def test_meets_the_accuracy_rule(name, dtype, state_dtype):
    inputs = inputs_of(name, dtype, state_dtype)
    results = run(name, inputs), run(name, inputs, "reference"), run(name, inputs, "reference", torch.Tensor.double)
    errors = [check_accuracy(name, *each, OUTPUT_FACTOR) for each in zip(*results, strict=True)]
    assert [error for error in errors if not error.ok] == []


@every_step
@pytest.mark.parametrize("layout", LAYOUTS)
def test_takes_any_strides(name, layout):
    inputs = inputs_of(name)
    torch.testing.assert_close(run(name, inputs, change=LAYOUTS[layout]), run(name, inputs), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("backend", ["triton", "reference"])
def test_the_recurrences_by_hand(backend):
    half = tensor([[0.5]])
    with megawatt.use_backend(backend):
        # The state decays to [1, 2], predicts 1 for k, and its first row gains half of 5 - 1.
        state = tensor([[[[2], [4]]]])
        y = ops.gated_delta_rule_step(tensor([[[1, 1]]]), tensor([[[1, 0]]]), tensor([[[5]]]), half.log(), half, state)
        assert_values(torch.cat((y.flatten(), state.flatten())), [5 / 2**0.5, 3, 2])
        state, a = tensor([[[[2, 4]]]]), 2 * half[0].log()
        y = ops.ssd_step(tensor([[[6]]]), half, a, tensor([[[1, 0]]]), tensor([[[1, 10]]]), state, d=half[0])
        assert_values(torch.cat((y.flatten(), state.flatten())), [27, 4, 2])


@pytest.mark.parametrize("kept", [3, 4, 6])
def test_steps_of_the_convolution_equal_the_whole(kept):
    x, state, weight = (randn(*shape, dtype=BF16) for shape in ((2, 7, 16), (2, 16, kept), (16, 4)))
    whole = ops.causal_conv1d(x, weight, activation="silu", initial_state=state)
    steps = [ops.causal_conv1d_step(token, state, weight, activation="silu") for token in x.unbind(1)]
    assert torch.equal(torch.stack(steps, 1), whole)
    assert torch.equal(state, x[:, -kept:].mT)


@every_step
def test_autograd_learns_of_the_write_and_a_gradient_is_refused(name):
    inputs, step = inputs_of(name), getattr(ops, name)
    product = inputs["state"] * randn(1, grad=True)
    next(iter(inputs.values())).requires_grad_()
    with pytest.raises(RuntimeError, match=f"{name} has no backward"):
        step(**inputs)
    with torch.no_grad():
        step(**inputs)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()
    with torch.inference_mode():
        assert step(**inputs_of(name)).isfinite().all()


@every_step
def test_a_bad_tensor_is_named(name):
    inputs, step = inputs_of(name), getattr(ops, name)
    for key, value in inputs.items():
        with pytest.raises(ValueError, match=rf"^{key} must have shape"):
            step(**inputs | {key: value[..., None]})
    with pytest.raises(ValueError, match="must not be expanded"):
        step(**inputs | {"state": inputs["state"][:1].expand_as(inputs["state"])})


@every_step
def test_compiles_as_one_graph_on_the_reference(name):
    inputs = inputs_of(name)
    expected = run(name, inputs)
    with megawatt.use_backend("reference"):
        y = torch.compile(getattr(ops, name), fullgraph=True, backend=COMPILER)(**inputs, **OPTIONS.get(name, {}))
    torch.testing.assert_close((y, inputs["state"]), expected, atol=1e-4, rtol=1e-4)


@every_step
@pytest.mark.gpu
def test_replays_in_a_cuda_graph(name):
    inputs, graph = inputs_of(name), torch.cuda.CUDAGraph()
    expected = run(name, inputs | {"state": run(name, inputs)[1]})
    with torch.cuda.graph(graph):
        y = getattr(ops, name)(**inputs, **OPTIONS.get(name, {}))
    graph.replay()
    graph.replay()
    torch.testing.assert_close((y, inputs["state"]), expected, atol=0, rtol=0)


@pytest.mark.compile
@pytest.mark.parametrize("arch", TARGETS)
def test_the_steps_build_for_each_target(arch):
    with compiling_for(arch) as builds:
        for name in SHAPES:
            run(name, inputs_of(name, BF16), change=lambda x: x.to("meta"))
    assert [build.spilled_bytes for build in builds] == [0] * 3
