"""`megawatt doctor`: the facts about this machine that a bug report needs."""

import contextlib
import os
import platform
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from megawatt import __version__
from megawatt.harness.bench import first_line
from megawatt.harness.check import backends_of
from megawatt.harness.results import installed_versions
from megawatt.ops.spec import Spec, all_specs
from megawatt.runtime import tuning
from megawatt.runtime.backend_log import BackendLog
from megawatt.runtime.backends import Unsupported, use_backend
from megawatt.runtime.cache import cache_folder
from megawatt.runtime.device import device_info, why_no_triton
from megawatt.runtime.launch_modes import launches_skipped

_PACKAGES = ("torch", "triton", "cuda-bindings", "transformers", "diffusers", "accelerate", "peft", "trl")
_VARIABLES = ("MEGAWATT_", "TRITON_", "CUDA_VISIBLE_DEVICES", "PYTORCH_")


def facts() -> Iterator[tuple[str, str]]:
    yield "megawatt", __version__
    yield "python", f"{platform.python_version()} on {platform.platform()}"
    yield from (dict.fromkeys(_PACKAGES, "not installed") | installed_versions(_PACKAGES)).items()
    yield "built for", f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    probe = _probe()
    for index in range(torch.cuda.device_count() if probe.is_cuda else 0):
        gpu = torch.cuda.get_device_properties(index)
        sizes = f"{gpu.multi_processor_count} SMs, {gpu.total_memory / 2**30:.0f} GiB"
        yield f"GPU {index}", f"{gpu.name}, {gpu.major}.{gpu.minor}, {sizes}"
    if probe.is_cuda:
        table = tuning.table_path(device_info(probe))
        yield "tuning", str(table) if os.path.exists(table) else "no local tuning table"
    else:
        yield "GPU", "none that PyTorch can use"
    yield "kernels", why_no_triton(probe) or ("on the GPU" if probe.is_cuda else "in Triton's interpreter")
    yield "cache", f"{cache_folder()}, which {'can' if _can_write(cache_folder()) else 'CANNOT'} be written"
    yield from ((name, value) for name, value in sorted(os.environ.items()) if name.startswith(_VARIABLES))


def backends() -> Iterator[tuple[str, str, str]]:
    """Yields each op, its default backend in bf16 and all that support it, without running a kernel of ours."""
    for name, spec in all_specs().items():
        supported = [backend for backend in backends_of(spec) if _backend_that_runs(spec, backend) == backend]
        yield name, _backend_that_runs(spec, None), ", ".join(supported)


def _backend_that_runs(spec: Spec, backend: str | None) -> str:
    probe = _probe()
    case = (spec.large_samples if probe.is_cuda and spec.large_samples else spec.samples)[0]
    try:
        forcing = contextlib.nullcontext() if backend is None else use_backend(backend, ops=spec.name)
        with forcing, BackendLog() as backend_log, launches_skipped.set_to(True), torch.no_grad():
            spec.op(**case.inputs(torch.bfloat16, probe.device))
    except Unsupported:
        return "none"
    except Exception as error:  # a bug report should show it
        return first_line(error)
    return ", ".join(sorted({ran for op, ran in backend_log.entries if op == spec.name}))


def _probe() -> torch.Tensor:
    return torch.empty(0, device="cuda" if torch.cuda.is_available() else "cpu")


def _can_write(folder: Path) -> bool:
    try:
        with tempfile.TemporaryFile(
            dir=next(each for each in (folder, *folder.parents) if os.path.exists(each))
        ) as file:
            return file.write(b"?") > 0
    except (OSError, StopIteration):
        return False
