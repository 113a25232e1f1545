"""Runs Liger-Kernel beside other contenders, although it rebinds names in transformers for the whole process."""

import importlib
import sys
from typing import Any

from megawatt.harness import models


class IsolatedGlobals:
    """A reusable context manager. Globals of a model's Python module that are rebound inside it hold only inside it."""

    def __init__(self, model: Any) -> None:
        self._globals = vars(sys.modules[type(_base_of(model)).__module__])
        self._rebound: dict[str, Any] = {}

    def __enter__(self) -> None:
        self._original = dict(self._globals)
        self._globals.update(self._rebound)

    def __exit__(self, *_: object) -> None:
        self._rebound = {name: now for name, was in self._original.items() if (now := self._globals[name]) is not was}
        self._globals.update(self._original)


def apply_liger(model: Any) -> None:
    """Applies Liger's default kernels to a model, which may have adapters. Call it within `IsolatedGlobals`."""
    base = _base_of(model)
    liger = importlib.import_module("liger_kernel.transformers")
    getattr(liger, f"apply_liger_kernel_to_{base.config.model_type.removesuffix('_text')}")(model=base)


def _base_of(model: Any) -> Any:
    return next(module for module in model.modules() if isinstance(module, models.transformers().PreTrainedModel))
