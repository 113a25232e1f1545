"""The properties of a tensor's device that launchers need, and the checks of whether a kernel can run there."""

import contextlib
import functools
import importlib.util
from collections.abc import Iterator
from typing import Any

import torch

from megawatt.runtime import private
from megawatt.runtime.emulation import as_emulated
from megawatt.runtime.targets import DeviceInfo

KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
HAS_TRITON = importlib.util.find_spec("triton") is not None
_INTERPRET = private.raw_name("TRITON_INTERPRET")
_TRUE_VALUES = tuple(
    {private.raw_name(case(word)) for word in ("1", "true", "on", "yes", "y") for case in (str, str.upper, str.title)}
)


# Few SMs, so that a small test still makes a persistent kernel loop.
INTERPRETER = DeviceInfo("interpreter", 2, 232_448)

_UNSUPPORTED_ARCHS = ("sm_50", "sm_52", "sm_60", "sm_61", "sm_70", "sm_72", "sm_75")

_assumed_device: DeviceInfo | None = None


def interpreting() -> bool:
    """Returns whether Triton runs kernels on the CPU. Triton reads the variable when first imported."""
    return private.raw_environment.get(_INTERPRET) in _TRUE_VALUES


def device_info(tensor: torch.Tensor) -> DeviceInfo:
    if _assumed_device is not None:
        return _assumed_device
    return _query_device(tensor.get_device()) if tensor.is_cuda else INTERPRETER


@contextlib.contextmanager
def assuming_device(device: DeviceInfo) -> Iterator[None]:
    """Treats every tensor as if it lived on `device`."""
    global _assumed_device
    previous, _assumed_device = _assumed_device, device
    try:
        yield
    finally:
        _assumed_device = previous


def why_no_triton(tensor: torch.Tensor) -> str | None:
    """Returns the reason that a Triton kernel cannot run where `tensor` lives, if there is one."""
    if not HAS_TRITON:
        return "Triton is not installed (pip install triton; Linux only)"
    if tensor.is_cuda:
        return "the GPU is older than sm_80" if _arch(tensor.get_device()) in _UNSUPPORTED_ARCHS else None
    if _assumed_device is not None or (tensor.is_cpu and interpreting()):
        return None
    return f"the tensors are on {tensor.device}; it needs a GPU, or the CPU with TRITON_INTERPRET=1"


def why_no_kernel(first: torch.Tensor, *others: Any) -> str | None:
    """Returns the reason that no Triton kernel can take these tensors, if there is one."""
    if not torch.compiler.is_compiling() and (private.in_functorch() or private.in_jit_trace()):
        return "torch.func and torch.jit cannot see into a kernel"
    for tensor in (first, *others):
        if isinstance(tensor, torch.Tensor):
            if type(tensor) is not torch.Tensor and type(tensor) is not torch.nn.Parameter:
                return f"it takes plain tensors, and got a {type(tensor).__name__}"
            if tensor.dtype == torch.float64:
                return "it takes float32, bfloat16 and float16, and got float64"
    return why_no_triton(first)


def is_hopper(tensor: torch.Tensor) -> bool:
    if _assumed_device is not None:
        return _assumed_device.arch == "sm_90"
    return tensor.is_cuda and not interpreting() and _arch(tensor.get_device()) == "sm_90"


def shared_bytes(tensor: torch.Tensor) -> int:
    """Returns a block's limit on shared memory. Unlike `device_info`, this may be called under torch.compile."""
    return _shared_bytes(tensor.get_device())


def dot_precision(dtype: torch.dtype) -> str | None:
    """Returns the `input_precision` for `tl.dot`, which is TF32 where PyTorch's flag allows it."""
    return exact_dot_precision(dtype) if dtype == torch.float32 and not _allows_tf32() else None


def exact_dot_precision(dtype: torch.dtype) -> str | None:
    """Returns the `input_precision` for `tl.dot` that keeps all of fp32's precision.

    Three bfloat16 parts hold an fp32 number exactly. Six tensor-core matmuls of the parts (bf16x6) beat one on CUDA
    cores in both time and accuracy.
    """
    return None if dtype != torch.float32 else "ieee" if interpreting() else "bf16x6"


def _allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


@functools.cache
def _query_device(index: int) -> DeviceInfo:
    properties: Any = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        arch, shared_bytes = properties.gcnArchName.split(":")[0], properties.shared_memory_per_block
    else:
        arch, shared_bytes = f"sm_{properties.major}{properties.minor}", properties.shared_memory_per_block_optin
    return as_emulated(DeviceInfo(arch, properties.multi_processor_count, shared_bytes, properties.name))


@private.constant_under_compile
def _shared_bytes(index: int) -> int:
    return (_assumed_device or (INTERPRETER if index < 0 else _query_device(index))).shared_bytes


@private.constant_under_compile
def _arch(index: int) -> str:
    return _query_device(index).arch
