"""Attention modules of transformers that rotate q and k. The rule finds the rotation in the module's trace."""

import inspect
from typing import Any

import torch
from torch import nn

from megawatt.graph.call import Call, DynamicSizes
from megawatt.graph.guard import Guard
from megawatt.graph.rewriter import Options
from megawatt.graph.rules import fused
from megawatt.graph.sizes import Sizes
from megawatt.graph.trace import trace
from megawatt.patch.base import Findings, Patch, each_module, require_class_forward
from megawatt.runtime.refusal import Refusal


class RopePatch(Patch):
    pattern = "rope"


def find(root: nn.Module) -> Findings:
    tables = next((module for module in root.modules() if "Rotary" in type(module).__name__), None)
    verdicts: dict[Any, bool] = {}

    def match(module: nn.Module) -> Patch | None:
        forward = inspect.unwrap(type(module).forward)
        names = [
            name
            for name in getattr(getattr(forward, "__code__", None), "co_names", ())
            if name.startswith("apply_rotary")
        ]
        if not (functions := [forward.__globals__[name] for name in names if name in forward.__globals__]):
            return None
        require_class_forward(module)
        for function in functions:
            if function not in verdicts:
                verdicts[function] = _is_known(function)
        patch = RopePatch(module, site=tables)
        if not any(map(verdicts.get, functions)):
            raise Refusal("its rotary function pairs or rotates the elements in a way that no rule knows")
        if not all(map(verdicts.get, functions)):
            patch.note_outcome(
                "it has several rotary functions, and only a call shows whether a rule knows the one in use"
            )
        return patch

    return each_module(root, "rope", match)


def _is_known(function: Any) -> bool:
    """Returns whether the rope rule matches a rotary function.

    It is traced on q and k and on one tensor, with tables for the whole head and for half of it.
    """
    for tensors in ([(2, 4, 3, 16), (2, 2, 3, 16)], [(2, 4, 3, 16)]):
        for width in (16, 8):
            given = [torch.zeros(shape, device="cpu") for shape in (*tensors, (2, 3, width), (2, 3, width))]
            holder, call = nn.Module(), Call(given, {}, DynamicSizes())
            vars(holder)["forward"] = function  # so that the guard reaches it
            try:
                program = trace(function, call, Guard(holder), Sizes(call.sizes), "proved").program
            except Refusal:
                continue
            _, found = fused(program, Options(frozenset(["rope"]), None, True))
            if found:
                return True
    return False
