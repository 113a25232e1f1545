"""Finds the functions that a mixer's forward calls, and makes a version of that forward which calls ours."""

import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from megawatt.graph.origin import Stock, closure_of, is_library, with_inner_code
from megawatt.graph.overlay import with_globals
from megawatt.patch.integrations.transformers.recurrent.functions import OURS, SCANS
from megawatt.runtime.private import constant_under_compile
from megawatt.runtime.refusal import Refusal

_CONVOLUTION = "causal_conv1d_fn"
DISPATCHER = "use_kernel_func_from_hub_with_fallback"  # transformers' decorator of a function that has a kernel
_OF_A_SCAN = frozenset({"A_log", "dt_bias"})
_COPIED_ROUTES = types.SimpleNamespace()


class Route:
    """A mixer's forward with our functions among its globals, and among those of the helpers through which it calls."""

    def __init__(self, forward: Callable[..., Any], copies: bool = False) -> None:
        self._copies = copies  # as `with_globals` takes it
        self.functions: list[tuple[str, str]] = []  # the globals that it may call, by module and name
        self._stock: list[Stock] = []
        self._helpers: list[tuple[dict[str, Any], str, Any]] = []
        self.names: set[str] = set()  # of the functions that are replaced
        self.forward = self._routed(forward)
        if (reason := self.why_rebound()) is not None:  # or it would keep that function after the user has dropped it
            raise Refusal(reason)

    def why_rebound(self) -> str | None:
        for scope, name, helper in self._helpers:
            if scope.get(name) is not helper:
                return f"{name} has been rebound"
        return next(filter(None, map(Stock.why_rebound, self._stock)), None)

    def _routed(self, function: Any) -> Callable[..., Any]:
        replacements: dict[str, Any] = {}
        for scope, name in _globals_of(function):
            named = function_of(scope[name])
            if type(scope[name]) is types.FunctionType:
                self.functions.append((scope["__name__"], name))
            if name in OURS:
                self.names.add(name)
                self._stock.append(Stock(name, functools.partial(_read, scope, name)))
                replacements[name] = functools.partial(OURS[name], named)
            elif getattr(named, "__code__", None) and named.__code__.co_qualname.startswith(DISPATCHER):
                raise Refusal(f"no fused kernel computes its {name}")
            elif is_helper(name) and any(each in OURS for _, each in _globals_of(named)):
                self._helpers.append((scope, name, scope[name]))
                replacements[name] = self._routed(named)
            elif is_helper(name) and (type(named) is not types.FunctionType or not is_library(named)):
                raise Refusal(f"{name} has been rebound")
            elif is_helper(name):
                self._routed(named)  # which refuses a kernel that we lack
        if (routed := with_globals(function, replacements, self._copies)) is None:
            raise Refusal("its forward has a decorator that hides it")
        return routed


def require_route(module: nn.Module) -> None:
    """Raises Refusal if a mixer, as its forward and its functions are now bound, must run the stock code."""
    route = route_of(type(module).forward)
    if (reason := route.why_rebound()) is not None:
        raise Refusal(reason)
    if _CONVOLUTION not in route.names:
        raise Refusal("its forward is not that of transformers")
    has_scan = not _OF_A_SCAN.isdisjoint(module._parameters)
    if has_scan and route.names.isdisjoint(scan.__name__ for scan in SCANS):
        raise Refusal("no fused kernel computes its recurrence")


def is_mixer(module: nn.Module) -> bool:
    """Returns whether the module's class, or a base of it, calls one of transformers' causal convolutions."""
    return _is_mixer(type(module))  # type: ignore[arg-type]


def route_for_dynamo(kind: type) -> Route | None:
    """Returns a route that Dynamo can inline, unless the stock code must run."""
    name = _copy_route(kind)
    return None if name is None else getattr(_COPIED_ROUTES, name)


@constant_under_compile
def _copy_route(kind: Any) -> str | None:
    """Runs as Dynamo traces, which lets it return only a constant. So it returns the name of a new attribute."""
    try:
        route = Route(kind.forward, copies=True)
    except Refusal:
        return None
    setattr(_COPIED_ROUTES, name := f"route_{id(route)}", route)
    return name if _CONVOLUTION in route.names else None


route_of = functools.lru_cache(64)(Route)


@functools.lru_cache(1024)
def _is_mixer(kind: type) -> bool:
    forwards = (vars(base).get("forward") for base in kind.__mro__)
    return any("causal_conv1d_f" in name for forward in forwards for _, name in _globals_of(forward))


def is_helper(name: str) -> bool:
    """Returns whether this may be one of the functions by which later releases choose between a step and a scan."""
    return name.endswith("_forward") and "attention" not in name


def _globals_of(function: Any) -> Iterator[tuple[dict[str, Any], str]]:
    if type(inner := inspect.unwrap(function)) is types.FunctionType:
        names = {name for code in with_inner_code(inner.__code__) for name in code.co_names}
        yield from ((inner.__globals__, name) for name in sorted(names & inner.__globals__.keys()))


def _read(scope: dict[str, Any], name: str) -> Any:
    return function_of(scope.get(name))


def function_of(value: Any) -> Any:
    """Looks through the module in which the `kernels` package wraps a function."""
    if isinstance(value, nn.Module) and (forward := type(value).forward).__module__.startswith("kernels."):
        return closure_of(forward).get("func", value)
    return value
