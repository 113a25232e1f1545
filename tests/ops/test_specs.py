"""The contract that every op must meet, driven by its spec."""

import itertools

import pytest
import torch
from support import COMPILER, DEVICE, LAYOUTS, SPECS, every_op, needs_fp8

import megawatt
from megawatt.harness.check import (
    backends_of,
    check_case,
    differentiable_inputs,
    grad_outputs_for,
    outputs_of,
    run_forward_backward,
)
from megawatt.runtime.device import KERNEL_DTYPES

pytestmark = pytest.mark.usefixtures("triton_forced")


def _cases():
    for spec in SPECS.values():
        for index, case in enumerate((*spec.samples, *spec.large_samples)):
            for backend, dtype in itertools.product(backends_of(spec), KERNEL_DTYPES):
                large = index >= len(spec.samples)
                # fp16 and the reference share all but their dtype or their kernel with what is run on every sample.
                if (backend == "reference" and dtype != torch.float32) or (dtype == torch.float16 and index % 3):
                    continue
                marks = [pytest.mark.gpu] if large or backend not in ("triton", "reference") else []
                marks += [pytest.mark.smoke] if index == 0 and dtype == torch.bfloat16 else []
                # Each dtype is a compilation of its own, so the gpu tier takes all samples only in bf16.
                is_extra = index > 0 if dtype == torch.float16 else dtype == torch.float32 and (large or index % 3)
                marks += [pytest.mark.slow] if is_extra and backend != "reference" else []
                marks += [needs_fp8] if case.arguments.get("precision") else []
                name = f"{spec.name}-{backend}-{case.name}-{str(dtype)[6:]}"
                yield pytest.param(spec, case, backend, dtype, id=name, marks=marks)


def first_inputs(spec, dtype=torch.float32):
    return spec.samples[0].inputs(dtype, DEVICE)


def map_tensors(function, inputs):
    return {
        name: function(value.detach()).requires_grad_(value.requires_grad) if torch.is_tensor(value) else value
        for name, value in inputs.items()
    }


def assert_same_results(found, expected, **tolerances):
    torch.testing.assert_close(found, expected, check_stride=False, **tolerances)


@pytest.mark.parametrize(("spec", "case", "backend", "dtype"), list(_cases()))
@pytest.mark.usefixtures("poisoned")
def test_meets_the_accuracy_rule(spec, case, backend, dtype):
    outcome = check_case(spec, case, backend, dtype, DEVICE)
    if outcome.refusal is not None:
        assert backend not in ("triton", "reference"), outcome.refusal
        pytest.skip(outcome.refusal)
    assert outcome.errors
    assert outcome.failures == []


@every_op
@pytest.mark.parametrize("layout", [pytest.param(x, marks=[pytest.mark.slow] * (x != "transposed")) for x in LAYOUTS])
def test_takes_any_strides(spec, layout):
    inputs = first_inputs(spec)
    strided = map_tensors(LAYOUTS[layout], inputs)
    outputs = outputs_of(spec.op(**strided))
    upstream = [LAYOUTS[layout](grad) if grad.ndim else grad for grad in grad_outputs_for(outputs)]
    grads = torch.autograd.grad(outputs, list(differentiable_inputs(strided).values()), upstream)
    assert_same_results([*outputs, *grads], list(run_forward_backward(spec.op, inputs).values()), atol=2e-5, rtol=1e-5)


@every_op
def test_takes_a_broadcast_gradient_and_an_unused_output(spec):
    inputs = first_inputs(spec)
    leaves = list(differentiable_inputs(inputs).values())
    for index in range(len(outputs_of(spec.reference(**inputs)))):
        ours, plain = (
            torch.autograd.grad(outputs_of(f(**inputs))[index].sum(), leaves, allow_unused=True, materialize_grads=True)
            for f in (spec.op, spec.reference)
        )
        assert_same_results(ours, plain, atol=1e-4, rtol=1e-4)


@every_op
def test_writes_into_nothing_it_was_given_and_repeats_its_backward(spec):
    inputs = first_inputs(spec)
    before = map_tensors(torch.clone, inputs)
    outputs = outputs_of(spec.op(**inputs))
    upstream = grad_outputs_for(outputs)
    kept = [x.detach().clone() for x in (*outputs, *upstream)]
    leaves = list(differentiable_inputs(inputs).values())
    first, second = (torch.autograd.grad(outputs, leaves, upstream, retain_graph=True) for _ in range(2))
    assert_same_results([first, [*outputs, *upstream]], [second, kept], atol=0, rtol=0)
    assert all(torch.equal(value, before[name]) for name, value in inputs.items() if torch.is_tensor(value))


