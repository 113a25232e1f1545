"""Loads and launches kernels in CUDA C++, through the driver."""

import ctypes
import functools
import importlib
import importlib.util
import itertools
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.runtime import private
from megawatt.runtime.device import device_info, is_hopper
from megawatt.runtime.launch_modes import compile_pool
from megawatt.runtime.nvrtc import compile_cubin
from megawatt.runtime.replay.launch_code import STREAM, Address, Apply
from megawatt.runtime.replay.recorder import active_recorder

_HAS_BINDINGS = bool(importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings"))
NUMBER_TYPES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
HEADERS = Path(__file__).parent.parent / "tiles" / "cuda"
_TMA_DTYPES = {
    torch.bfloat16: "BFLOAT16",
    torch.float16: "FLOAT16",
    torch.float32: "FLOAT32",
    torch.float8_e4m3fn: "UINT8",
}


def why_no_hopper(tensor: Tensor, dtype: torch.dtype | None = None) -> str | None:
    """Returns the reason that an sm90 kernel cannot run on the tensor's device, or in `dtype`, if there is one."""
    if not is_hopper(tensor) or dtype not in (torch.bfloat16, torch.float16, None):
        return f"it takes {'tensors' if dtype is None else 'bfloat16 and float16'} on a Hopper GPU"
    return why_no_nvrtc(tensor)


def why_no_nvrtc(tensor: Tensor) -> str | None:
    if (tensor.is_cpu and not device_info(tensor).capability) or torch.version.hip:
        return "it takes tensors on an NVIDIA GPU"
    return None if _HAS_BINDINGS else "it needs NVRTC (pip install cuda-bindings)"


def config_lines(numbers: Mapping[str, int], activation: str, half: torch.dtype) -> list[str]:
    """Returns the lines of C++ that configure a kernel that includes numbers.cuh."""
    return [
        *(f"constexpr int {name.upper()} = {int(value)};" for name, value in numbers.items()),
        f"constexpr Activation ACTIVATION = Activation::{activation};",
        f"using Half = {'BF16' if half == torch.bfloat16 else 'F16'};",
    ]


def number_macros(dtype: torch.dtype) -> list[str]:
    """Returns the lines of C++ that must precede number.cuh."""
    return [f"#define NUMBER_BITS {8 * dtype.itemsize}", f'#define NUMBER_TYPE "{NUMBER_TYPES[dtype]}"']


def wgmma_accumulators(cols: int, constraint: str) -> tuple[str, str, int]:
    """Returns a wgmma's registers, their operands and their count. Inline assembly must name each one."""
    indices = range(cols // 2)
    return ", ".join(f"%{i}" for i in indices), ", ".join(f'"+{constraint}"(acc[{i}])' for i in indices), len(indices)


class TmaLayout(NamedTuple):
    """The layout of a TMA descriptor, swizzled over its box's whole width. The contiguous axis comes first."""

    dtype: torch.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in elements, of all axes but the first
    box: tuple[int, ...]


TensorMap = tuple[Tensor, TmaLayout] | None


class _ContextState(threading.local):
    has_context = False


_thread = _ContextState()


@dataclass
class CudaKernel:
    """The kernel `name` of `source`, which may include headers under its folder or tiles/cuda, or generated ones."""

    source: Path
    name: str
    generated_headers: Mapping[str, str]  # generated headers, by file name
    arch: str
    threads: int
    shared_bytes: int
    cooperative: bool = False  # its blocks wait for each other, so the driver must refuse a grid that does not fit
    pdl: bool = False  # PDL: it may start before the previous kernel has ended, and waits for that itself
    _functions: dict[int, Any] = field(default_factory=dict)  # by device
    _pending_build: Future[bytes] | None = None

    @functools.cached_property
    def cubin(self) -> bytes:
        return self._build() if self._pending_build is None else self._pending_build.result()

    def files(self) -> dict[str, str]:
        """Returns the source and all that it may include, by the names that it includes them under."""
        folders = self.source.parent, HEADERS
        paths = {path.relative_to(folder).as_posix(): path for folder in folders for path in folder.rglob("*.cuh")}
        paths[self.source.name] = self.source
        return {name: path.read_text(encoding="utf-8") for name, path in paths.items()} | dict(self.generated_headers)

    def precompile(self, pool: Executor) -> None:
        if self._pending_build is None and "cubin" not in vars(self):
            self._pending_build = pool.submit(self._build)

    def _build(self) -> bytes:
        return compile_cubin(self.files(), self.source.name, self.arch)

    def run(self, blocks: int, layout: struct.Struct, fields: Sequence[Any], maps: Sequence[TensorMap] = ()) -> None:
        """Launches on the current stream of the tensors' device.

        The kernel's one argument is a struct of the TMA descriptors in `maps` and then the fields, where a tensor
        stands for its address and None for a null pointer.
        """
        if (pool := compile_pool.value) is not None:
            self.precompile(pool)
            return
        tensors = [*(x for x in fields if isinstance(x, Tensor)), *(each[0] for each in maps if each is not None)]
        device, whole = tensors[0].get_device(), _with_tensor_maps(layout, len(maps))

        def arguments(address: Callable[[], Any], apply: Callable[..., Any]) -> list[Any]:
            values = [address() if isinstance(value, Tensor) else 0 if value is None else value for value in fields]
            tmas = [b"" if each is None else apply(_encode_tensor_map, (device, address(), each[1])) for each in maps]
            return [device, blocks, apply(whole.pack, (*tmas, *values))]

        with torch.cuda.device(device):
            now = arguments(map(Tensor.data_ptr, tensors).__next__, lambda function, args: function(*args))
            self._launch(*now, private.raw_stream(device))  # type: ignore[call-arg]
        if active_recorder.value is not None:
            later = arguments(map(Address, itertools.count()).__next__, Apply)
            active_recorder.value.launched(Apply(self._launch, (*later, STREAM)), tensors)

    def _launch(self, device: int, blocks: int, packed: bytes, stream: int) -> None:
        ensure_context(device)
        if device not in self._functions:
            self._functions[device] = load_function(self.cubin, self.name, self.shared_bytes)
        function, params = self._functions[device], ctypes.addressof(_argument := ctypes.c_char_p(packed))
        shape = blocks, 1, 1, self.threads, 1, 1, self.shared_bytes
        if self.cooperative:
            checked(driver().cuLaunchCooperativeKernel, function, *shape, stream, params)
        elif self.pdl:
            checked(driver().cuLaunchKernelEx, _pdl_config(shape, stream), function, params, 0)
        else:
            checked(driver().cuLaunchKernel, function, *shape, stream, params, 0)


def load_function(cubin: bytes, name: str, shared_bytes: int, subtract_static: bool = False) -> Any:
    """Loads a kernel into the current context, and allows it `shared_bytes` of dynamic shared memory.

    With `subtract_static`, its static shared memory is first subtracted from that.
    """
    api, names = driver(), driver().CUfunction_attribute
    function = checked(api.cuModuleGetFunction, checked(api.cuModuleLoadData, cubin), name.encode())
    if subtract_static:
        shared_bytes -= checked(api.cuFuncGetAttribute, names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
    checked(api.cuFuncSetAttribute, function, names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
    return function


@functools.cache
def driver() -> Any:
    return importlib.import_module("cuda.bindings.driver")


def _pdl_config(shape: tuple[int, ...], stream: int) -> Any:
    """Returns a launch configuration that allows programmatic dependent launch (PDL)."""
    api = driver()
    config, attribute = api.CUlaunchConfig(), api.CUlaunchAttribute()
    attribute.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.gridDimY, config.gridDimZ = shape[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ, config.sharedMemBytes = shape[3:]
    config.hStream, config.attrs, config.numAttrs = stream, [attribute], 1
    return config


def ensure_context(device: int) -> None:
    """Makes the device's primary context current, since an autograd thread may have none yet."""
    if not _thread.has_context:
        api = driver()
        checked(api.cuCtxSetCurrent, checked(api.cuDevicePrimaryCtxRetain, checked(api.cuDeviceGet, device)))
        _thread.has_context = True


@functools.cache
def _with_tensor_maps(layout: struct.Struct, count: int) -> struct.Struct:
    """Returns the layout of a kernel's whole argument, which is aligned as its TMA descriptors are."""
    return struct.Struct(f"{'128s' * count}{layout.format}{-layout.size % 64}x")


@functools.lru_cache(1 << 14)
def _encode_tensor_map(device: int, address: int, layout: TmaLayout) -> bytes:
    ensure_context(device)
    api, itemsize = driver(), layout.dtype.itemsize
    tensor_map = checked(
        api.cuTensorMapEncodeTiled,
        getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_TMA_DTYPES[layout.dtype]}"),
        len(layout.sizes),
        address,
        [api.cuuint64_t(size) for size in layout.sizes],
        [api.cuuint64_t(stride * itemsize) for stride in layout.strides],
        [api.cuuint32_t(size) for size in layout.box],
        [api.cuuint32_t(1)] * len(layout.box),
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{layout.box[0] * itemsize}B"),
        api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(tensor_map.getPtr(), 128)


def checked(function: Callable[..., Any], *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None
