"""Attention modules of transformers that rotate q and k. The rule finds the rotation in the module's trace."""

import contextlib
import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from megawatt.graph.call import Call, DynamicSizes
from megawatt.patch.base import Findings, Patch, each_module, require_class_forward
from megawatt.patch.fused import rules_match
from megawatt.runtime.refusal import Refusal


class RopePatch(Patch):
    pattern = "rope"


def find(root: nn.Module) -> Findings:
    tables = next((module for module in root.modules() if "Rotary" in type(module).__name__), None)
    is_known = functools.cache(_is_known)

    def match(module: nn.Module) -> Patch | None:
        forward = inspect.unwrap(type(module).forward)
        names = getattr(getattr(forward, "__code__", None), "co_names", ())
        rotary = [name for name in names if name.startswith("apply_rotary") and name in forward.__globals__]
        if not rotary:
            return None
        require_class_forward(module)
        patch, known = RopePatch(module, site=tables), [is_known(forward.__globals__[name]) for name in rotary]
        if not any(known):
            raise Refusal("its rotary function pairs or rotates the elements in a way that no rule knows")
        if not all(known):
            patch.note_outcome(
                "it has several rotary functions, and only a call shows whether a rule knows the one in use"
            )
        return patch

    return each_module(root, "rope", match)


def _is_known(function: Any) -> bool:
    """Returns whether the rope rule matches a rotary function.

    It is traced on q and k and on one tensor, with tables for the whole head and for half of it, and then with one
    complex table, with the heads before the tokens and after them.
    """

    def with_complex_table(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
        return function(q, k, torch.complex(cos, sin))

    holder = nn.Module()
    vars(holder)["forward"] = function  # so that the guard reaches it
    q_and_k, tokens_first = [(2, 4, 3, 16), (2, 2, 3, 16)], [(2, 3, 4, 16), (2, 3, 2, 16)]
    probes = [(function, tensors, width) for tensors in (q_and_k, q_and_k[:1]) for width in (16, 8)]
    for probed, tensors, width in (*probes, (with_complex_table, q_and_k, 8), (with_complex_table, tokens_first, 8)):
        given = [torch.zeros(shape, device="cpu") for shape in (*tensors, (2, 3, width), (2, 3, width))]
        with contextlib.suppress(Refusal):
            if rules_match("rope", probed, holder, Call(given, {}, DynamicSizes())):
                return True
    return False