@every_op
def test_every_subset_of_inputs_may_be_frozen(spec):
    inputs = first_inputs(spec)
    whole, names = run_forward_backward(spec.op, inputs), list(differentiable_inputs(inputs))
    for wanted in itertools.product((False, True), repeat=len(names)):
        for name, needed in zip(names, wanted, strict=True):
            inputs[name].requires_grad_(needed)
        found = run_forward_backward(spec.op, inputs)
        assert_same_results(found, {name: whole[name] for name in found})
    with torch.no_grad():
        assert not any(output.requires_grad for output in outputs_of(spec.op(**inputs)))


@every_op
def test_second_derivative_is_an_error_on_kernels_and_works_on_the_reference(spec):
    inputs = first_inputs(spec)
    leaf = next(iter(differentiable_inputs(inputs).values()))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(outputs_of(spec.op(**inputs))[0].sum(), leaf, create_graph=True)
    with megawatt.use_backend("reference"):
        (grad,) = torch.autograd.grad(outputs_of(spec.op(**inputs))[0].square().sum(), leaf, create_graph=True)
    assert grad.requires_grad


@every_op
def test_follows_autocast_with_its_backward_outside(spec):
    inputs = first_inputs(spec)

    def under_autocast(function):
        return run_forward_backward(torch.autocast(DEVICE, torch.bfloat16)(function), inputs)

    ours, plain = under_autocast(spec.op), under_autocast(spec.reference)
    for name, expected in plain.items():
        assert ours[name].dtype == expected.dtype
        assert (ours[name] - expected).norm() <= 0.02 * expected.norm()


@every_op
@pytest.mark.smoke
def test_compiles_as_one_graph(spec):
    torch.compiler.reset()
    inputs = first_inputs(spec)
    compiled = torch.compile(spec.op, fullgraph=True, backend=COMPILER)
    assert_same_results(run_forward_backward(compiled, inputs), run_forward_backward(spec.op, inputs))


@every_op
@pytest.mark.slow
def test_compiles_with_symbolic_sizes(spec):
    torch.compiler.reset()
    inputs = spec.samples[1].inputs(torch.float32, DEVICE)
    compiled = torch.compile(spec.op, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_results(run_forward_backward(compiled, inputs), run_forward_backward(spec.op, inputs))


@every_op
@pytest.mark.parametrize("reentrant", [False, True])
def test_works_under_checkpointing(spec, reentrant):
    inputs = first_inputs(spec)
    expected = run_forward_backward(spec.op, inputs)
    outputs = outputs_of(
        torch.utils.checkpoint.checkpoint(
            lambda *values: spec.op(**dict(zip(inputs, values, strict=True))), *inputs.values(), use_reentrant=reentrant
        )
    )
    torch.autograd.backward(outputs, grad_outputs_for(outputs))
    assert_same_results(
        [*outputs, *(leaf.grad for leaf in differentiable_inputs(inputs).values())], list(expected.values())
    )


@every_op
def test_takes_an_empty_batch(spec):
    inputs = first_inputs(spec)
    batch = len(next(iter(inputs.values())))
    for name, value in inputs.items():
        if name in ("cu_seqlens_q", "offsets"):
            inputs[name] = value * 0
        elif torch.is_tensor(value) and len(value) == batch:
            inputs[name] = value.detach()[:0].requires_grad_(value.requires_grad)
    ours, plain = run_forward_backward(spec.op, inputs), run_forward_backward(spec.reference, inputs)
    assert_same_results(ours, plain, equal_nan=True)


@every_op
def test_a_bad_tensor_is_named_before_any_launch(spec, monkeypatch):
    monkeypatch.setattr("megawatt.runtime.backends.Dispatcher.choose", lambda *_: pytest.fail("reached a backend"))
    inputs = first_inputs(spec)
    tensors = [name for name, value in inputs.items() if torch.is_tensor(value)]
    for name in tensors:
        with pytest.raises(TypeError, match=rf"^{name} must be a tensor, got list"):
            spec.op(**inputs | {name: [1.0]})
        with pytest.raises(TypeError, match=rf"^{name} must have dtype .*, got torch.int8"):
            spec.op(**inputs | {name: inputs[name].to(torch.int8)})
    for name in tensors[1:]:
        with pytest.raises(ValueError, match=rf"^{name} must be on device .*, got meta"):
            spec.op(**inputs | {name: inputs[name].to("meta")})
        with pytest.raises(ValueError, match=r"must have shape .*, got \["):
            spec.op(**inputs | {name: inputs[name].unsqueeze(-1)})
