"""How an op describes itself, for its tests, `megawatt check`, `megawatt bench` and the docs."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

import megawatt.ops

Inputs = dict[str, Any]


@dataclass(frozen=True)
class RandomTensor:
    """A recipe for a random tensor, whose dtype and device are chosen later."""

    make: Callable[[torch.dtype, torch.Generator], Tensor]
    learned: bool = False

    def then(self, change: Callable[[Tensor], Tensor]) -> "RandomTensor":
        return RandomTensor(lambda dtype, generator: change(self.make(dtype, generator)), self.learned)


def normal(
    *shape: int, mean: float = 0.0, std: float = 1.0, learned: bool = True, dtype: torch.dtype | None = None
) -> RandomTensor:
    """Describes a normal tensor, in `dtype` or else the dtype under test. A `learned` one requires a gradient."""

    def make(working: torch.dtype, generator: torch.Generator) -> Tensor:
        return torch.empty(shape, dtype=dtype or working).normal_(mean, std, generator=generator)

    return RandomTensor(make, learned)


def uniform(*shape: int) -> RandomTensor:
    """Describes an fp32 tensor that is uniform in [0, 1), to make masks and labels from."""
    return RandomTensor(lambda _, generator: torch.rand(shape, generator=generator))


def fixed(values: Sequence[Any], dtype: torch.dtype = torch.int32) -> RandomTensor:
    return RandomTensor(lambda *_: torch.tensor(values, dtype=dtype))


class Case:
    """The arguments of one call, by name."""

    timed_in = torch.bfloat16

    def __init__(self, name: str, /, **arguments: Any) -> None:
        self.name, self.arguments = name, arguments

    def inputs(self, dtype: torch.dtype, device: torch.device | str, seed: int = 0) -> Inputs:
        device = torch.device(device)
        generator = torch.Generator("cpu" if device.type == "meta" else device).manual_seed(seed)
        with device:
            return {
                name: value.make(dtype, generator).requires_grad_(value.learned)
                if isinstance(value, RandomTensor)
                else value
                for name, value in self.arguments.items()
            }


def in_fp16(case: Case) -> Case:
    """Returns a copy of `case` that is benchmarked in fp16."""
    other = Case(f"{case.name}, fp16", **case.arguments)
    other.timed_in = torch.float16
    return other


class Cost(NamedTuple):
    """The minimum work that a call needs."""

    flops: float
    bytes: float


class Peer(NamedTuple):
    """A third-party implementation. `build` gets the inputs, and returns None if the peer cannot take them."""

    name: str
    build: Callable[[Inputs], Callable[..., Any] | None]
    package: str = "torch"
    competes: bool = True  # False for a baseline that does not compute the op


class Exercise(NamedTuple):
    """A call on which `megawatt tune` times the candidates of each tuned choice that the call reaches."""

    case: Case
    backend: str = "triton"
    dtype: torch.dtype = torch.bfloat16
    call: Callable[..., Any] | None = None  # called instead of the op
    backward: bool = True


@dataclass(frozen=True)
class Spec:
    op: Callable[..., Any]
    reference: Callable[..., Any]
    cost: Callable[[Inputs, bool], Cost]  # of the forward, or with the backward too
    samples: Sequence[Case]  # small enough for the interpreter
    large_samples: Sequence[Case] = ()  # for a GPU
    benchmarks: Sequence[Case] = ()
    peers: Sequence[Peer] = ()
    exercises: Sequence[Exercise] = ()
    # A chunked reference, for shapes at which the plain one would not fit in float64.
    chunked_reference: Callable[..., Any] | None = None
    time_forward_alone: bool = True
    notes: Mapping[str, str] = field(default_factory=dict)  # by backend

    @property
    def name(self) -> str:
        return self.op.__name__


user_specs: dict[str, Spec] = {}


def all_specs() -> dict[str, Spec]:
    """Returns the built-in ops' specs, and then those from `extend.define`."""
    return _builtin_specs() | user_specs


@functools.cache
def _builtin_specs() -> dict[str, Spec]:
    """Collects the SPECS of every folder under ops."""
    families = (module.name for module in pkgutil.iter_modules(megawatt.ops.__path__) if module.ispkg)
    modules = (importlib.import_module(f"megawatt.ops.{family}.spec") for family in families)
    return {spec.name: spec for module in modules for spec in module.SPECS}


def size_of(*tensors: Tensor | None) -> int:
    """Returns the total size in bytes."""
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors if tensor is not None)


def eager(function: Callable[..., Any]) -> Peer:
    return Peer("eager", lambda _: function)


def compiled(function: Callable[..., Any]) -> Peer:
    return Peer("torch.compile", lambda _: torch.compile(function, dynamic=False))


def liger(call: Callable[..., Any]) -> Peer:
    """Returns a peer that passes Liger's functional module, and then the inputs, to `call`."""

    def build(_: Inputs) -> Callable[..., Any]:
        functional = importlib.import_module("liger_kernel.transformers.functional")
        return lambda **inputs: call(functional, **inputs)

    return Peer("Liger", build, "liger_kernel")
