"""Runs kernels in Triton's interpreter, mended where it differs from a GPU.

The interpreter keeps bfloat16 as raw 16-bit integers, so that its arithmetic and casts are silently wrong.
The repairs replace private names of Triton 3.6 to 3.9, and apply when this module is first imported.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter as stock

Builder, Handle = stock.InterpreterBuilder, stock.TensorHandle

# The interpreter keeps the program's index in a global.
_one_at_a_time = threading.Lock()


def interpret(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    if not isinstance(kernel, stock.InterpretedFunction) or not isinstance(tl.zeros, stock.InterpretedFunction):
        raise RuntimeError("TRITON_INTERPRET=1 was set after Triton was imported; set it before Python starts")
    # Masked lanes overflow and divide by zero, as they do on a GPU.
    with _one_at_a_time, np.errstate(all="ignore"), _without_repeated_work():
        kernel.run(*args, grid=grid, warmup=False, **constants)


@contextlib.contextmanager
def _without_repeated_work() -> Iterator[None]:
    """Several times faster: the interpreter patches all of triton.language anew for every call of a helper, and
    computes overflow checks that it then drops.
    """
    patched: set[tuple[bool, bool]] = set()
    stock_patch, options = stock._patch_lang, stock.interpreter_builder.options

    def patch_once(function: Any) -> Any:
        if (languages := _languages_of(function)) in patched:
            return None
        patched.add(languages)
        return stock_patch(function)

    stock._patch_lang = patch_once
    stock.interpreter_builder.options = dataclasses.replace(options, sanitize_overflow=False)
    try:
        yield
    finally:
        stock._patch_lang, stock.interpreter_builder.options = stock_patch, options


@functools.cache
def _languages_of(function: Any) -> tuple[bool, bool]:
    visible = function.__globals__.values()
    return any(value is tl for value in visible), any(value is tl.core for value in visible)


def _is_bfloat16(value: Any) -> bool:
    return isinstance(value, Handle) and value.dtype.scalar == tl.bfloat16


def _widened(value: Any) -> Any:
    if not _is_bfloat16(value):
        return value
    return Handle((np.asarray(value.data).astype(np.uint32) << 16).view(np.float32), tl.float32)


def _rounded(value: Any) -> Any:
    nearest = torch.from_numpy(np.array(value.data, dtype=np.float32)).bfloat16()
    return Handle(nearest.view(torch.uint16).numpy(), tl.bfloat16)


def _in_float32(method: Callable[..., Any], *, round_result: bool) -> Callable[..., Any]:
    def repaired(builder: Any, first: Any, *rest: Any) -> Any:
        result = method(builder, _widened(first), *map(_widened, rest))
        return _rounded(result) if round_result and _is_bfloat16(first) and result.data.dtype != bool else result

    return repaired


def _repair_bfloat16() -> None:
    stock_cast = Builder.cast_impl

    def cast(builder: Any, value: Any, target: Any, _rounding: Any = None) -> Any:
        value = _widened(value)
        return _rounded(value) if target.scalar == tl.bfloat16 else stock_cast(builder, value, target)

    Builder.cast_impl = cast
    Builder.get_bf16 = lambda _, value: _rounded(Handle(np.array([value], np.float32), tl.float32))
    Builder.binary_op = _in_float32(Builder.binary_op, round_result=True)
    Builder.unary_op = _in_float32(Builder.unary_op, round_result=True)
    Builder.create_dot = _in_float32(Builder.create_dot, round_result=False)


def _repair_fp8() -> None:
    """Its own conversions round the wrong way, and lose small values."""
    stock_cast, stock_convert, stock_dot = Builder.cast_impl, Builder.create_fp_to_fp, Builder.create_dot

    def convert(builder: Any, value: Any, target: Any, rounding: Any = None) -> Any:
        if target.scalar != tl.float8e4nv:
            return stock_convert(builder, value, target, rounding)
        wide = torch.from_numpy(np.array(stock_cast(builder, value, tl.float32).data)).clamp(-448, 448)
        return Handle(wide.to(torch.float8_e4m3fn).view(torch.uint8).numpy(), tl.float8e4nv)

    def widened(value: Any) -> Any:
        if value.dtype.scalar != tl.float8e4nv:
            return value
        return Handle(torch.from_numpy(np.array(value.data)).view(torch.float8_e4m3fn).float().numpy(), tl.float32)

    Builder.create_fp_to_fp = convert
    Builder.create_dot = lambda builder, a, b, *rest: stock_dot(builder, widened(a), widened(b), *rest)


def _repair_loop_bounds() -> None:
    """NumPy 2.4 no longer turns an array of one element into an index."""
    stock_patch = stock._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        stock_patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    stock._patch_lang_tensor = patch


def _repair_comparisons() -> None:
    """One keeps the type of its operands, so that a scalar's is broadcast as integers, which is no mask."""
    stock_op = Builder.binary_op

    def binary_op(builder: Any, *args: Any) -> Any:
        result = stock_op(builder, *args)
        return Handle(result.data, tl.int1) if result.data.dtype == bool else result

    Builder.binary_op = binary_op


def _supply_libdevice() -> None:
    libdevice.tanh = lambda x: tl.tensor(Handle(np.tanh(x.handle.data), x.dtype), x.type)


_repair_bfloat16()
_repair_fp8()
_repair_loop_bounds()
_repair_comparisons()
_supply_libdevice()
