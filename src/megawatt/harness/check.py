"""Checks an op on one backend against its float64 reference, by the accuracy rule."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.measure.accuracy import GRADIENT_FACTOR, OUTPUT_FACTOR, Error, check_accuracy
from megawatt.ops.spec import Case, Inputs, Spec
from megawatt.runtime.backends import Unsupported, registry, use_backend
from megawatt.runtime.device import KERNEL_DTYPES

NamedResults = dict[str, Tensor | None]


class Outcome(NamedTuple):
    op: str
    backend: str
    case: str
    dtype: torch.dtype
    errors: Sequence[Error] = ()
    refusal: str | None = None  # why the backend does not support the case

    @property
    def failures(self) -> list[Error]:
        return [error for error in self.errors if not error.ok]


def backends_of(spec: Spec) -> list[str]:
    return [backend.name for backend in registry[spec.name].backends]


def outputs_of(result: Any) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)


def differentiable_inputs(inputs: Inputs) -> dict[str, Tensor]:
    return {name: value for name, value in inputs.items() if isinstance(value, Tensor) and value.requires_grad}


def grad_outputs_for(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Returns a random gradient in each output's layout. The values are exact in every dtype, so all runs agree."""
    generator = torch.Generator(outputs[0].device).manual_seed(1)
    draws = (
        torch.randint(-64, 64, output.shape, generator=generator, device=output.device, dtype=torch.int8)
        for output in outputs
    )
    return [
        torch.empty_like(output).copy_(draw).add_(0.5).div_(32) for output, draw in zip(outputs, draws, strict=True)
    ]


def run_forward_backward(function: Callable[..., Any], inputs: Inputs) -> NamedResults:
    """Runs forward and backward, and returns the outputs and the gradient of each input that requires one."""
    outputs = outputs_of(function(**inputs))
    results: NamedResults = {f"output {index}": output.detach() for index, output in enumerate(outputs)}
    leaves = differentiable_inputs(inputs)
    pairs = [pair for pair in zip(outputs, grad_outputs_for(outputs), strict=True) if pair[0].requires_grad]
    grads: Sequence[Tensor | None] = [None] * len(leaves)
    if pairs:
        roots, grad_outputs = zip(*pairs, strict=True)
        grads = torch.autograd.grad(roots, list(leaves.values()), grad_outputs, allow_unused=True)
    return results | {f"d{name}": grad for name, grad in zip(leaves, grads, strict=True)}


class ReferenceResults:
    """The reference's outputs and gradients for given inputs, both in the inputs' dtype and in float64."""

    def __init__(self, spec: Spec, inputs: Inputs) -> None:
        reference = spec.chunked_reference or spec.reference
        self.baseline = run_forward_backward(reference, inputs)
        self.exact = run_forward_backward(reference, {name: _in_float64(value) for name, value in inputs.items()})

    def check_accuracy(self, results: NamedResults) -> list[Error]:
        return [
            check_accuracy(
                name, results.get(name), self.baseline[name], exact, OUTPUT_FACTOR if " " in name else GRADIENT_FACTOR
            )
            for name, exact in self.exact.items()
        ]


def check_inputs(spec: Spec, inputs: Inputs, backend: str) -> list[Error]:
    with use_backend(backend, ops=spec.name):
        results = run_forward_backward(spec.op, inputs)
    return ReferenceResults(spec, inputs).check_accuracy(results)


def check_case(spec: Spec, case: Case, backend: str, dtype: torch.dtype, device: str) -> Outcome:
    outcome = Outcome(spec.name, backend, case.name, dtype)
    try:
        return outcome._replace(errors=check_inputs(spec, case.inputs(dtype, device), backend))
    except Unsupported as error:
        return outcome._replace(refusal=str(error))


def planned_checks(specs: Sequence[Spec], device: str) -> Iterator[tuple[Spec, Case, str, torch.dtype]]:
    for spec in specs:
        for backend in backends_of(spec):
            for case in (*spec.samples, *(spec.large_samples if device == "cuda" else ())):
                for dtype in KERNEL_DTYPES:
                    yield spec, case, backend, dtype


def _in_float64(value: Any) -> Any:
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.detach().double().requires_grad_(value.requires_grad)
    return value
