"""The rotary embedding inside an attention module of transformers.

It is a function of the model's file, not a module. The patch runs the module's own forward over a copy of that
file's globals in which the function is ours, so that no other instance is affected.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from megawatt import ops
from megawatt.ops.rope import reference
from megawatt.ops.rope.op import tables_fit
from megawatt.patch.base import Findings, ForwardPatch, Mismatch, Patch, each_module, is_plain, require_class_forward

_FUNCTION = "apply_rotary_pos_emb"


class RopePatch(ForwardPatch):
    pattern = "rope"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _with_our_rope(type(self.module).forward)(self.module, *args, **kwargs)


def find(root: nn.Module) -> Findings:
    tables = next((module for module in root.modules() if "Rotary" in type(module).__name__), None)

    def match(module: nn.Module) -> Patch | None:
        code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
        if code is None or _FUNCTION not in code.co_names:
            return None
        require_class_forward(module)
        _with_our_rope(type(module).forward)
        return RopePatch(module, site=tables)

    return each_module(root, "rope", match)


@functools.cache
def _with_our_rope(forward: types.FunctionType) -> Callable[..., Any]:
    """Kept here and not on the patch, since it cannot be pickled."""
    if (inner := getattr(forward, "__wrapped__", None)) is not None:
        cells = getattr(forward, "__closure__", None) or ()
        if not any(_holds(cell, inner) for cell in cells):
            raise Mismatch("its forward is wrapped by a decorator that cannot be rebuilt")
        closure = (types.CellType(_with_our_rope(inner)) if _holds(cell, inner) else cell for cell in cells)
        return _rebuilt(forward, forward.__globals__, tuple(closure))
    if _FUNCTION not in forward.__globals__:
        raise Mismatch("its forward takes its rotary function from elsewhere")
    theirs = forward.__globals__[_FUNCTION]
    interleaved = _probe(theirs)

    def ours(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 4 and not kwargs and _takes(*args):
            return ops.rope(*args, interleaved=interleaved)
        return theirs(*args, **kwargs)

    return _rebuilt(forward, forward.__globals__ | {_FUNCTION: ours}, forward.__closure__)


def _holds(cell: types.CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # a variable that was never assigned
        return False


def _rebuilt(function: types.FunctionType, scope: dict[str, Any], closure: Any) -> Callable[..., Any]:
    copy = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _takes(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    if not all(is_plain(x) and x.device == q.device for x in (q, k, cos, sin)) or (q.ndim, k.ndim, cos.ndim) != (
        4,
        4,
        3,
    ):
        return False
    return q.shape[0] == k.shape[0] and q.shape[2:] == k.shape[2:] and cos.shape == sin.shape and tables_fit(q, cos)


def _probe(theirs: Callable[..., Any]) -> bool:
    """Whether the function is interleaved. Tables that cover part of a head must agree too, or raise."""
    generator = torch.Generator().manual_seed(0)
    q, k, cos, sin = (
        torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)
        for shape in ((2, 4, 3, 16), (2, 2, 3, 16), (2, 3, 16), (2, 3, 16))
    )
    layouts = {False, True}
    for width in (16, 8):
        tables = cos[..., :width], sin[..., :width]
        try:
            found = torch.cat(theirs(q.clone(), k.clone(), *tables), 1)
        except Exception as error:
            if width == 16:
                raise Mismatch("its rotary function does not take (q, k, cos, sin) with full-width tables") from error
            continue
        wanted = {layout: torch.cat(reference.rope(q, k, *tables, interleaved=layout), 1) for layout in layouts}
        layouts = {
            at for at in layouts if found.shape == wanted[at].shape and torch.allclose(found, wanted[at], atol=1e-5)
        }
    if not layouts:
        raise Mismatch("its rotary function pairs or rotates the elements in another way")
    return layouts.pop()
