"""Runs the small copy's own code under the monitor, and records what each of its sections computes.

The sections are the embedding, each layer, and the head with its norm. Each but the first is given fresh noise in the
place of its input. So rounding does not build up with depth, and a small change in one layer of many still shows.
"""

import contextlib
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from megawatt.graph.guard import Guard
from megawatt.graph.monitor import monitoring
from megawatt.patch.integrations.transformers.decoding.reader.parts import ModelParts
from megawatt.runtime.refusal import Refusal

_CLAMPS = frozenset({"clamp", "clamp_", "clip", "clip_", "clamp_min", "clamp_min_", "clamp_max", "clamp_max_"})
# Anything else, such as a slice or a mask, may touch only tokens that the small vocabulary lacks.
_AFTER_THE_HEAD = frozenset({"mul", "mul_", "div", "div_", "tanh", "to", "float", "contiguous", "__get__"})


@dataclass
class Section:
    input: Tensor | None  # [T, hidden]
    output: Tensor | None = None
    bounds: set[float] = field(default_factory=set)  # of its clamps, which may be too wide to change a value here


def run_stock(parts: ModelParts, tokens: Tensor, positions: Tensor, guard: Guard) -> list[Section]:
    """Adds the code that runs to the guard. Raises Refusal if any of it is the user's, or draws random numbers."""
    starts = [*(layer.module for layer in parts.layers), parts.final_norm]
    recorder = _SectionRecorder(starts)
    inputs = {
        "input_ids": tokens[None],
        "attention_mask": torch.ones_like(tokens)[None],
        "position_ids": positions[None],
    }
    with contextlib.ExitStack() as stack:
        for module in starts:
            stack.enter_context(module.register_forward_pre_hook(recorder.begin_section, with_kwargs=True))
        stack.enter_context(parts.head.register_forward_hook(recorder.note_head))
        with monitoring(guard, "none"), recorder:
            logits = parts.root(**inputs, use_cache=False, return_dict=True).logits
    if len(recorder.sections) != len(starts) + 1 or not recorder.is_after_head:
        raise Refusal("it does not run each of its layers, its last norm and its head")
    recorder.sections[-1].output = logits[0]
    return recorder.sections


class _SectionRecorder(TorchFunctionMode):
    def __init__(self, starts: list[nn.Module]) -> None:
        super().__init__()
        self._starts, self._generator = iter(starts), torch.Generator().manual_seed(1)
        self.sections, self.is_after_head = [Section(None)], False

    def begin_section(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if module is not next(self._starts, None):
            raise Refusal("it does not run its layers once each, in their order")
        given = args[0] if args else kwargs["hidden_states"]
        noise = torch.randn(given.shape, dtype=given.dtype, generator=self._generator)
        self.sections[-1].output = given[0]
        self.sections.append(Section(noise[0].clone()))
        return ((noise, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": noise})

    def note_head(self, *_: Any) -> None:
        self.is_after_head = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if self.is_after_head and name not in _AFTER_THE_HEAD:
            raise Refusal(f"it applies {name} to its logits")
        if name in _CLAMPS and args[0].is_floating_point():
            bounds = (abs(float(each)) for each in (*args[1:], *kwargs.values()) if each is not None)
            self.sections[-1].bounds.update(filter(math.isfinite, bounds))
        elif name == "dropout" and kwargs.get("training", True) and kwargs.get("p", 0.5) > 0:
            raise Refusal("it is in training mode, and has dropout")
        elif name.startswith(("rand", "uniform", "normal_", "bernoulli", "multinomial")) and "generator" not in kwargs:
            raise Refusal("it is in training mode, and draws random numbers")
        return func(*args, **kwargs)
