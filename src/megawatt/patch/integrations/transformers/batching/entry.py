"""`init_continuous_batching`, through which `generate_batch` and `transformers serve` get their manager."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from megawatt.graph.origin import is_library
from megawatt.patch.attached import AttachedPatch
from megawatt.patch.base import MethodPatch, Patch
from megawatt.patch.integrations.transformers.decoding.model_copy import Patcher
from megawatt.runtime.modes import is_transformed
from megawatt.runtime.refusal import Refusal

_CACHED_MANAGER = "_cached_continuous_batching_manager"


class BatchingPatch(AttachedPatch, MethodPatch):
    """Returns our manager, or the stock one for a model that our engine cannot run. It serves the generate pattern."""

    pattern, method = "batching", "init_continuous_batching"

    def __init__(self, module: nn.Module, patcher: Patcher) -> None:
        super().__init__(module)
        self._patcher = patcher

    def install(self) -> None:
        super().install()
        vars(self.module).setdefault(_CACHED_MANAGER, None)  # a guard fails when the model gains an attribute

    def remove(self) -> None:
        """Leaves a kept or running manager alive. It uses the stock loop until the model is optimized again."""
        super().remove()
        for name, ours in ((self.method, self), (_CACHED_MANAGER, None)):
            if vars(self.module).get(name, False) is ours:
                del vars(self.module)[name]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.enabled and not is_transformed() and vars(self.module).setdefault(_CACHED_MANAGER, None) is None:
            from megawatt.patch.integrations.transformers.batching.manager import new_manager

            given = self.__signature__.bind(*args, **kwargs).arguments
            try:
                return new_manager(self.module, self._patcher, **given)
            except Refusal as refusal:
                self.note_fallback(f"the stock loop batched its requests, since {refusal}")
        return self.stock_method(*args, **kwargs)

    def _attach(self) -> None:
        vars(self.module).setdefault(self.method, self)


def helpers_in(patches: Iterable[Patch], patcher: Patcher) -> Iterator[BatchingPatch]:
    for module in (patch.module for patch in patches if patch.pattern == "generate"):
        if is_library(getattr(type(module), BatchingPatch.method, None)) and BatchingPatch.method not in vars(module):
            yield BatchingPatch(module, patcher)
