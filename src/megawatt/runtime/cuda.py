"""Loads and launches kernels in CUDA C++, through the driver."""

import ctypes
import functools
import importlib
import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from megawatt.runtime.nvrtc import compile_cubin

HAS_BINDINGS = bool(importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings"))
_HEADERS = Path(__file__).parent.parent / "tiles" / "cuda"
_MAP_TYPES = {
    torch.bfloat16: "BFLOAT16",
    torch.float16: "FLOAT16",
    torch.float32: "FLOAT32",
    torch.float8_e4m3fn: "UINT8",
}


class TensorMap(NamedTuple):
    """Boxes of a tensor for TMA, swizzled over their whole width. Axes go from the contiguous one outward."""

    address: int
    dtype: torch.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in elements, of all axes but the first
    box: tuple[int, ...]


class TensorMaps:
    """Several in a row, with None for one that is not used. Only a launch needs the driver to encode them."""

    def __init__(self, *maps: TensorMap | None) -> None:
        self.maps = maps

    @functools.cached_property
    def encoded(self) -> bytes:
        return b"".join(map(_encoded, self.maps))


@dataclass
class CudaKernel:
    """The function `name` of `source`, which may include its neighbours, the headers of tiles/cuda and `written`."""

    source: Path
    name: str
    written: Mapping[str, str]
    arch: str
    threads: int
    shared_bytes: int
    _functions: dict[int, Any] = field(default_factory=dict)  # by device

    @functools.cached_property
    def cubin(self) -> bytes:
        paths = [self.source, *self.source.parent.glob("*.cuh"), *_HEADERS.glob("*.cuh")]
        files = {path.name: path.read_text(encoding="utf-8") for path in paths}
        return compile_cubin(files | dict(self.written), self.source.name, self.arch)

    def run(self, device: int, blocks: int, maps: TensorMaps, rest: bytes) -> None:
        """On the device's current stream. The kernel's one argument is a struct that begins with the maps."""
        driver = _driver()
        # A thread of autograd may have no context yet, and another device may be current.
        _checked(driver.cuCtxPushCurrent, _context(device))
        try:
            if device not in self._functions:
                self._functions[device] = self._load()
            argument = ctypes.c_char_p(maps.encoded + rest + bytes(-len(rest) % 64))
            stream = torch._C._cuda_getCurrentRawStream(device)
            shape = blocks, 1, 1, self.threads, 1, 1, self.shared_bytes
            _checked(driver.cuLaunchKernel, self._functions[device], *shape, stream, ctypes.addressof(argument), 0)
        finally:
            driver.cuCtxPopCurrent()

    def _load(self) -> Any:
        driver = _driver()
        function = _checked(
            driver.cuModuleGetFunction, _checked(driver.cuModuleLoadData, self.cubin), self.name.encode()
        )
        most_shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute, function, most_shared, self.shared_bytes)
        return function


@functools.cache
def _driver() -> Any:
    return importlib.import_module("cuda.bindings.driver")


@functools.cache
def _context(device: int) -> Any:
    return _checked(_driver().cuDevicePrimaryCtxRetain, _checked(_driver().cuDeviceGet, device))


@functools.lru_cache(4096)
def _encoded(tensor: TensorMap | None) -> bytes:
    if tensor is None:
        return bytes(128)
    driver, itemsize = _driver(), tensor.dtype.itemsize
    made = _checked(
        driver.cuTensorMapEncodeTiled,
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_MAP_TYPES[tensor.dtype]}"),
        len(tensor.sizes),
        tensor.address,
        [driver.cuuint64_t(size) for size in tensor.sizes],
        [driver.cuuint64_t(stride * itemsize) for stride in tensor.strides],
        [driver.cuuint32_t(size) for size in tensor.box],
        [driver.cuuint32_t(1)] * len(tensor.box),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{tensor.box[0] * itemsize}B"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(made.getPtr(), 128)


def _checked(function: Callable[..., Any], *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None
