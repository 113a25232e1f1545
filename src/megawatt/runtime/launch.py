"""The one place where a Triton kernel is launched."""

from typing import TYPE_CHECKING, Any

import torch

from megawatt.runtime.cache import relocate_triton_cache
from megawatt.runtime.device import interpreting
from megawatt.runtime.launch_modes import compile_pool, launches_skipped
from megawatt.runtime.ptxas import install_workaround
from megawatt.runtime.replay.recorder import active_recorder
from megawatt.runtime.replay.triton_launch import described

if TYPE_CHECKING:
    from triton.compiler import CompiledKernel
    from triton.runtime.jit import JITFunction

_retired_caches: list[dict[Any, Any]] = []
_OPTIONS = {"warmup": False, "enable_fp_fusion": True}  # Triton 3.10 stops fusing multiplies and adds unless asked


def launch(kernel: "JITFunction", grid: tuple[int, ...], /, *args: Any, **constants: Any) -> None:
    """Runs `kernel` on the device of its first tensor, on that device's current stream."""
    if launches_skipped.value or 0 in grid:
        return
    first, recorder = next((x for x in args if isinstance(x, torch.Tensor)), None), active_recorder.value
    if getattr(kernel, "hash", "") is None:
        _hash_helpers_first(kernel)
    if compile_pool.value is not None:
        constants["warmup"] = True
    if interpreting():
        from megawatt.runtime.interpreter import interpret

        if recorder is None:
            interpret(kernel, grid, *args, **constants)
        else:
            recorder.call(interpret, kernel, grid, *args, **constants)
    elif first is not None and first.is_cuda and first.get_device() != torch.cuda.current_device():
        with torch.cuda.device(first.device):
            _run(kernel, grid, args, constants)
    else:
        compiled = _run(kernel, grid, args, constants)
        if recorder is not None:
            recorder.launched(*described(kernel, compiled, grid, args, constants))


def _run(
    kernel: "JITFunction", grid: tuple[int, ...], args: tuple[Any, ...], constants: dict[str, Any]
) -> "CompiledKernel":
    if not kernel.device_caches:
        install_workaround(kernel)
    try:
        return kernel.run(*args, grid=grid, **_OPTIONS | constants)
    except OSError as error:
        if not relocate_triton_cache(error):
            raise
    # The kernel's cache may hold a variant whose launcher could not be stored. Plans may use the others, so keep them.
    _retired_caches.append(dict(kernel.device_caches))
    kernel.device_caches.clear()
    return _run(kernel, grid, args, constants)


def _hash_helpers_first(kernel: "JITFunction") -> str:
    """Hashes the kernel's helpers, and then the kernel.

    In Triton 3.6 a kernel's hash depends on which of its helpers have one, so the disk cache would hit or miss by
    the order in which a process launches its kernels.
    """
    for name in kernel.fn.__code__.co_names:
        if getattr(helper := kernel.__globals__.get(name), "hash", "") is None and helper is not kernel:
            _hash_helpers_first(helper)
    return str(kernel.cache_key)
