"""Loads and launches kernels in CUDA C++, through the driver."""

import ctypes
import functools
import importlib
import importlib.util
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.runtime import private
from megawatt.runtime.device import is_hopper
from megawatt.runtime.launch_modes import compile_pool
from megawatt.runtime.nvrtc import compile_cubin
from megawatt.runtime.replay.recorder import this_thread

_HAS_BINDINGS = bool(importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings"))
NUMBER_TYPES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
HEADERS = Path(__file__).parent.parent / "tiles" / "cuda"
_MAP_TYPES = {
    torch.bfloat16: "BFLOAT16",
    torch.float16: "FLOAT16",
    torch.float32: "FLOAT32",
    torch.float8_e4m3fn: "UINT8",
}


def why_no_hopper(beside: Tensor, dtype: torch.dtype | None = None) -> str | None:
    """A `dtype` must have 16 bits."""
    if not is_hopper(beside) or dtype not in (torch.bfloat16, torch.float16, None):
        return f"it takes {'tensors' if dtype is None else 'bfloat16 and float16'} on a Hopper card"
    return why_no_nvrtc(beside)


def why_no_nvrtc(beside: Tensor) -> str | None:
    if (beside.is_cpu and not is_hopper(beside)) or torch.version.hip:
        return "it takes tensors on an NVIDIA card"
    return None if _HAS_BINDINGS else "it needs NVRTC (pip install cuda-bindings)"


def settings_of(numbers: Mapping[str, int], activation: str, half: torch.dtype) -> list[str]:
    """Lines of C++ for a kernel that includes numbers.cuh."""
    return [
        *(f"constexpr int {name.upper()} = {int(value)};" for name, value in numbers.items()),
        f"constexpr Activation ACTIVATION = Activation::{activation};",
        f"using Half = {'BF16' if half == torch.bfloat16 else 'F16'};",
    ]


def number_macros(dtype: torch.dtype) -> list[str]:
    """Lines of C++ that must stand before number.cuh."""
    return [f"#define NUMBER_BITS {8 * dtype.itemsize}", f'#define NUMBER_TYPE "{NUMBER_TYPES[dtype]}"']


class Boxes(NamedTuple):
    """How TMA cuts a tensor, swizzled over a box's whole width. Axes go from the contiguous one outward."""

    dtype: torch.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in elements, of all axes but the first
    box: tuple[int, ...]


TensorMap = tuple[Tensor, Boxes] | None


class _ContextState(threading.local):
    has_context = False


_thread = _ContextState()


@dataclass
class CudaKernel:
    """The function `name` of `source`, which may include its neighbours, the headers of tiles/cuda and `written`."""

    source: Path
    name: str
    written: Mapping[str, str]
    arch: str
    threads: int
    shared_bytes: int
    cooperative: bool = False  # its blocks wait for each other, so the driver must refuse a grid that does not fit
    overlaps: bool = False  # it may start before the kernel ahead of it has ended, and waits for that itself
    _functions: dict[int, Any] = field(default_factory=dict)  # by device
    _building: Future[bytes] | None = None

    @functools.cached_property
    def cubin(self) -> bytes:
        return self._build() if self._building is None else self._building.result()

    def _build(self) -> bytes:
        paths = [self.source, *self.source.parent.glob("*.cuh"), *HEADERS.glob("*.cuh")]
        files = {path.name: path.read_text(encoding="utf-8") for path in paths}
        return compile_cubin(files | dict(self.written), self.source.name, self.arch)

    def run(self, blocks: int, layout: struct.Struct, fields: Sequence[Any], maps: Sequence[TensorMap] = ()) -> None:
        """On the current stream of its tensors' device. The kernel's one argument is a struct of the maps and then
        the fields, where a tensor stands for its address and None for a null.
        """
        if (pool := compile_pool()) is not None:
            self._building = self._building or pool.submit(self._build)
            return
        pointers = [at for at, value in enumerate(fields) if isinstance(value, Tensor)]
        tensors = [*(fields[at] for at in pointers), *(each[0] for each in maps if each is not None)]
        numbers = [0 if value is None or isinstance(value, Tensor) else value for value in fields]
        cuts, device = [None if each is None else each[1] for each in maps], tensors[0].get_device()

        def bind(addresses: Sequence[int]) -> Callable[[int], None]:
            open_context(device)
            given, values = iter(addresses), numbers.copy()
            for at in pointers:
                values[at] = next(given)
            packed = b"".join([bytes(128) if cut is None else _encoded(next(given), cut) for cut in cuts])
            argument = ctypes.c_char_p(packed + layout.pack(*values) + bytes(-layout.size % 64))
            return functools.partial(self._launch, device, blocks, argument)

        with torch.cuda.device(device):
            bind([x.data_ptr() for x in tensors])(private.raw_stream(device))
        if this_thread.recorder is not None:
            this_thread.recorder.launched(bind, tensors)

    def _launch(self, device: int, blocks: int, argument: ctypes.c_char_p, stream: int) -> None:
        open_context(device)
        if device not in self._functions:
            self._functions[device] = load_function(self.cubin, self.name, self.shared_bytes)
        shape = blocks, 1, 1, self.threads, 1, 1, self.shared_bytes
        launch = self._functions[device], *shape, stream, ctypes.addressof(argument)
        if self.cooperative:
            checked(driver().cuLaunchCooperativeKernel, *launch)
        elif self.overlaps:
            checked(driver().cuLaunchKernelEx, _overlapping(shape, stream), launch[0], launch[-1], 0)
        else:
            checked(driver().cuLaunchKernel, *launch, 0)


def load_function(cubin: bytes, name: str, shared_bytes: int, less_static: bool = False) -> Any:
    """Into the current context. A launch may ask for `shared_bytes`, or for what the function itself leaves of them."""
    api, names = driver(), driver().CUfunction_attribute
    function = checked(api.cuModuleGetFunction, checked(api.cuModuleLoadData, cubin), name.encode())
    if less_static:
        shared_bytes -= checked(api.cuFuncGetAttribute, names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
    checked(api.cuFuncSetAttribute, function, names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
    return function


@functools.cache
def driver() -> Any:
    return importlib.import_module("cuda.bindings.driver")


def _overlapping(shape: tuple[int, ...], stream: int) -> Any:
    api = driver()
    config, early = api.CUlaunchConfig(), api.CUlaunchAttribute()
    early.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.gridDimY, config.gridDimZ = shape[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ, config.sharedMemBytes = shape[3:]
    config.hStream, config.attrs, config.numAttrs = stream, [early], 1
    return config


def open_context(device: int) -> None:
    """A thread of autograd may have none yet."""
    if not _thread.has_context:
        api = driver()
        checked(api.cuCtxSetCurrent, checked(api.cuDevicePrimaryCtxRetain, checked(api.cuDeviceGet, device)))
        _thread.has_context = True


@functools.lru_cache(4096)
def _encoded(address: int, tensor: Boxes) -> bytes:
    api, itemsize = driver(), tensor.dtype.itemsize
    made = checked(
        api.cuTensorMapEncodeTiled,
        getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_MAP_TYPES[tensor.dtype]}"),
        len(tensor.sizes),
        address,
        [api.cuuint64_t(size) for size in tensor.sizes],
        [api.cuuint64_t(stride * itemsize) for stride in tensor.strides],
        [api.cuuint32_t(size) for size in tensor.box],
        [api.cuuint32_t(1)] * len(tensor.box),
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{tensor.box[0] * itemsize}B"),
        api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(made.getPtr(), 128)


def checked(function: Callable[..., Any], *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None
