"""PEFT's adapters on experts. Its wrapper adds each to the whole weight in every call; ours run on the routed rows."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from megawatt.graph.origin import is_library
from megawatt.graph.tracer import Tracer
from megawatt.patch.base import ForwardPatch, Patch, has_own_forward, patch_of
from megawatt.patch.integrations.layers import is_parameter_wrapper
from megawatt.patch.integrations.transformers.experts import ExpertsPatch, Factors
from megawatt.runtime.refusal import Refusal


class AdaptedExpertsPatch(ExpertsPatch):
    """The patch of the outermost wrapper. There is one wrapper for each adapted weight."""

    def traced(self, tracer: Tracer, args: Any, kwargs: Any) -> Any:
        tracer.guard.add_code(_adapters_of.__code__, {})
        module, adapters = _adapters_of(self.module)
        if not isinstance(inner := patch_of(module, "experts"), ExpertsPatch) or not inner.enabled:
            raise Refusal("the experts within it are not fused")
        tracer.visited[inner] = None
        return inner.trace_experts(tracer, adapters, args, kwargs)


class NoticeAdaptersPatch(ForwardPatch):
    """A helper on the model around the experts. Before each call, it patches the wrappers that have come since."""

    pattern = "expert adapters"

    def __init__(self, module: nn.Module, places: list[tuple[nn.Module, str]]) -> None:
        super().__init__(module)
        self._places = places  # each module of experts, by its parent and its name there

    def install(self) -> None:
        super().install()
        self._notice()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._notice()
        return self.stock(*args, **kwargs)

    def _notice(self) -> None:
        for parent, name in self._places:
            wrapper = parent._modules.get(name)
            if is_parameter_wrapper(wrapper) and patch_of(wrapper, "experts") is None and not has_own_forward(wrapper):  # type: ignore[arg-type]
                AdaptedExpertsPatch(wrapper).install()  # type: ignore[arg-type]


def helpers_in(root: nn.Module) -> Iterator[Patch]:
    """Yields a helper for each model that has a list of layers with experts, or else for the experts' parent."""
    places: dict[nn.Module, list[tuple[nn.Module, str]]] = {}

    def visit(module: nn.Module, owner: nn.Module | None) -> None:
        for name, child in module.named_children():
            inner: Any = child
            if patch_of(inner.get_base_layer() if is_parameter_wrapper(child) else child, "experts") is not None:
                places.setdefault(module if owner is None else owner, []).append((module, name))
            else:
                visit(child, module if type(child) is nn.ModuleList else owner)

    visit(root, None)
    return (NoticeAdaptersPatch(owner, found) for owner, found in places.items())


def _adapters_of(module: Any) -> tuple[nn.Module, dict[str, Factors]]:
    """Returns the experts within the wrappers, and the active adapters by weight. The guard follows what this names."""
    adapters: dict[str, Factors] = {}
    while is_parameter_wrapper(module):
        functions = type(module).forward, module._activate_lora, getattr(module, "get_delta_factors", None)
        if not all(map(is_library, functions)):
            raise Refusal("its adapter is from an older PEFT, or has been changed")
        if module.merged and module.disable_adapters:
            raise Refusal("its adapter has to be unmerged first")
        if not (module.merged or module.disable_adapters):
            for name in (name for name in module.active_adapters if name in module.lora_A):
                if module.parameter_name in adapters:
                    raise Refusal("several adapters of one weight are active")
                left, right, scale = module.get_delta_factors(name)
                adapters[module.parameter_name] = (left * scale).contiguous(), right.contiguous()
        module = module.base_layer
    return module, adapters
