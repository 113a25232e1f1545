"""A change to one module instance, and the record from which it is explained and undone."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megawatt.graph import monitor
from megawatt.graph.guard import HOOKS
from megawatt.patch.deferred import computed
from megawatt.patch.integrations import collector, hooks, sharding
from megawatt.patch.stock_scope import runs_stock, scope_of_a_fallback, stock_scope
from megawatt.runtime.backend_log import BackendLog
from megawatt.runtime.modes import checkpoint_choices, checkpointing, is_in_own_mode, is_transformed
from megawatt.runtime.private import has_global_hooks, is_exporting, popped_function_mode
from megawatt.runtime.refusal import Refusal

_RECORD = "_megawatt"
# The methods by which PyTorch begins what cannot work with a patch.
_REFUSALS = {
    "_replicate_for_data_parallel": "nn.DataParallel cannot replicate a model that megawatt has optimized; "
    "use DistributedDataParallel through torchrun, or show the process one GPU",
    "__prepare_scriptable__": "torch.jit.script cannot read a model that megawatt has optimized; "
    "call megawatt.restore(model) first, or use torch.export",
}
_CALLERS = ("_call_impl", "inner")  # the functions of nn.Module that call a forward


class Patch:
    """A change to one module. It lives in the module's __dict__, so a deep copy or a pickle gets its own."""

    pattern: str
    precision: str | None = None  # of its GEMMs
    attention_precision: str | None = None
    has_run = False  # whether some call was fused
    why_never: str | None = None  # the reason that none was, once a call has shown one

    def __init__(self, module: nn.Module, site: nn.Module | None = None) -> None:
        self.module = module
        self.site = module if site is None else site  # where `explain` lists it
        self.enabled = True
        self.backend_log = BackendLog()
        self.fallbacks: set[str] = set()

    def install(self) -> None:
        record_of(self.module).patches[self.pattern] = self

    def remove(self) -> None:
        self.switch(False)
        record_of(self.module).patches.pop(self.pattern, None)

    def switch(self, on: bool) -> None:
        self.enabled = on

    def note_outcome(self, why_not: str | None) -> None:
        """Notes that a call was fused, or why it could not be."""
        self.has_run |= why_not is None
        self.why_never = None if self.has_run else why_not

    def note_fallback(self, reason: str) -> None:
        if not torch.compiler.is_compiling():
            self.fallbacks.add(reason)

    def why_stock(self) -> set[str]:
        return self.fallbacks


