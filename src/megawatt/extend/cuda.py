"""A kernel in CUDA C++ with ordinary parameters, built by NVRTC on first use."""

import contextlib
import ctypes
import itertools
import re
import struct
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.runtime import private
from megawatt.runtime.cuda import HEADERS, NUMBER_TYPES, checked, driver, ensure_context, load_function, number_macros
from megawatt.runtime.device import device_info
from megawatt.runtime.nvrtc import compile_cubin, nvrtc_arch

_INTEGERS, _FLOATS = {1: "b", 2: "h", 4: "i", 8: "q"}, {4: "f", 8: "d"}


class _KernelParameter(NamedTuple):
    size: int  # in bytes, from the driver
    declaration: str  # empty if the source's parameter list could not be parsed


class CudaFunction:
    """The `extern "C" __global__` function `name` of `source`, which may use `Number`."""

    def __init__(self, source: str, name: str) -> None:
        self.source, self.name = source, name
        self._loaded: dict[Hashable, tuple[Any, list[_KernelParameter]]] = {}

    def __call__(
        self,
        blocks: int | Sequence[int],
        threads: int | Sequence[int],
        /,
        *arguments: Tensor | float | None,
        shared_bytes: int = 0,
        **constants: int,
    ) -> None:
        """Launches on the current stream of the tensors' device. Each of `constants` is a macro in the source."""
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        if not tensors or any(x.device != tensors[0].device for x in tensors) or tensors[0].is_cpu:
            raise ValueError(f"{self.name} needs tensors on one GPU, got {[str(x.device) for x in tensors]}")
        dtype = next((x.dtype for x in tensors if x.dtype in NUMBER_TYPES), torch.float32)
        grid, block = (
            (*sizes, 1, 1)[:3] if isinstance(sizes, Sequence) else (sizes, 1, 1) for sizes in (blocks, threads)
        )
        if tensors[0].is_meta or 0 in grid:  # tuning precompiles on meta tensors
            return
        with torch.cuda.device(device := tensors[0].get_device()):
            ensure_context(device)
            if (key := (device, dtype, *constants.items())) not in self._loaded:
                self._loaded[key] = self._load(tensors[0], dtype, constants)
            function, parameters = self._loaded[key]
            if len(arguments) != len(parameters):
                raise TypeError(f"{self.name} has {len(parameters)} parameters, and got {len(arguments)} arguments")
            pointers = (ctypes.c_char_p * len(parameters))(*map(self._packed, arguments, parameters))
            stream, address = private.raw_stream(device), ctypes.addressof(pointers)
            checked(driver().cuLaunchKernel, function, *grid, *block, shared_bytes, stream, address, 0)

    def build(self, arch: str, dtype: torch.dtype = torch.float32, **constants: int) -> bytes:
        """Compiles the source for an architecture such as "sm_90", and returns the cubin. It needs no GPU."""
        macros = [f"#define {name} {int(value)}" for name, value in constants.items()]
        prelude = [*number_macros(dtype), *macros, '#include "number.cuh"']
        files = {
            "main.cu": "\n".join([*prelude, f'#include "{self.name}.source.cu"']),
            "number.cuh": (HEADERS / "number.cuh").read_text(encoding="utf-8"),
            f"{self.name}.source.cu": self.source,
        }
        return compile_cubin(files, "main.cu", arch)

    def _load(
        self, tensor: Tensor, dtype: torch.dtype, constants: dict[str, int]
    ) -> tuple[Any, list[_KernelParameter]]:
        """Builds and loads the kernel for the device of `tensor`. Returns its CUfunction and its parameters."""
        gpu = device_info(tensor)
        cubin = self.build(nvrtc_arch(gpu), dtype, **constants)
        if b"\0" + self.name.encode() + b"\0" not in cubin:
            raise ValueError(f'the source has no extern "C" __global__ function {self.name}')
        function = load_function(cubin, self.name, gpu.shared_bytes, subtract_static=True)
        infos = (driver().cuFuncGetParamInfo(function, at) for at in itertools.count())
        # Each result is (error, offset, size), and the first error marks the end of the parameters.
        widths = [size for *_, size in itertools.takewhile(lambda result: not result[0], infos)]
        code = re.sub(r"//.*|/\*[\s\S]*?\*/", "", self.source)
        found = re.search(rf"__global__[^{{;]*?\b{self.name}\s*\(([^()]*)\)", code)
        declared = [each.strip() for each in found[1].split(",")] if found else []
        declared = declared if len(declared) == len(widths) else [""] * len(widths)
        return function, list(map(_KernelParameter, widths, declared))

    def _packed(self, value: Any, parameter: _KernelParameter) -> bytes:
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
