"""Compiles what a launcher would launch, for a GPU that need not be present."""

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from megawatt.runtime.cuda import CudaKernel
from megawatt.runtime.device import assuming_device, interpreting
from megawatt.runtime.replay.cache import paused
from megawatt.runtime.targets import TARGETS, DeviceInfo


@dataclass
class Build:
    """One compiled kernel, of Triton or of CUDA C++."""

    kernel: Any
    shared_bytes: int
    code: bytes | str  # a cubin, or AMD's assembly

    @property
    def name(self) -> str:
        return str(self.kernel.name)

    @cached_property
    def assembly(self) -> str:
        return self.code if isinstance(self.code, str) else _cuobjdump(self.code, "-sass")

    @property
    def tensor_columns(self) -> int:
        return getattr(getattr(self.kernel, "metadata", None), "tmem_size", None) or 0

    def fits(self, device: DeviceInfo) -> bool:
        return self.shared_bytes <= device.shared_bytes and self.tensor_columns <= device.tensor_columns

    @property
    def registers(self) -> int:
        return self._resource("REG", "vgpr_count")

    @property
    def spilled_bytes(self) -> int:
        return self._resource("STACK", "private_segment_fixed_size")

    def _resource(self, nvidia: str, amd: str) -> int:
        text = self.code if isinstance(self.code, str) else _cuobjdump(self.code, "-res-usage")
        return int(re.findall(rf"(?:{nvidia}|\.{amd}):\s*(\d+)", text)[0])


def _cuobjdump(cubin: bytes, flag: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


class _OfflineDriver:
    def __init__(self, arch: str) -> None:
        self.arch = arch

    def get_current_target(self) -> GPUTarget:
        if self.arch.startswith("gfx"):
            return GPUTarget("hip", self.arch, 64)
        return GPUTarget("cuda", int(self.arch.removeprefix("sm_")), 32)

    def get_current_device(self) -> str:
        return self.arch  # Triton keeps one cache for each device

    def get_current_stream(self, _device: object = None) -> int:
        return 0


@contextlib.contextmanager
def dry_running_on(device: DeviceInfo) -> Iterator[None]:
    """Makes launchers choose as on `device`, and compile and launch nothing. They may be given meta tensors."""
    with (
        assuming_device(device),
        paused.set_to(True),
        mock.patch.object(JITFunction, "run"),
        mock.patch.object(CudaKernel, "run"),
    ):
        yield


@contextlib.contextmanager
def compiling_for(target: str | DeviceInfo) -> Iterator[list[Build]]:
    """Makes launches only compile, and yields the list of their builds. Launchers may be given meta tensors."""
    if interpreting():
        raise RuntimeError("kernels cannot be compiled in a process that has TRITON_INTERPRET=1")
    device = TARGETS[target] if isinstance(target, str) else target
    builds: list[Build] = []
    original_run = JITFunction.run

    def compile_only(function: JITFunction, *args: Any, **kwargs: Any) -> None:
        kernel = original_run(function, *args, **kwargs | {"warmup": True})
        builds.append(Build(kernel, kernel.metadata.shared, kernel.asm.get("amdgcn") or kernel.asm["cubin"]))

    def compile_cuda_only(kernel: CudaKernel, *_: Any) -> None:
        builds.append(Build(kernel, kernel.shared_bytes, kernel.cubin))

    with (
        assuming_device(device),
        paused.set_to(True),
        mock.patch.object(triton.runtime.driver, "_active", _OfflineDriver(device.arch)),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(CudaKernel, "run", compile_cuda_only),
    ):
        yield builds
