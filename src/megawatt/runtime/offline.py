"""Compiles what a launcher would launch, for a card that need not be there."""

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

from megawatt.runtime.device import Card, interpreting, standing_in

TARGETS = {
    card.arch: card
    for card in (
        Card("sm_80", 108, 166_912),
        Card("sm_89", 128, 101_376),
        Card("sm_90", 132, 232_448),
        Card("sm_100", 148, 232_448),
        Card("sm_120", 170, 101_376),
        Card("gfx942", 304, 65_536),
    )
}


@dataclass
class Build:
    """One compiled kernel."""

    kernel: Any

    @property
    def name(self) -> str:
        return str(self.kernel.name)

    @property
    def shared_bytes(self) -> int:
        return int(self.kernel.metadata.shared)

    @cached_property
    def assembly(self) -> str:
        return str(self.kernel.asm["amdgcn"]) if "amdgcn" in self.kernel.asm else self._dump("-sass")

    @property
    def registers(self) -> int:
        return self._resource("REG", "vgpr_count")

    @property
    def spilled_bytes(self) -> int:
        return self._resource("STACK", "private_segment_fixed_size")

    def _resource(self, nvidia: str, amd: str) -> int:
        text = self.assembly if "amdgcn" in self.kernel.asm else self._dump("-res-usage")
        return int(re.findall(rf"(?:{nvidia}|\.{amd}):\s*(\d+)", text)[0])

    def _dump(self, flag: str) -> str:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.kernel.asm["cubin"])
            file.flush()
            return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True)


class _AbsentDriver:
    def __init__(self, arch: str) -> None:
        self.arch = arch

    def get_current_target(self) -> Any:
        if self.arch.startswith("gfx"):
            return GPUTarget("hip", self.arch, 64)
        return GPUTarget("cuda", int(self.arch.removeprefix("sm_")), 32)

    def get_current_device(self) -> str:
        return self.arch  # Triton keeps one cache for each device

    def get_current_stream(self, _device: object = None) -> int:
        return 0


@contextlib.contextmanager
def rehearsing_on(card: Card) -> Iterator[None]:
    """Launchers make their choices for `card`, and nothing is compiled. Meta tensors will do."""
    with standing_in(card), mock.patch.object(JITFunction, "run"):
        yield


@contextlib.contextmanager
def compiling_for(target: str | Card) -> Iterator[list[Build]]:
    """Launches only compile, and are collected in the list. Meta tensors will do as their arguments."""
    if interpreting():
        raise RuntimeError("kernels cannot be compiled in a process that has TRITON_INTERPRET=1")
    card = TARGETS[target] if isinstance(target, str) else target
    builds: list[Build] = []
    stock_run = JITFunction.run

    def compile_only(function: Any, *args: Any, **kwargs: Any) -> None:
        builds.append(Build(stock_run(function, *args, **kwargs | {"warmup": True})))

    with (
        standing_in(card),
        mock.patch.object(triton.runtime.driver, "_active", _AbsentDriver(card.arch)),
        mock.patch.object(JITFunction, "run", compile_only),
    ):
        yield builds
