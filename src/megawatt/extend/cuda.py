"""A kernel in CUDA C++ with ordinary parameters, built by NVRTC on first use."""

import contextlib
import ctypes
import itertools
import re
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megawatt.runtime import private
from megawatt.runtime.cuda import HEADERS, NUMBER_TYPES, checked, driver, load_function, number_macros, open_context
from megawatt.runtime.device import device_info
from megawatt.runtime.nvrtc import compile_cubin

_INTEGERS, _FLOATS = {1: "b", 2: "h", 4: "i", 8: "q"}, {4: "f", 8: "d"}


class CudaFunction:
    """The `extern "C" __global__` function `name` of `source`, which may use `Number`."""

    def __init__(self, source: str, name: str) -> None:
        self.source, self.name = source, name
        self._loaded: dict[Any, tuple[Any, list[tuple[int, str]]]] = {}

    def __call__(
        self,
        blocks: int | Sequence[int],
        threads: int | Sequence[int],
        /,
        *arguments: Tensor | float | None,
        shared_bytes: int = 0,
        **constants: int,
    ) -> None:
        """On the current stream of its tensors' device. Each of `constants` is a macro in the source."""
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        if not tensors or any(x.device != tensors[0].device for x in tensors) or tensors[0].is_cpu:
            raise ValueError(f"{self.name} needs tensors on one GPU, got {[str(x.device) for x in tensors]}")
        dtype = next((x.dtype for x in tensors if x.dtype in NUMBER_TYPES), torch.float32)
        grid, block = (
            (*sizes, 1, 1)[:3] if isinstance(sizes, Sequence) else (sizes, 1, 1) for sizes in (blocks, threads)
        )
        if tensors[0].is_meta or 0 in grid:  # tuning rehearses on meta tensors
            return
        with torch.cuda.device(device := tensors[0].get_device()):
            open_context(device)
            if (key := (device, dtype, *constants.items())) not in self._loaded:
                self._loaded[key] = self._load(tensors[0], dtype, constants)
            function, parameters = self._loaded[key]
            if len(arguments) != len(parameters):
                raise TypeError(f"{self.name} has {len(parameters)} parameters, and got {len(arguments)} arguments")
            pointers = (ctypes.c_char_p * len(parameters))(*map(self._packed, arguments, parameters))
            where = shared_bytes, private.raw_stream(device), ctypes.addressof(pointers)
            checked(driver().cuLaunchKernel, function, *grid, *block, *where, 0)

    def build(self, arch: str, dtype: torch.dtype = torch.float32, **constants: int) -> bytes:
        """Its machine code, as for "sm_90". This needs no card."""
        macros = [f"#define {name} {int(value)}" for name, value in constants.items()]
        opening = [*number_macros(dtype), *macros, '#include "number.cuh"']
        files = {
            "main.cu": "\n".join([*opening, f'#include "{self.name}.source.cu"']),
            "number.cuh": (HEADERS / "number.cuh").read_text(encoding="utf-8"),
            f"{self.name}.source.cu": self.source,
        }
        return compile_cubin(files, "main.cu", arch)

    def _load(self, beside: Tensor, dtype: torch.dtype, constants: dict[str, int]) -> tuple[Any, list[tuple[int, str]]]:
        """With each parameter's bytes, which the driver tells, and its declaration, if the source shows it plainly."""
        card = device_info(beside)
        cubin = self.build(card.arch + "a" * (card.capability == 90), dtype, **constants)
        if b"\0" + self.name.encode() + b"\0" not in cubin:
            raise ValueError(f'the source has no extern "C" __global__ function {self.name}')
        function = load_function(cubin, self.name, card.shared_bytes, less_static=True)
        asked = (driver().cuFuncGetParamInfo(function, at) for at in itertools.count())
        widths = [found[2] for found in itertools.takewhile(lambda found: not found[0], asked)]
        code = re.sub(r"//.*|/\*[\s\S]*?\*/", "", self.source)
        found = re.search(rf"__global__[^{{;]*?\b{self.name}\s*\(([^()]*)\)", code)
        declared = [each.strip() for each in found[1].split(",")] if found else []
        return function, list(
            zip(widths, declared if len(declared) == len(widths) else [""] * len(widths), strict=True)
        )

    def _packed(self, value: Any, parameter: tuple[int, str]) -> bytes:
        width, declared = parameter
        is_pointer = value is None or isinstance(value, Tensor)
        is_float = re.search(r"\b(float|double|Number)\b", declared) if declared else isinstance(value, float)
        with contextlib.suppress(KeyError, struct.error):
            if is_pointer and width == 8 and ("*" in declared or not declared):
                return struct.pack("P", 0 if value is None else value.data_ptr())
            if not is_pointer and "*" not in declared:
                code = (_FLOATS if is_float else _INTEGERS)[width]
                return struct.pack(code if is_float or value < 0 else code.upper(), value)
        got = "a tensor" if isinstance(value, Tensor) else repr(value)
        raise TypeError(f"{self.name} got {got} for {declared or f'a parameter of {width} bytes'}")
