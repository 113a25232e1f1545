"""Works around a miscompilation of wgmma descriptors by ptxas 12.8, which Triton 3.6 uses for Hopper.

Triton builds a shared-memory descriptor as `add.s64 descriptor, address, constant`, where the constant's high word
holds the swizzle mode. If tiles of two modes reuse one address, such as a head of 16 and then one of 64, ptxas may
compute the second mode's descriptors from an uninitialised register. The wgmma then faults, or reads the wrong tile.
"""

import hashlib
import importlib
import re
from typing import Any

from megawatt.runtime.emulation import compile_as, emulated

_FIXED_IN = (8, 8)  # the PTX version of ptxas 12.9
_DESCRIPTOR = re.compile(r"\badd\.s64\s+(%rd\d+), (%rd\d+), (-?\d{10,});")


def split_descriptor_adds(ptx: str) -> str:
    """Returns equivalent PTX, in which only the first swizzle mode at each address is added in 64 bits."""
    version = re.search(r"^\.version (\d+)\.(\d+)", ptx, re.MULTILINE)
    if version is None or tuple(map(int, version.groups())) >= _FIXED_IN or "wgmma" not in ptx:
        return ptx
    first_modes: dict[str, int] = {}

    def split(add: re.Match[str]) -> str:
        descriptor, address, constant = add.groups()
        high, low = divmod(int(constant) % 2**64, 2**32)
        if first_modes.setdefault(address, high) == high:
            return add[0]
        return (
            f"{{ .reg .b32 low, high; mov.b64 {{low, high}}, {address}; add.cc.u32 low, low, {low}; "
            f"addc.u32 high, high, {high}; mov.b64 {descriptor}, {{low, high}}; }}"
        )

    return _DESCRIPTOR.sub(split, ptx)


def install_workaround(kernel: Any) -> None:
    """Installs the workaround for this Triton kernel alone, on the devices where it has not run yet."""

    def create_binder() -> Any:
        binder = kernel.create_binder()  # which resets `compile`
        kernel.compile = _compile
        return binder

    kernel.device_caches.default_factory = create_binder


def _compile(source: Any, *, options: dict[str, Any], **rest: Any) -> Any:
    """Compiles an affected variant a second time, with its PTX overridden. Triton's disk cache keeps both."""
    if (device := emulated()) is not None:
        return compile_as(device, source, options=options, **rest)
    triton = importlib.import_module("triton")
    compiled = triton.compile(source, options=options, **rest)
    ptx = compiled.asm.get("ptx", "")
    if (patched := split_descriptor_adds(ptx)) == ptx:
        return compiled
    cache = triton.runtime.cache.get_cache_manager(hashlib.sha256(patched.encode()).hexdigest())
    return triton.compile(source, options=options | {"ir_override": cache.put(patched, "repaired.ptx")}, **rest)
