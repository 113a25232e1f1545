"""The patch of a mixer, which runs the mixer's own forward with our functions in the place of the library's."""

import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from megawatt.graph import monitor
from megawatt.graph.tracer import Opaque, Tracer
from megawatt.graph.whole_slices import WholeSlices
from megawatt.patch.base import Findings, Patch, each_module, require_class_forward
from megawatt.patch.flat.batch import is_cache
from megawatt.patch.integrations.transformers.config import register
from megawatt.patch.integrations.transformers.recurrent.boundaries import BOUNDARIES, LEAKS, is_packed
from megawatt.patch.integrations.transformers.recurrent.cache import EmptyCache, StatefulPatch
from megawatt.patch.integrations.transformers.recurrent.routing import (
    is_mixer,
    require_route,
    route_for_dynamo,
    route_of,
)
from megawatt.patch.stock_scope import runs_stock
from megawatt.runtime.device import why_no_kernel
from megawatt.runtime.forcing import forcing
from megawatt.runtime.modes import is_transformed
from megawatt.runtime.refusal import Refusal


class MixerPatch(StatefulPatch):
    """A patch whose `stock` still runs our convolution and recurrence, which cost less than stock's at any size."""

    has_run = True  # even a mixer that is never traced is ours

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, "recurrent")

    def install(self) -> None:
        super().install()
        register()  # which lets a trace take a cache

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not (runs_stock() or not self.enabled or is_transformed()):
            return super().__call__(*args, **kwargs)
        if self.enabled and monitor.active_guard.value is not None:
            return self.monitored(*args, **kwargs)
        with self.backend_log:
            return self.stock(*args, **kwargs)

    def compiled(self, *args: Any, **kwargs: Any) -> Any:
        """Runs under torch.compile, with our convolution and recurrence as custom ops."""
        x = args[0] if args else next(iter(kwargs.values()))
        gains = self.starts_in(kwargs) is not None or why_no_kernel(x) is None
        if not gains or (route := route_for_dynamo(type(self.module))) is None:
            return self.stock(*args, **kwargs)
        for file, name in route.functions:
            callable(getattr(sys.modules[file], name))  # so that Dynamo guards it, and compiles again if it is rebound
        return route.forward(self.module, *args, **kwargs)

    def traced(self, tracer: Tracer, args: Any, kwargs: Any) -> Any:
        def seen(x: Any) -> Any:
            return EmptyCache(tracer, x) if type(x) is Opaque and not isinstance(x, Tensor) else x

        if (reason := monitor.depends_on(self._why_stock_forward)) is not None:
            raise Refusal(reason)
        with WholeSlices(tracer):
            return self._run(*map(seen, args), **{name: seen(x) for name, x in kwargs.items()})

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._library_forward(*args, **kwargs)
        x, starts = args[0] if args else next(iter(kwargs.values())), self.starts_in(kwargs)
        reason = self._why_stock_forward() if self.enabled else None
        if self.enabled and reason is None:
            reason = "a transform sees its calls" if is_transformed() else None if any(forcing()) else why_no_kernel(x)
            if reason is None:
                return self._run(*args, **kwargs)
            self.note_fallback(reason)
        elif reason is not None:
            self.note_fallback(reason if starts is None else f"{reason}, {LEAKS}")
            return self._library_forward(*args, **kwargs)
        if starts is not None and any(map(is_cache, (*args, *kwargs.values()))):
            self.note_fallback(f"it has a cache and no kernel, {LEAKS}")
        elif starts is not None:
            return _one_by_one(self._library_forward, x, starts, args, kwargs)
        return self._library_forward(*args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if is_packed.value and self.starts_in(kwargs) is None:
            self.note_fallback(f"its layer does not pass on its keywords, {LEAKS}")
        return route_of(type(self.module).forward).forward(self.module, *args, **kwargs)

    def _library_forward(self, *args: Any, **kwargs: Any) -> Any:
        ours = None if self.starts_in(kwargs) is None else self.keyword
        return super().stock(*args, **{name: x for name, x in kwargs.items() if name != ours})

    def _why_stock_forward(self) -> str | None:
        try:
            require_route(self.module)
        except Refusal as refusal:
            return str(refusal)
        return None


def find(root: nn.Module) -> Findings:
    def match(module: nn.Module) -> Patch | None:
        if not is_mixer(module):
            return None
        try:
            require_class_forward(module)
            require_route(module)
        except Refusal as refusal:
            raise Refusal(f"{refusal}, {LEAKS}") from None
        return MixerPatch(module)

    return each_module(root, "recurrent", match)


def _one_by_one(forward: Callable[..., Tensor], x: Tensor, starts: Tensor, args: Any, kwargs: Any) -> Tensor:
    """Runs a mixer on each document alone."""
    kwargs = {name: each for name, each in kwargs.items() if name not in BOUNDARIES}

    def run(document: Tensor) -> Tensor:
        given = (document if each is x else each for each in args)
        return forward(*given, **{name: document if each is x else each for name, each in kwargs.items()})

    bounds = ([0, *marks.nonzero()[:, 0].tolist(), x.shape[1]] for marks in starts)
    rows = ([run(row[None, a:b]) for a, b in itertools.pairwise(each)] for row, each in zip(x, bounds, strict=True))
    return torch.cat([torch.cat(row, 1) for row in rows])
