"""A change to one module instance, and the record from which it is explained and undone."""

import copy
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from megawatt.engines.fusion.recorder import this_thread
from megawatt.runtime.backends import Ledger

_RECORD = "_megawatt"
_NO_REPLICAS = "_replicate_for_data_parallel"


class Mismatch(Exception):
    """A module looks like a pattern, and is not it. The message is the reason given to the user."""


class Patch:
    """Lives in its module's __dict__, so that a deep copy or a pickle of the model gets its own."""

    pattern: ClassVar[str]
    precision: str | None = None

    def __init__(self, module: nn.Module, site: nn.Module | None = None) -> None:
        self.module = module
        self.site = module if site is None else site  # where `explain` lists it
        self.enabled = True
        self.ledger = Ledger()
        self.fallbacks: set[str] = set()

    def install(self) -> None:
        record_of(self.module).patches[self.pattern] = self

    def remove(self) -> None:
        self.switch(False)
        record_of(self.module).patches.pop(self.pattern, None)

    def switch(self, on: bool) -> None:
        self.enabled = on

    def owners(self) -> Iterator[nn.Module]:
        """The modules whose linear layers come with this pattern."""
        if self.pattern in ("attention", "mlp", "block"):
            yield self.module

    def note_fallback(self, reason: str) -> None:
        if not torch.compiler.is_compiling():
            self.fallbacks.add(reason)

    def why_stock(self) -> set[str]:
        return self.fallbacks


class ForwardPatch(Patch):
    """Stands in for its module's forward."""

    def install(self) -> None:
        super().install()
        slot = _forward_slot(self.module)
        self.previous: Callable[..., Any] | None = vars(self.module).get(slot)
        vars(self.module)[slot] = self
        vars(self.module)[_NO_REPLICAS] = _refuse_replica

    def remove(self) -> None:
        super().remove()
        self.uninstall()

    def uninstall(self) -> None:
        """If someone has wrapped it since, it stays in their chain, switched off."""
        vars(self.module).pop(_NO_REPLICAS, None)
        if vars(self.module).get("_old_forward") is self:
            vars(self.module)["_old_forward"] = self.previous or type(self.module).forward.__get__(self.module)
        elif vars(self.module).get("forward") is self:
            del vars(self.module)["forward"]
            if self.previous is not None:
                vars(self.module)["forward"] = self.previous

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.enabled:
            return self.stock(*args, **kwargs)
        if torch.compiler.is_compiling():
            return self.compiled(*args, **kwargs)
        if this_thread.records:  # for a patch further out, which will fuse this too
            return self.stock(*args, **kwargs)
        with self.ledger:
            return self.forward(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def compiled(self, *args: Any, **kwargs: Any) -> Any:
        """Under torch.compile, which fuses pointwise work as well as we do."""
        return self.stock(*args, **kwargs)

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """Trainer and generate decide from it which arguments to pass."""
        return inspect.signature(type(self.module).forward.__get__(self.module))


class Refusal(NamedTuple):
    module: nn.Module
    pattern: str
    reason: str


Findings = Iterator[Patch | Refusal]


@dataclass
class Record:
    patches: dict[str, Patch] = field(default_factory=dict)  # by pattern
    refusals: dict[str, str] = field(default_factory=dict)


def record_of(module: nn.Module) -> Record:
    record: Record = vars(module).setdefault(_RECORD, Record())
    return record


def peek_record(module: nn.Module) -> Record | None:
    record: Record | None = module.__dict__.get(_RECORD)
    return record


def drop_record(module: nn.Module) -> None:
    vars(module).pop(_RECORD, None)


def patch_of(module: nn.Module, pattern: str) -> Patch | None:
    record = peek_record(module)
    return None if record is None else record.patches.get(pattern)


def each_module(root: nn.Module, pattern: str, match: Callable[[nn.Module], Patch | None]) -> Findings:
    """Tries `match` on every module. It returns None for a stranger, and raises Mismatch for a near miss."""
    for module in root.modules():
        if patch_of(module, pattern) is None:
            try:
                patch = match(module)
            except Mismatch as mismatch:
                yield Refusal(module, pattern, str(mismatch))
            else:
                if patch is not None:
                    yield patch


def has_own_forward(module: nn.Module) -> bool:
    """Whether someone other than megawatt or accelerate has replaced the instance's forward."""
    forward = vars(module).get(_forward_slot(module))
    while isinstance(forward, ForwardPatch):
        forward = forward.previous
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward


def require_class_forward(module: nn.Module) -> None:
    if has_own_forward(module):
        raise Mismatch("its forward has been replaced")


def can_bypass(child: nn.Module) -> bool:
    """Whether calling `child` runs its forward and nothing else. That can change, so ask at each call."""
    if child._forward_hooks or child._forward_pre_hooks or child._backward_hooks or child._backward_pre_hooks:
        return False
    if torch_module._has_any_global_hook():
        return False
    forward = child.__dict__.get("forward")
    return forward is None or (isinstance(forward, ForwardPatch) and not has_own_forward(child))


def is_plain(value: Any) -> bool:
    """Not sharded, quantised or otherwise wrapped."""
    return (type(value) is Tensor or type(value) is nn.Parameter) and value.is_floating_point() and not value.is_nested


def stand_in(module: nn.Module) -> nn.Module:
    """A shallow copy to probe, whose containers are its own."""
    double = object.__new__(type(module))
    for name, value in vars(module).items():
        if name not in ("forward", _RECORD):
            vars(double)[name] = copy.copy(value) if isinstance(value, dict | list | set) else value
    return double


def _forward_slot(module: nn.Module) -> str:
    # accelerate's hook lives in `forward`, and calls this.
    return "_old_forward" if "_hf_hook" in vars(module) and "_old_forward" in vars(module) else "forward"


def _refuse_replica() -> None:
    raise RuntimeError(
        "nn.DataParallel cannot replicate a model that megawatt has optimized; "
        "use DistributedDataParallel through torchrun, or show the process one GPU"
    )
