"""Which implementation runs an op: the first that takes the input, or the one that the user forced."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from megawatt.runtime import private
from megawatt.runtime.device import why_no_triton

BACKENDS = ("reference", "triton", "sm90", "cuda", "vendor")
KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
FALLBACK = ""  # in a ledger, in the place of an op, beside the reason that stock code ran
_VARIABLE = "MEGAWATT_BACKEND"
_RAW_VARIABLE = private.raw_name(_VARIABLE)


class Unsupported(RuntimeError):
    """A backend was forced, and cannot take the input."""


def _no_objection(*_: Any) -> None:
    return None


class Backend(NamedTuple):
    """One implementation of an op. The three functions take the same arguments."""

    name: str
    run: Callable[..., Any]
    why_not: Callable[..., str | None] = _no_objection
    # A reason to prefer a later backend. It does not stop a forced one.
    why_slower: Callable[..., str | None] = _no_objection


class Dispatcher:
    """An op's backends, fastest first."""

    def __init__(self, name: str, *backends: Backend) -> None:
        self.name = name
        self.backends = backends
        registry[name] = self

    def __call__(self, *args: Any) -> Any:
        backend = self.choose(*args)
        if not torch.compiler.is_compiling():
            Ledger.note({(self.name, backend.name)})
        return backend.run(*args)

    def choose(self, *args: Any) -> Backend:
        return self._choose(forced_backend(self.name), args)

    def _choose(self, forced: str | None, args: tuple[Any, ...]) -> Backend:
        for backend in self.backends:
            if forced is None:
                if backend.why_slower(*args) is None and backend.why_not(*args) is None:
                    return backend
            elif backend.name == forced:
                reason = backend.why_not(*args)
                if reason is not None:
                    raise Unsupported(f"{self.name} cannot run on the {forced} backend: {reason}")
                return backend
        if forced is not None and _thread.is_within_an_op:
            return self._choose(None, args)
        names = ", ".join(backend.name for backend in self.backends)
        raise Unsupported(f"{self.name} has no {forced} backend; it has {names}")


class Ledger:
    """While entered, collects the (op, backend) pairs that ran in this thread."""

    def __init__(self) -> None:
        self.entries: set[tuple[str, str]] = set()

    def __enter__(self) -> "Ledger":
        _thread.ledgers.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _thread.ledgers.pop()

    @staticmethod
    def count() -> int:
        """Returns a number that grows whenever an op runs in this thread."""
        return _thread.notes

    @staticmethod
    def note(pairs: set[tuple[str, str]]) -> None:
        _thread.notes += 1
        if _thread.ledgers:
            _thread.ledgers[-1].entries |= pairs


registry: dict[str, Dispatcher] = {}
# Not per thread: checkpointing recomputes a forward on autograd's own threads.
_forced: dict[str, str] = {}


class _Thread(threading.local):
    def __init__(self) -> None:
        self.is_within_an_op = False
        self.ledgers: list[Ledger] = []
        self.notes = 0


_thread = _Thread()


@contextlib.contextmanager
def within_an_op() -> Iterator[None]:
    """For an op that runs others. One of those that lacks the forced backend then takes its default."""
    previous, _thread.is_within_an_op = _thread.is_within_an_op, True
    try:
        yield
    finally:
        _thread.is_within_an_op = previous


def forced_backend(op: str) -> str | None:
    if op in _forced:
        return _forced[op]
    return _known(os.environ[_VARIABLE], _VARIABLE) if private.raw_environment.get(_RAW_VARIABLE) else None


def forcing() -> tuple[Any, ...]:
    """Changes whenever `forced_backend` does."""
    return *_forced.items(), private.raw_environment.get(_RAW_VARIABLE)


def forces_reference() -> bool:
    """For any op."""
    return "reference" in _forced.values() or forced_backend("") == "reference"


@contextlib.contextmanager
def use_backend(name: str, *, ops: str | Iterable[str] | None = None) -> Iterator[None]:
    """Forces a backend, in the whole process, for all ops or for those named.

    A forced backend never falls back: it raises `Unsupported` with the reason.
    """
    global _forced
    _known(name, "name")
    chosen = list(registry) if ops is None else [ops] if isinstance(ops, str) else list(ops)
    for op in chosen:
        if op not in registry:
            raise ValueError(f"ops names {op!r}, and must name some of: {', '.join(sorted(registry))}")
    previous, _forced = _forced, _forced | dict.fromkeys(chosen, name)
    try:
        yield
    finally:
        _forced = previous


def why_no_kernel(first: torch.Tensor, *others: Any) -> str | None:
    """What every Triton kernel asks of its tensors."""
    if not torch.compiler.is_compiling() and (private.in_functorch() or private.in_jit_trace()):
        return "torch.func and torch.jit cannot see into a kernel"
    for tensor in (first, *others):
        if isinstance(tensor, torch.Tensor):
            if type(tensor) is not torch.Tensor and type(tensor) is not torch.nn.Parameter:
                return f"it takes plain tensors, and got a {type(tensor).__name__}"
            if tensor.dtype == torch.float64:
                return "it takes float32, bfloat16 and float16, and got float64"
    return why_no_triton(first)


def _known(name: str, argument: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{argument} is {name!r}, and must be one of: {', '.join(BACKENDS)}")
    return name
