"""Runs an older GPU's code on a newer one, which shows that it is right and says little of its speed.

With MEGAWATT_EMULATE=sm_80 or sm_89, every choice is taken as for that GPU. Its PTX is then compiled for the real one.
"""

import functools
import importlib
import os
from typing import Any

from megawatt.runtime.targets import TARGETS, DeviceInfo

_CHOICES = ("sm_80", "sm_89")
# The options that Triton has derived from the real GPU.
_DERIVED = ("arch", "supported_fp8_dtypes", "deprecated_fp8_dot_operand_dtypes", "max_num_imprecise_acc_default")


@functools.cache
def emulated() -> DeviceInfo | None:
    if not (arch := os.environ.get("MEGAWATT_EMULATE")):
        return None
    if arch not in _CHOICES:
        raise ValueError(f"MEGAWATT_EMULATE must be {' or '.join(_CHOICES)}, got {arch!r}")
    return TARGETS[arch]


def as_emulated(real: DeviceInfo) -> DeviceInfo:
    """Returns what launchers should take a real GPU for. Its name keeps its tuning table apart."""
    if (device := emulated()) is None:
        return real
    if real.capability < device.capability or real.shared_bytes < device.shared_bytes:
        raise ValueError(f"{real.name} cannot run the code of {device.arch}, which MEGAWATT_EMULATE names")
    name = f"{real.name} as {device.arch}"
    return device._replace(sm_count=min(device.sm_count, real.sm_count), name=name, real_arch=real.arch)


def compile_as(device: DeviceInfo, source: Any, *, options: dict[str, Any], target: Any, **rest: Any) -> Any:
    triton = importlib.import_module("triton")
    options = {name: value for name, value in options.items() if name not in _DERIVED}
    compiled = triton.compile(source, options=options, target=type(target)("cuda", device.capability, 32), **rest)
    if compiled.metadata.shared > device.shared_bytes:
        raise triton.OutOfResources(compiled.metadata.shared, device.shared_bytes, "shared memory")
    compiled.kernel = compiled.asm["ptx"].encode()
    return compiled
