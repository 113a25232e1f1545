"""Switches the implementation of a mixture of experts for a while."""

import contextlib
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

from torch import nn


def for_decoding(model: Any) -> contextlib.AbstractContextManager[Any]:
    """Returns the switch that the stock loop makes after the prompt, to experts that need nothing of the host.

    Later releases of transformers have none, and choose in each call.
    """
    switch: contextlib.AbstractContextManager[Any] = getattr(model, "_optimize_model_for_decode", nullcontext)()
    return switch


@contextlib.contextmanager
def experts_one_by_one(root: nn.Module) -> Iterator[None]:
    """Switches a mixture of experts to its eager loop for a while, since the grouped GEMM takes no float64."""
    configs = (vars(module).get("config") for module in root.modules())
    named: Any = [(config, getattr(config, "_experts_implementation", None)) for config in configs]
    grouped = [(config, name) for config, name in named if name in ("grouped_mm", "auto")]
    for config, _ in grouped:
        config._experts_implementation_internal = "eager"
    try:
        yield
    finally:
        for config, name in grouped:
            config._experts_implementation_internal = name
