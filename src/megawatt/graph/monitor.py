"""Sees each Python function that a traced call enters, before it runs.

It adds what the function may read to the guard, and stops the call if a replay could not skip the function.
"""

import contextlib
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from megawatt.graph.guard import Guard
from megawatt.graph.lines import line_changing_state, line_naming, raising_line
from megawatt.graph.origin import Origin, bindings_of, is_users, names_its_attributes, origin_of, why_impure
from megawatt.graph.proxy import target_of
from megawatt.graph.undo import CHANGES_STATE, unchanging
from megawatt.runtime import private
from megawatt.runtime.refusal import Refusal
from megawatt.runtime.replay.static_graph import gc_disabled
from megawatt.runtime.settings import ThreadSetting

# What may be skipped of the user's code: nothing, what is proved pure, or all in which nothing wrong is seen.
Trust = Literal["none", "proved", "asked"]

# Python's own modules that only compute, and those in which a library may do its bookkeeping unseen.
_PURE = frozenset({
    "_collections_abc", "abc", "collections", "contextlib", "copy", "copyreg", "dataclasses", "enum", "functools",
    "inspect", "numbers", "operator", "types", "typing", "namedtuple",
})  # fmt: skip
_BOOKKEEPING = frozenset({
    "_frozen_importlib", "_frozen_importlib_external", "_weakrefset", "importlib", "logging", "os", "packaging", "re",
    "threading", "typing_extensions", "warnings", "weakref",
})  # fmt: skip
_MODEL_CODE = ("torch.nn.", "torch.functional", "torch.ao.", "torch.distributed.")
# The parts of PyTorch that proved code may call. The others seed, save, time or communicate.
_PURE_TORCH = (
    "torch.nn.", "torch.functional", "torch._tensor", "torch._VF", "torch._jit_internal", "torch.amp.",
    "torch.autograd.grad_mode", "torch.autograd.function", "torch.fx.", "torch.jit", "torch.overrides",
    "torch.compiler", "torch.utils._contextlib", "torch._library.simple_registry",
)  # fmt: skip
# Even code that the user asked to have replayed changes these, or is changed through them, unseen.
_STATEFUL = (Iterator, random.Random, np.random.Generator, np.random.RandomState, np.ndarray)
# While a call is monitored, patches run the stock code, which is to be seen.
active_guard = ThreadSetting[Guard | None](None)


@contextlib.contextmanager
def monitoring(guard: Guard, trust: Trust) -> Iterator[set[int]]:
    """Raises Refusal unless the calls within can be skipped. Whatever they change among the guarded values is undone.

    It yields a set that gathers the ids of the user's code that runs.
    """
    monitor, previous = _Monitor(guard, trust), sys.gettrace()
    python_rng, numpy_rng = random.getstate(), np.random.get_state()
    # The collector would run finalizers, which are no part of the call.
    with gc_disabled(), _naming_the_line(monitor), unchanging(guard), active_guard.set_to(guard):
        sys.settrace(monitor.enter)
        try:
            yield monitor.users_codes
        finally:
            sys.settrace(previous)
            guard.is_filling_a_cache = False  # a refusal ends the tracing before that function returns
            now = np.random.get_state()
            used_rng = random.getstate() != python_rng or not all(map(np.array_equal, now, numpy_rng))
            random.setstate(python_rng)
            np.random.set_state(numpy_rng)
    if used_rng or monitor.refusal is not None:
        raise Refusal(monitor.refusal or "it draws random numbers in Python")


@contextlib.contextmanager
def _naming_the_line(monitor: "_Monitor") -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        is_change = str(refusal) == CHANGES_STATE
        refusal.line = refusal.line or (line_changing_state(monitor.codes()) if is_change else raising_line(refusal))
        raise


def depends_on(read: Callable[[], Any]) -> Any:
    """Guards and returns a value that our own code decides by, which the monitor does not look into."""
    return read() if active_guard.value is None else active_guard.value.add_reader(read)


class Unmonitored(contextlib.ExitStack):
    """Enters and leaves a context where the monitor does not look, for a setting that a replay need not make."""

    def __init__(self, context: contextlib.AbstractContextManager[Any]) -> None:
        super().__init__()
        self.enter_context(context)

    def __exit__(self, *error: Any) -> Any:
        return super().__exit__(*error)


class _Admitted(NamedTuple):
    origin: Origin
    code: types.CodeType  # kept so that its id is not reused


