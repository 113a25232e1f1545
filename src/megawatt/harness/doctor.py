"""What a bug report needs to say of this machine."""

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
from megawatt.runtime.launch_modes import skipping_launches

_PACKAGES = ("torch", "triton", "cuda-bindings", "transformers", "diffusers", "accelerate", "peft", "trl")
_VARIABLES = ("MEGAWATT_", "TRITON_", "CUDA_VISIBLE_DEVICES", "PYTORCH_")


def facts() -> Iterator[tuple[str, str]]:
    yield "megawatt", __version__
    yield "python", f"{platform.python_version()} on {platform.platform()}"
    yield from (dict.fromkeys(_PACKAGES, "not installed") | installed_versions(_PACKAGES)).items()
    yield "built for", f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    probe = _probe()
    for index in range(torch.cuda.device_count() if probe.is_cuda else 0):
        card = torch.cuda.get_device_properties(index)
        sizes = f"{card.multi_processor_count} multiprocessors, {card.total_memory / 2**30:.0f} GiB"
        yield f"card {index}", f"{card.name}, {card.major}.{card.minor}, {sizes}"
    if probe.is_cuda:
        table = tuning.table_path(device_info(probe))
        yield "tuning", str(table) if os.path.exists(table) else "no table of your own"
    else:
        yield "card", "none that PyTorch can use"
    yield "kernels", why_no_triton(probe) or ("on the card" if probe.is_cuda else "in Triton's interpreter")
    yield "cache", f"{cache_folder()}, which {'can' if _can_write(cache_folder()) else 'CANNOT'} be written"
    yield from ((name, value) for name, value in sorted(os.environ.items()) if name.startswith(_VARIABLES))


def backends() -> Iterator[tuple[str, str, str]]:
    """For each op in bf16: the default, and all that take it. No kernel of ours is compiled or run."""
    for name, spec in all_specs().items():
        taking = [backend for backend in backends_of(spec) if _taken_by(spec, backend) == backend]
        yield name, _taken_by(spec, None), ", ".join(taking)


def _taken_by(spec: Spec, backend: str | None) -> str:
    probe = _probe()
    case = (spec.large_samples if probe.is_cuda and spec.large_samples else spec.samples)[0]
    try:
        forcing = contextlib.nullcontext() if backend is None else use_backend(backend, ops=spec.name)
        with forcing, BackendLog() as backend_log, skipping_launches(), torch.no_grad():
            spec.op(**case.inputs(torch.bfloat16, probe.device))
    except Unsupported:
        return "none"
    except Exception as error:  # which is just what a report should show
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
