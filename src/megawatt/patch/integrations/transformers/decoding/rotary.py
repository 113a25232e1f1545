"""Makes a model's rotary embedding one node of a trace.

Its forward switches autocast and writes through views, which a trace cannot hold, and has nothing to fuse.
"""

import contextlib
import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megawatt.graph.origin import is_library
from megawatt.graph.sharing import Labelled
from megawatt.graph.tracer import active_tracer
from megawatt.patch.integrations.transformers.decoding.capture_check import HostCheck
from megawatt.runtime import private
from megawatt.runtime.refusal import Refusal


class RotaryNodes:
    """The rotary embeddings of a model. LongRoPE, which asks the device for the length, gets it from the host."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = list(filter(_is_rotary, model.modules()))
        limits = {_max_short_length(module) for module in self._modules} - {None}
        self.max_short_length = limits.pop() if len(limits) == 1 else None
        self._forms = {module: self._forms_of(module) for module in self._modules}

    @contextlib.contextmanager
    def traced(self, view: list[Any]) -> Iterator[None]:
        """Has each call within add a node. `view` will by then hold the placeholder of the cache's view."""
        for module in self._modules:
            vars(module)["forward"] = partial(self._forward, module, view)
        try:
            yield
        finally:
            for module in self._modules:
                del vars(module)["forward"]

    def _forms_of(self, module: nn.Module) -> tuple[nn.Module, nn.Module]:
        """Returns the embedding for short rows and the one for long rows."""
        if self.max_short_length is None or _max_short_length(module) is None:
            return module, module
        return _fixed_at(module, self.max_short_length), _fixed_at(module, self.max_short_length + 1)

    def _forward(self, module: Any, view: list[Any], *args: Any, **kwargs: Any) -> Any:
        if (tracer := active_tracer.value) is None:  # another thread's call
            return type(module).forward(module, *args, **kwargs)
        forms = self._forms[module]
        # The monitor sees this call, so its code is guarded as all other is.
        with private.no_torch_functions(), private.no_dispatch_modes(), HostCheck(tracer.guard) as check:
            result = type(module).forward(forms[0], *args, **kwargs)
        if check.why_no_graph is not None or check.reads_values:
            raise Refusal("its rope depends on the length")
        site = Labelled((forms, self.max_short_length or 0), id(module))
        return tracer.leaf(_embed, lambda *_: result, site, view[0], args, kwargs, kind="rotary")


def _embed(site: Labelled, view: Any, args: Any, kwargs: Any) -> Any:
    forms, max_short_length = site.value
    module = forms[view.longest > max_short_length]
    return type(module).forward(module, *args, **kwargs)


def _is_rotary(module: nn.Module) -> bool:
    has_frequencies = any(name.endswith("inv_freq") for name in module._buffers)
    is_bare = not (module._modules or module._parameters or "forward" in vars(module))
    return has_frequencies and is_bare and "Rotary" in type(module).__name__ and is_library(type(module).forward)


def _max_short_length(module: Any) -> int | None:
    is_longrope = getattr(module, "rope_type", None) == "longrope"
    return module.config.rope_parameters["original_max_position_embeddings"] if is_longrope else None


def _fixed_at(module: Any, length: int) -> nn.Module:
    """Returns a copy of a LongRoPE that keeps the frequencies of one length."""
    fixed: Any = copy.copy(module)
    fixed._buffers = {name: x.clone() for name, x in module._buffers.items()}
    fixed._non_persistent_buffers_set = set(module._non_persistent_buffers_set)
    like: Tensor = module.inv_freq
    type(module).forward(fixed, like, torch.full((1, 1), length - 1, device=like.device))
    fixed.rope_type = "default"
    return fixed  # type: ignore[no-any-return]