class MethodPatch(Patch):
    """A patch in the place of a method of its module, which looks like that bound method to code that inspects it."""

    method = "forward"

    @property
    def stock_method(self) -> Any:
        return getattr(type(self.module), self.method).__get__(self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        """Returns the stock signature, from which Trainer and generate decide which arguments to pass."""
        return inspect.signature(self.stock_method)

    # A __getattr__ would slow down the reading of every other attribute.
    __name__ = property(operator.attrgetter("method"))
    __self__ = property(operator.attrgetter("module"))
    __code__ = property(operator.attrgetter("stock_method.__code__"))
    __defaults__ = property(operator.attrgetter("stock_method.__defaults__"))
    __func__ = property(operator.attrgetter("stock_method.__func__"))
    __wrapped__ = property(operator.attrgetter("stock_method.__wrapped__"))


class _ClassForward:
    """A class's forward, which Dynamo cannot call through a class that is `allow_in_graph`, as diffusers' are."""

    def __init__(self, kind: type[nn.Module]) -> None:
        self.kind, self.function = kind, kind.forward

    def __reduce__(self) -> Any:
        return _ClassForward, (self.kind,)


class ForwardPatch(MethodPatch):
    """A patch that replaces its module's forward."""

    # Returns the result of a call that is known to be stock's, or NotImplemented. It comes before all other checks.
    shortcut: Callable[[Any, Any], Any] | None = None

    def install(self) -> None:
        super().install()
        self._record, self._class_forward = record_of(self.module), _ClassForward(type(self.module))
        holder, name = hooks.forward_slot(self.module)
        self.previous: Callable[..., Any] | None = holder.get(name)
        holder[name] = self
        vars(self.module).update({name: functools.partial(_refuse, why) for name, why in _REFUSALS.items()})

    def remove(self) -> None:
        """Restores the forward. A patch that someone has wrapped since stays in their chain, switched off."""
        super().remove()
        own = vars(self.module)
        if not any(isinstance(patch, ForwardPatch) for patch in record_of(self.module).patches.values()):
            for name in _REFUSALS:
                own.pop(name, None)
        holder, name = hooks.forward_slot(self.module)
        if own.get("forward") is self:
            del own["forward"]
            if self.previous is not None:
                own["forward"] = self.previous
        elif holder.get(name) is self:
            holder[name] = self.previous or self.stock_method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return (self.compiled if self.enabled and not is_exporting() else self.stock)(*args, **kwargs)
        # A shallow copy of the module has this same forward, and unlike a wrapper that borrows it, the same record.
        caller = sys._getframe(1)
        owner = caller.f_locals.get("self") if caller.f_code.co_name in _CALLERS else None
        if owner is not self.module and isinstance(owner, nn.Module) and peek_record(owner) is self._record:
            return self._call_on(owner, *args, **kwargs)
        if self.shortcut is not None and (result := self.shortcut(args, kwargs)) is not NotImplemented:
            return result
        if runs_stock() or not self.enabled:
            if self.previous is None:  # as `stock` would, with no call between
                return type(self.module).forward(self.module, *args, **kwargs)
            return self.stock(*args, **kwargs)
        if monitor.active_guard.value is not None:
            return self.monitored(*args, **kwargs)
        if is_transformed():
            if not is_in_own_mode():
                return self.stock(*args, **kwargs)
            with popped_function_mode():
                return self(*args, **kwargs)
        with self.backend_log:
            return self.forward(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def fall_back(self, reason: str, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the stock code, in the nested patches too."""
        self.fallbacks.add(reason)
        outer, stock_scope.value = stock_scope.value, scope_of_a_fallback(self.module.training)
        try:
            return self.stock(*map(computed, args), **{name: computed(x) for name, x in kwargs.items()})
        finally:
            stock_scope.value = outer

    def compiled(self, *args: Any, **kwargs: Any) -> Any:
        """Runs under torch.compile, which fuses pointwise work as well as we do."""
        return self.stock(*args, **kwargs)

    def monitored(self, *args: Any, **kwargs: Any) -> Any:
        """Runs within the trace of a module further out, which will fuse this one too."""
        return self.stock(*args, **kwargs)

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        forward, known = type(self.module).forward, self._class_forward.function
        return (known if forward is known else forward)(self.module, *args, **kwargs)

    def _call_on(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if module is self.module:
            return self(*args, **kwargs)
        self.note_fallback("it was called as a shallow copy of the module that was optimized")
        if isinstance(self.previous, ForwardPatch):
            return self.previous._call_on(module, *args, **kwargs)
        return (self.previous or type(module).forward.__get__(module))(*args, **kwargs)

    @property
    def __func__(self) -> Callable[..., Any]:
        """Returns an unbound forward, which accelerate wraps for mixed precision and binds again on unwrapping."""
        function = functools.partial(ForwardPatch._call_on, self)
        vars(function).update(__signature__=inspect.signature(type(self.module).forward), __name__="forward")
        return function

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Lets `inspect` find the source, and accelerate take off a wrapper that was there before us."""
        if self.previous is None:
            return getattr(self.stock_method, "__wrapped__", self.stock_method)  # type: ignore[no-any-return]
        if not hasattr(self.previous, "__wrapped__"):
            raise AttributeError("__wrapped__")
        return self.previous


class Skipped(NamedTuple):
    module: nn.Module
    pattern: str
    reason: str


Findings = Iterator[Patch | Skipped]


@dataclass
class PatchRecord:
    patches: dict[str, Patch] = field(default_factory=dict)  # by pattern
    refusals: dict[str, str] = field(default_factory=dict)


def record_of(module: nn.Module) -> PatchRecord:
    record: PatchRecord = vars(module).setdefault(_RECORD, PatchRecord())
    return record


def peek_record(module: nn.Module) -> PatchRecord | None:
    record: PatchRecord | None = module.__dict__.get(_RECORD)
    return record


def drop_record(module: nn.Module) -> None:
    vars(module).pop(_RECORD, None)


def patch_of(module: nn.Module, pattern: str) -> Patch | None:
    record = peek_record(module)
    return None if record is None else record.patches.get(pattern)


def each_module(root: nn.Module, pattern: str, match: Callable[[nn.Module], Patch | None]) -> Findings:
    """Tries `match` on every module. It returns None for an unrelated one, and raises Refusal for a near miss."""
    for module in root.modules():
        if patch_of(module, pattern) is None:
            try:
                patch = match(module)
            except Refusal as refusal:
                yield Skipped(module, pattern, str(refusal))
            else:
                if patch is not None:
                    yield patch


def stock_forward_of(module: nn.Module) -> Any:
    """Returns the instance's own forward, if it has one besides our patches and the libraries' hooks."""
    forward = dict.get(*hooks.forward_slot(module))
    while isinstance(forward, ForwardPatch):
        forward = forward.previous
    return forward


def has_own_forward(module: nn.Module) -> bool:
    """Returns whether the instance's forward has been replaced by code that we do not know."""
    if (forward := stock_forward_of(module)) is None or hooks.is_compressed_forward(module, forward):
        return False
    is_class_forward = getattr(forward, "__func__", None) is type(module).forward
    return not (is_class_forward and getattr(forward, "__self__", None) is module)


def require_class_forward(module: nn.Module) -> None:
    if has_own_forward(module):
        raise Refusal("its forward has been replaced")


def why_not_bypassed(module: nn.Module) -> str | None:
    """Returns what calling the module does besides running its class's forward. That can change with each call."""
    state = "hooked" if hooks.has_diffusers_hooks(module) else why_not_bare_within_hooks(module)
    return "offloaded" if state in (None, "wrapped") and hooks.is_offloaded(module) else state


def why_not_bare_within_hooks(module: nn.Module) -> str | None:
    """Returns what calling the module does besides its class's forward and the hooks of diffusers and accelerate."""
    own = vars(module)
    if (library := sharding.gatherer_of(module)) is not None:
        return f"sharded by {library}"
    if has_global_hooks():
        return "hooked"
    for name in HOOKS:
        if own[name] and (_in_a_foreign_checkpoint() or not all(map(_is_skippable, own[name].values()))):
            return "hooked"
    if own.get("_compiled_call_impl") or hasattr(type(module), "_opt_mod_attributes"):
        return "compiled"
    return "wrapped" if has_own_forward(module) else None


def why_a_part_must_be_called(
    root: nn.Module, with_root: bool = False, why: Callable[[nn.Module], str | None] = why_not_bypassed
) -> str | None:
    for path, module in root.named_modules():
        if (path or with_root) and (state := why(module)) is not None:
            return f"{f'its part {path}' if path else 'it'} is {state}"
    return None


def is_plain(value: Any) -> bool:
    """Returns whether `value` is a floating-point tensor that is not sharded, quantised or otherwise wrapped."""
    return (type(value) is Tensor or type(value) is nn.Parameter) and value.is_floating_point() and not value.is_nested


def _is_skippable(hook: Any) -> bool:
    if collector.is_skippable(hook) or hooks.is_decompression(hook):
        return True
    return not torch.is_grad_enabled() and hooks.is_input_grad_hook(hook)


def _in_a_foreign_checkpoint() -> bool:
    """Returns whether a checkpoint is on whose recomputation cannot learn what its forward was collecting."""
    return checkpointing() and checkpoint_choices()[0] is None


def _refuse(message: str) -> None:
    raise RuntimeError(message)
