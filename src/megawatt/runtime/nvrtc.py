"""Compiles CUDA C++ to a cubin with the NVRTC that PyTorch installs. This needs no GPU."""

import contextlib
import hashlib
from collections.abc import Mapping
from types import ModuleType

from megawatt.runtime.cache import cache_folder, write_atomically
from megawatt.runtime.stalls import with_missing_stalls
from megawatt.runtime.targets import DeviceInfo

_DIGEST_BYTES = 32
_REVISION = 2  # of what is done to a cubin before it is cached


def nvrtc_arch(gpu: DeviceInfo) -> str:
    """Returns the architecture to compile for. Under emulation it is two: that of the PTX, and that of the cubin."""
    return f"{gpu.arch},{gpu.real_arch}" if gpu.real_arch else gpu.arch + "a" * (gpu.capability == 90)


def compile_cubin(files: Mapping[str, str], main: str, arch: str) -> bytes:
    """Compiles `main`, which `files` holds with all that it includes. The cubin is cached on disk if possible."""
    from cuda.bindings import nvrtc

    archs = arch.split(",")
    options = [
        f"--gpu-architecture={archs[0]}",
        *(f"--ptxas-options=-arch={each}" for each in archs[1:]),
        "--std=c++20",
    ]
    inputs = sorted(files.items()), main, options, nvrtc.nvrtcVersion()[1:], _REVISION
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()
    path = cache_folder() / "kernels" / key
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    cubin = _build(nvrtc, files, main, options)
    cubin = with_missing_stalls(cubin) if archs[-1].startswith(("sm_8", "sm_90")) else cubin
    with contextlib.suppress(OSError):
        write_atomically(path, hashlib.sha256(cubin).digest() + cubin)
    return cubin


def _build(nvrtc: ModuleType, files: Mapping[str, str], main: str, options: list[str]) -> bytes:
    names, texts = [name.encode() for name in files], [text.encode() for text in files.values()]
    _, program = nvrtc.nvrtcCreateProgram(f'#include "{main}"'.encode(), b"kernel.cu", len(files), texts, names)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if int(status):
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"{main} does not compile ({status.name}):\n{log.decode().rstrip(chr(0))}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