class _Monitor:
    def __init__(self, guard: Guard, trust: Trust) -> None:
        self.guard, self.trust = guard, trust
        self.refusal: str | None = None
        self._origins: dict[tuple[int, int], _Admitted] = {}  # by the ids of code and globals
        self.users_codes: set[int] = set()
        self._users_names: dict[str, types.CodeType] = {}  # each with a function that uses it
        self._is_skipping = False

    def enter(self, frame: types.FrameType, event: str, _: Any) -> Any:
        if self._is_skipping:
            return None
        code, scope, module = frame.f_code, target_of(frame.f_globals), str(frame.f_globals.get("__name__"))
        known = self._origins.get(key := (id(code), id(scope)))
        origin = origin_of(code, scope) if known is None else known.origin
        package = "namedtuple" if module.startswith("namedtuple_") else module.partition(".")[0]
        if origin == "megawatt":
            return None if module.startswith(("megawatt.patch.", "megawatt.nn.")) else self._skip(frame)
        if origin == "python" and package in _PURE:
            return None
        is_proved = bool(self.users_codes) and self.trust == "proved" and self._is_called_by_the_user(frame)
        is_import = "importlib" in package
        if (package in _BOOKKEEPING and (is_import or not is_proved)) or (known is None and _interrupts(frame)):
            return self._skip(frame)
        is_impure_torch = package == "torch" and module != "torch" and not module.startswith(_PURE_TORCH)
        if origin == "python" or package == "triton" or (is_proved and is_impure_torch):
            self._refuse(f"it calls {module}.{code.co_qualname}")
        # The rest of PyTorch reads no model's settings, and keeps registries that any op may add to.
        if known is None and (package != "torch" or origin == "user" or module.startswith(_MODEL_CODE)):
            self._origins[key] = _Admitted(origin, code)
            with private.no_torch_functions():
                self._admit(code, scope, origin)
        if id(code) in self.guard.caches and not self.guard.is_filling_a_cache and _takes_constants(frame):
            self.guard.is_filling_a_cache, frame.f_trace_lines = True, False
            return self._leave_cache
        return None

    def codes(self) -> list[types.CodeType]:
        """Returns the user's code that has run, the latest first."""
        return [each.code for each in reversed(self._origins.values()) if each.origin == "user"]

    def _leave_cache(self, frame: types.FrameType, event: str, _: Any) -> Any:
        self.guard.is_filling_a_cache = event != "return"
        return self._leave_cache

    def _is_called_by_the_user(self, frame: types.FrameType) -> bool:
        """Returns whether the caller is the user's code, looking through stdlib frames such as os.environ's `get`."""
        caller = frame.f_back
        while caller is not None and origin_of(caller.f_code, caller.f_globals) == "python":
            caller = caller.f_back
        return caller is not None and id(caller.f_code) in self.users_codes

    def _admit(self, code: types.CodeType, scope: dict[str, Any], origin: Origin) -> None:
        names = self.guard.add_code(code, scope)
        # Rules and kernels call PyTorch's functions by name, and would apply someone's wrapper a second time.
        for space, name in bindings_of(code, scope):
            if space is vars(F) and callable(space.get(name)) and is_users(space[name]):
                self._refuse(f"torch.nn.functional.{name} has been rebound")
        if origin == "user":
            who = _not_a_librarys(code)
            if self.trust == "none":
                self._refuse(who)
            if (found := why_impure(code, self.trust == "asked")) is not None:
                self._refuse(f"{who}, and {found[0]}", line_naming(code, found[1]))
            if id(code) not in self.guard.codes and self.trust == "proved":
                self._refuse(f"{who}, and is called by a way that cannot be guarded")
            self.users_codes.add(id(code))
            names -= {"getattr"} if "getattr" in names and names_its_attributes(code) else set()
            self._users_names |= dict.fromkeys((*names, *code.co_freevars), code)
        for name in self._users_names.keys() & self.guard.opaque.keys():
            value, user = self.guard.opaque[name], self._users_names[name]
            if self.trust == "proved" or isinstance(value, _STATEFUL) or _is_extension(value):
                self._refuse(
                    f"{_not_a_librarys(user)}, and uses {name}, which cannot be guarded", line_naming(user, name)
                )

    def _skip(self, frame: types.FrameType) -> Any:
        self._is_skipping, frame.f_trace_lines = True, False
        return self._leave

    def _leave(self, frame: types.FrameType, event: str, _: Any) -> Any:
        self._is_skipping = event != "return"
        return self._leave

    def _refuse(self, reason: str, line: str = "") -> NoReturn:
        self.refusal, refusal = reason, Refusal(reason)
        refusal.line = line
        raise refusal


def _not_a_librarys(code: types.CodeType) -> str:
    return f"{code.co_qualname} is not a library's code"


def _interrupts(frame: types.FrameType) -> bool:
    """Returns whether this is a finalizer, or a signal's handler, which is given the frame that it interrupts."""
    return frame.f_code.co_name == "__del__" or any(local is frame.f_back for local in frame.f_locals.values())


def _takes_constants(frame: types.FrameType) -> bool:
    """Returns whether no argument is a tensor or a placeholder, so that the result is not one trace's alone."""
    leaves = private.pytree.tree_leaves(dict(frame.f_locals))
    return not any(type(x).__module__.startswith("megawatt.graph") or isinstance(x, Tensor) for x in leaves)


def _is_extension(value: Any) -> bool:
    """Returns whether this is a function of a C extension, which may write into a tensor without PyTorch knowing."""
    if not isinstance(value, types.BuiltinFunctionType) or value.__module__ is None:
        return False
    module_name = str(getattr(value.__module__, "__name__", value.__module__))  # psutil puts the module itself there
    return module_name.partition(".")[0] not in sys.stdlib_module_names | {"numpy", "torch"}
