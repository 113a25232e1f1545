"""Runs a CUDA C++ kernel's own source on the CPU, with each of its threads as a fiber.

It shows wrong indices, missing barriers, deadlocks, and misaligned or stray accesses. It does not model the reordering
of memory operations, clusters, TMA descriptors or wgmma.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import re
import shutil
import subprocess
import tempfile
import weakref
from pathlib import Path
from unittest import mock

import torch

from emulator.ptx import translate
from megawatt.runtime.cuda import CudaKernel

IS_AVAILABLE = platform.machine() == "x86_64" and platform.system() == "Linux" and bool(shutil.which("g++"))
_HERE = Path(__file__).parent
_COMPILE = ["g++", "-std=c++20", "-g1", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-mf16c", "-w", "-c"]
_KERNEL_FLAGS = ["-O1", "-fsanitize=alignment", "-fno-exceptions", "-fpermissive", "-Wno-narrowing"]


class KernelError(RuntimeError):
    """The kernel did what would hang or fault on a GPU."""


@contextlib.contextmanager
def emulating(seed=None):
    """Makes `CudaKernel.run` take CPU tensors. A seed shuffles and stalls lanes, warps, blocks and asynchronous copies.

    Copies, `__ldg` and inline PTX may touch only a launch's tensors, and those given to the function that is yielded.
    """
    storages = weakref.WeakValueDictionary()

    def allow(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    def run(kernel, blocks, layout, fields):
        nonlocal seed
        packed = layout.pack(*(allow(x).data_ptr() if isinstance(x, torch.Tensor) else x or 0 for x in fields))
        bounds = sorted(each.data_ptr() + offset for each in storages.values() for offset in (0, each.nbytes()))
        library = _library(kernel.source.name, kernel.name, kernel.arch, tuple(sorted(kernel.files().items())))
        shape = blocks, kernel.threads, kernel.shared_bytes, -1 if seed is None else seed
        report = library.launch(packed, len(packed), *shape, (ctypes.c_uint64 * len(bounds))(*bounds), len(bounds))
        seed = None if seed is None else (seed * 48271 + 1) % (2**31 - 1)
        if report:
            raise KernelError(_with_source_lines(report.decode(), library._name))

    with mock.patch.object(CudaKernel, "run", run):
        yield allow


@functools.cache
def _library(main, name, arch, files):
    own = [path.read_text() for path in sorted(_HERE.glob("*.*"))]
    runtime, library = _cached("o", own), _cached("so", own, main, name, arch, files)
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            for include, text in files:
                Path(folder, include).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, include).write_text(text)
            if not runtime.exists():
                _call([*_COMPILE, "-O2", _HERE / "runtime.cpp", "-o", "runtime.o"], folder)
                os.replace(Path(folder, "runtime.o"), runtime)
            macro = f"-D__CUDA_ARCH__={arch.strip('sm_a')}0"
            source = translate(_call(["g++", "-std=c++20", "-E", "-nostdinc", "-I.", macro, "-x", "c++", main], folder))
            Path(folder, "kernel.cpp").write_text(f'{source}\n#line 1 "entry"\nEMULATOR_ENTRY({name})\n')
            _call([*_COMPILE, *_KERNEL_FLAGS, "-include", _HERE / "cuda.h", "kernel.cpp"], folder)
            _call(["g++", "-shared", "-Wl,-z,defs", "kernel.o", runtime, "-o", "kernel.so"], folder)
            os.replace(Path(folder, "kernel.so"), library)
    loaded = ctypes.CDLL(str(library))
    loaded.launch.restype = ctypes.c_char_p
    return loaded


def _cached(suffix, *contents):
    folder = Path(tempfile.gettempdir(), f"megawatt-emulator-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder / f"{hashlib.sha256(repr(contents).encode()).hexdigest()[:32]}.{suffix}"


def _call(command, folder=None):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError("\n".join([f"{command[0]} failed:", *re.findall(r".*error.*", done.stderr)[:20]]))
    return done.stdout


def _with_source_lines(report, library):
    """Turns each "who|what|return addresses" into text with a backtrace. Threads at one place share an entry."""
    places = {}
    for line in report.splitlines():
        who, what, addresses = line.split("|")
        places.setdefault((what, addresses), []).append(who)
    entries = []
    for (what, addresses), threads in places.items():
        lines = _call(["addr2line", "-i", "-s", "-e", library, *addresses.split(), "0"])
        trace = " < ".join(re.findall(r"\S+\.cuh?:\d+", lines))
        entries.append(f"{what} at {trace}\n  in (block, thread) {' '.join(threads)}")
    return "\n".join(entries)
