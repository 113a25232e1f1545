"""`define`, which turns a reference and launchers into an op with autograd, backends and a spec."""

import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from megawatt.extend.launchers import Launchers, UserKernelOp, as_tuple
from megawatt.ops.spec import Case, Cost, Exercise, Inputs, Spec, compiled, eager, size_of, user_specs
from megawatt.runtime import tuning
from megawatt.runtime.autograd import SCHEMA_TYPES
from megawatt.runtime.backends import Backend, Dispatcher, registry
from megawatt.runtime.cuda import why_no_nvrtc
from megawatt.runtime.device import device_info, why_no_kernel

Config = TypeVar("Config")
Function = TypeVar("Function", bound=Callable[..., Any])
Kernels = Callable[..., Any] | tuple[Callable[..., Any], Callable[..., Any]]


def define(
    reference: Function,
    *,
    samples: Sequence[Case],
    triton: Kernels | None = None,
    cuda: Kernels | None = None,
    benchmarks: Sequence[Case] = (),
    cost: Callable[[Inputs, bool], Cost] | None = None,
) -> Function:
    """Returns an op with the name and signature of `reference`: positional tensors, and keyword-only options.

    `triton` and `cuda` are each a forward, or a forward and a backward. Without a backward, the reference's is used.
    """
    name = reference.__name__
    if not name.isidentifier() or not name.isascii():
        raise ValueError(f"reference must be a function with a plain name, got {name!r}")
    if name in registry and name not in user_specs:
        raise ValueError(f"megawatt has an op named {name}; give the reference another name")
    given = {
        kind: _launchers(kind, launchers)
        for kind, launchers in (("triton", triton), ("cuda", cuda))
        if launchers is not None
    }
    if not given:
        raise ValueError(f"{name} needs a kernel: pass triton=, cuda= or both")
    if not samples or not all(isinstance(case, Case) for case in (*samples, *benchmarks)):
        raise TypeError("samples must hold at least one Case, and benchmarks nothing else")
    tensors, options, defaults = _parameters_of(reference)
    first = reference(**samples[0].inputs(torch.float32, "cpu"))
    backends = []
    for kind, launchers in given.items():
        kernel = UserKernelOp(f"{name}_{kind}", reference, launchers, options, len(tensors), len(as_tuple(first)))
        backends.append(Backend(kind, _runner(kernel, isinstance(first, Tensor)), _WHY_NOT[kind]))
    dispatch = Dispatcher(name, *backends, Backend("reference", lambda *xs: reference(*xs[:-1], **xs[-1]._asdict())))

    @functools.wraps(reference)
    def op(*args: Any, **kwargs: Any) -> Any:
        values = _bound(name, tensors, options._fields, defaults, args, kwargs)
        return dispatch(*values[: len(tensors)], options(*values[len(tensors) :]))

    benchmarks, peers = benchmarks or samples, [eager(reference), compiled(reference)]
    exercises = [Exercise(case, kind) for kind in given for case in benchmarks]
    cost = cost or functools.partial(_one_pass, reference)
    user_specs[name] = Spec(op, reference, cost, samples, (), benchmarks, peers, exercises)
    return typing.cast(Function, op)


def tuned(key: str, candidates: Sequence[Config], beside: Tensor) -> Config:
    """Returns the candidate that `megawatt tune` found fastest under `key` on the GPU of `beside`, else the first."""
    fields = [each._asdict().values() if hasattr(each, "_asdict") else [None] for each in candidates]
    if not fields or not all(isinstance(number, int) for numbers in fields for number in numbers):
        raise TypeError("candidates must be NamedTuples of integers, and at least one")
    return tuning.tuned(device_info(beside), f"user/{key}", candidates)


def _launchers(kind: str, given: Kernels) -> Launchers:
    parts = as_tuple(given)
    if not 1 <= len(parts) <= 2 or not all(map(callable, parts)):
        raise TypeError(f"{kind} must be a forward, or (forward, backward), got {given!r}")
    return Launchers(*parts)


def _parameters_of(reference: Callable[..., Any]) -> tuple[tuple[str, ...], Any, dict[str, Any]]:
    """Returns the names of the tensors, a NamedTuple class for the options, and the defaults."""
    parameters, hints = inspect.signature(reference).parameters.values(), typing.get_type_hints(reference)
    tensors, fields = [], []
    for each in parameters:
        kind = hints.get(each.name, type(each.default))
        if each.kind == each.KEYWORD_ONLY and kind in SCHEMA_TYPES and not each.name.startswith("_"):
            fields.append((each.name, kind))
        elif each.kind == each.POSITIONAL_OR_KEYWORD and kind not in SCHEMA_TYPES:
            tensors.append(each.name)
        else:
            raise TypeError(
                f"{each} of {reference.__name__} must be a positional tensor, or a keyword-only option whose "
                "annotation or default is a bool, int, float, str or torch.dtype"
            )
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    return tuple(tensors), NamedTuple("Options", fields), defaults


def _bound(
    op: str,
    tensors: Sequence[str],
    options: Sequence[str],
    defaults: Mapping[str, Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> list[Any]:
    """Binds a call's arguments in order. It does without `inspect`, since torch.compile must trace it."""
    names = (*tensors, *options)
    values = {**defaults, **dict(zip(tensors, args, strict=False)), **kwargs}
    if len(args) > len(tensors) or len(values) != len(names) or any(name not in names[len(args) :] for name in kwargs):
        raise TypeError(f"{op} takes the tensors ({', '.join(tensors)}) and the keywords ({', '.join(options)})")
    for name in tensors:
        if not isinstance(values[name], Tensor) and (values[name] is not None or name == tensors[0]):
            raise TypeError(f"{name} must be a tensor, got {type(values[name]).__name__}")
        if values[name] is not None and values[name].device != values[tensors[0]].device:
            raise ValueError(f"{name} must be on {values[tensors[0]].device}, got {values[name].device}")
    return [values[name] for name in names]


def _runner(kernel: UserKernelOp, is_single: bool) -> Callable[..., Any]:
    return (lambda *arguments: kernel(*arguments)[0]) if is_single else kernel.__call__


def _why_no_cuda(first: Tensor, *others: Any) -> str | None:
    return why_no_nvrtc(first) or why_no_kernel(first, *others)


_WHY_NOT = {"triton": why_no_kernel, "cuda": _why_no_cuda}


def _one_pass(reference: Callable[..., Any], inputs: Inputs, backward: bool) -> Cost:
    """Returns the default cost, in which each tensor is read or written once.

    The backward reads the inputs again, and moves a gradient for each tensor.
    """
    with torch.no_grad():
        read = size_of(*(x for x in inputs.values() if isinstance(x, Tensor)))
        written = size_of(*as_tuple(reference(**inputs)))
    return Cost(0, read + written + backward * (2 * read + written))
