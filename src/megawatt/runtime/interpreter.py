"""Runs kernels in Triton's interpreter, patched where it differs from a GPU.

The interpreter keeps bfloat16 as raw 16-bit integers, so that its arithmetic and casts are silently wrong.
The patches replace private names of Triton 3.6 to 3.9, and apply when this module is first imported.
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
from triton.runtime import interpreter as triton_interpreter

Builder, Handle = triton_interpreter.InterpreterBuilder, triton_interpreter.TensorHandle

# The interpreter keeps the program's index in a global.
_interpreter_lock = threading.Lock()


def interpret(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    if not all(isinstance(each, triton_interpreter.InterpretedFunction) for each in (kernel, tl.zeros)):
        raise RuntimeError("TRITON_INTERPRET=1 was set after Triton was imported; set it before Python starts")
    # Masked lanes overflow and divide by zero, as they do on a GPU.
    with _interpreter_lock, np.errstate(all="ignore"), _without_repeated_work():
        kernel.run(*args, grid=grid, warmup=False, **constants)


@contextlib.contextmanager
def _without_repeated_work() -> Iterator[None]:
    """Makes the interpreter several times faster.

    It would otherwise patch all of triton.language for every call of a helper, and compute unused overflow checks.
    """
    patched: set[tuple[bool, bool]] = set()
    original_patch, options = triton_interpreter._patch_lang, triton_interpreter.interpreter_builder.options

    def patch_once(function: Any) -> Any:
        if (languages := _languages_of(function)) in patched:
            return None
        patched.add(languages)
        return original_patch(function)

    triton_interpreter._patch_lang = patch_once
    triton_interpreter.interpreter_builder.options = dataclasses.replace(options, sanitize_overflow=False)
    try:
        yield
    finally:
        triton_interpreter._patch_lang, triton_interpreter.interpreter_builder.options = original_patch, options


@functools.cache
def _languages_of(function: Any) -> tuple[bool, bool]:
    visible = function.__globals__.values()
    return any(value is tl for value in visible), any(value is tl.core for value in visible)


def _is_bfloat16(value: Any) -> bool:
    return isinstance(value, Handle) and value.dtype.scalar == tl.bfloat16


def _bf16_to_fp32(value: Any) -> Any:
    if not _is_bfloat16(value):
        return value
    return Handle((np.asarray(value.data).astype(np.uint32) << 16).view(np.float32), tl.float32)


def _round_to_bf16(value: Any) -> Any:
    nearest = torch.from_numpy(np.array(value.data, dtype=np.float32)).bfloat16()
    return Handle(nearest.view(torch.uint16).numpy(), tl.bfloat16)


def _in_float32(method: Callable[..., Any], *, round_result: bool) -> Callable[..., Any]:
    def patched_method(builder: Any, first: Any, *rest: Any) -> Any:
        result = method(builder, _bf16_to_fp32(first), *map(_bf16_to_fp32, rest))
        return _round_to_bf16(result) if round_result and _is_bfloat16(first) and result.data.dtype != bool else result

    return patched_method


def _patch_bfloat16() -> None:
    original_cast = Builder.cast_impl

    def cast(builder: Any, value: Any, target: Any, _rounding: Any = None) -> Any:
        value = _bf16_to_fp32(value)
        return _round_to_bf16(value) if target.scalar == tl.bfloat16 else original_cast(builder, value, target)

    Builder.cast_impl = cast
    Builder.get_bf16 = lambda _, value: _round_to_bf16(Handle(np.array([value], np.float32), tl.float32))
    Builder.binary_op = _in_float32(Builder.binary_op, round_result=True)
    Builder.unary_op = _in_float32(Builder.unary_op, round_result=True)
    Builder.create_dot = _in_float32(Builder.create_dot, round_result=False)


def _patch_fp8() -> None:
    """Replaces the interpreter's FP8 conversions, which round the wrong way and lose small values."""
    original_cast, original_convert, original_dot = Builder.cast_impl, Builder.create_fp_to_fp, Builder.create_dot

    def convert(builder: Any, value: Any, target: Any, rounding: Any = None) -> Any:
        if target.scalar != tl.float8e4nv:
            return original_convert(builder, value, target, rounding)
        fp32 = torch.from_numpy(np.array(original_cast(builder, value, tl.float32).data)).clamp(-448, 448)
        return Handle(fp32.to(torch.float8_e4m3fn).view(torch.uint8).numpy(), tl.float8e4nv)

    def fp8_to_fp32(value: Any) -> Any:
        if value.dtype.scalar != tl.float8e4nv:
            return value
        return Handle(torch.from_numpy(np.array(value.data)).view(torch.float8_e4m3fn).float().numpy(), tl.float32)

    Builder.create_fp_to_fp = convert
    Builder.create_dot = lambda builder, a, b, *rest: original_dot(builder, fp8_to_fp32(a), fp8_to_fp32(b), *rest)


def _patch_loop_bounds() -> None:
    """Lets a scalar tensor bound a loop: NumPy 2.4 no longer turns an array of one element into an index."""
    original_patch = triton_interpreter._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        original_patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    triton_interpreter._patch_lang_tensor = patch


def _patch_comparisons() -> None:
    """Types comparisons as int1. With its operands' type, a scalar result broadcasts to integers and not a mask."""
    original_op = Builder.binary_op

    def binary_op(builder: Any, *args: Any) -> Any:
        result = original_op(builder, *args)
        return Handle(result.data, tl.int1) if result.data.dtype == bool else result

    Builder.binary_op = binary_op


def _patch_libdevice() -> None:
    libdevice.tanh = lambda x: tl.tensor(Handle(np.tanh(x.handle.data), x.dtype), x.type)


_patch_bfloat16()
_patch_fp8()
_patch_loop_bounds()
_patch_comparisons()
_patch_libdevice()
