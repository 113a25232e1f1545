"""The generate method of a causal language model of transformers."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn

from megawatt.engines.decode.graph_engine import GraphEngine
from megawatt.patch.attached import AttachedPatch
from megawatt.patch.base import Findings, MethodPatch, Patch, each_module
from megawatt.patch.integrations.transformers.decoding.analysis_cache import AnalysisCache, analyses_of, drop_analyses
from megawatt.patch.integrations.transformers.decoding.call import GenerateCall
from megawatt.patch.integrations.transformers.decoding.model_copy import Patcher
from megawatt.patch.integrations.transformers.decoding.support import is_stock, require_stock_loop
from megawatt.runtime.backends import Unsupported
from megawatt.runtime.device import why_no_triton
from megawatt.runtime.forcing import forced_backend
from megawatt.runtime.modes import is_transformed
from megawatt.runtime.refusal import Refusal

if TYPE_CHECKING:
    from megawatt.patch.integrations.transformers.decoding.generation import Generation


class GeneratePatch(AttachedPatch, MethodPatch):
    """Replaces generate with our loop. A call with an option that we cannot honour falls back to the stock loop."""

    pattern = method = "generate"

    def __init__(self, module: nn.Module, patcher: Patcher) -> None:
        super().__init__(module)
        self._patcher = patcher

    @property
    def analyses(self) -> AnalysisCache:
        return analyses_of(self.module, self.precision == "int8", self._patcher)

    def install(self) -> None:
        self.why_no_megakernel: set[str] = set()
        super().install()

    def remove(self) -> None:
        super().remove()
        drop_analyses(self.module)
        if vars(self.module).get("generate") is self:
            del vars(self.module)["generate"]
        vars(self.module).pop("__getstate__", None)

    def _attach(self) -> None:
        vars(self.module).setdefault("generate", self)
        vars(self.module).setdefault("__getstate__", self._module_state)

    def _module_state(self) -> dict[str, Any]:
        """Leaves this patch out of the model's copies, since a shallow one would generate with the original."""
        state = type(self.module).__getstate__(self.module)
        ours = "__getstate__", "init_continuous_batching"
        return {name: value for name, value in state.items() if value is not self and name not in ours}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.enabled or is_transformed():
            return self.stock_method(*args, **kwargs)
        call = None
        try:
            call = GenerateCall(self.module, self._as_keywords(args, kwargs))
            with self.backend_log:
                generation = self._start(call)
        except Refusal as refusal:
            if (forced := forced_backend("decode")) == "cuda":
                raise Unsupported(f"decode cannot run on the {forced} backend: {refusal}") from None
            self.note_fallback(f"the stock loop generated, since {refusal}")
        else:
            with self.backend_log:
                result = generation.finish()
            self._note_engine(generation)
            return result
        return call.run_stock_loop() if call and call.has_run_encoder else self.stock_method(*args, **kwargs)

    def _start(self, call: GenerateCall) -> "Generation":
        from megawatt.patch.integrations.transformers.decoding.start import start_generation

        if forced_backend("decode") is None and (reason := why_no_triton(next(call.model.parameters()))) is not None:
            raise Refusal(reason)
        require_stock_loop(call.model)
        return start_generation(self.analyses, call)

    def _note_engine(self, generation: "Generation") -> None:
        if generation.drafting is not None and generation.drafting.why_not is not None:
            self.note_fallback(f"it made no drafts, since {generation.drafting.why_not}")
        if (reason := generation.sequences.why_stock) is not None:
            self.note_fallback(f"the model's own Python ran its steps, since {reason}")
        elif isinstance(engine := generation.session.engine, GraphEngine):
            self.why_no_megakernel.add(str(generation.analysis.why_no_megakernel(generation.rows)))
            graph, why_not_fused = engine.graph, engine.plan.why_not_fused
            if why_not_fused is not None and forced_backend("decode") != "reference":
                self.note_fallback(f"its steps were fused layer by layer and not as a whole, since {why_not_fused}")
            if engine.cache.device.type == "cuda" and graph is not None and graph.why_not is not None:
                self.note_fallback(f"its steps ran without a graph, since {graph.why_not}")

    def _as_keywords(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        named = dict(zip(_parameters_of(self.stock_method.__func__), args, strict=False)) if args else {}
        if named.keys() & kwargs.keys() or "kwargs" in named:
            raise Refusal("its arguments did not fit")
        return named | kwargs


def find(root: nn.Module, optimize: Callable[..., nn.Module], restore: Callable[[nn.Module], nn.Module]) -> Findings:
    return each_module(root, "generate", functools.partial(_match, Patcher(optimize, restore)))


def _match(patcher: Patcher, module: Any) -> Patch | None:
    generates = is_stock(getattr(type(module), "generate", None), "generate") and "generate" not in vars(module)
    return GeneratePatch(module, patcher) if generates and not module.config.is_encoder_decoder else None


@functools.lru_cache(16)
def _parameters_of(method: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]
