"""A cache that cannot be written costs time, and nothing else."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from megawatt.runtime.nvrtc import compile_cubin

pytestmark = pytest.mark.compile
PROGRAM = """
import torch, megawatt
from megawatt.runtime.offline import compiling_for
with compiling_for("sm_90") as builds:
    megawatt.ops.softmax(torch.empty(4, 64, device="meta"))
assert builds
"""
FULL = """
import errno, triton.runtime.cache as cache
put = cache.FileCacheManager.put
def put_unless_full(self, *args, **kwargs):
    if "full" in self.cache_dir.split("/"):
        raise OSError(errno.ENOSPC, "No space left on device")
    return put(self, *args, **kwargs)
cache.FileCacheManager.put = put_unless_full
"""


def test_a_full_folder_keeps_no_partial_cubin(tmp_path, monkeypatch):
    def write_half(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setenv("MEGAWATT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Path, "write_bytes", write_half)
    assert compile_cubin({"a.cu": 'extern "C" __global__ void f() {}'}, "a.cu", "sm_90")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize(("folder", "prelude"), [("file/cache", ""), ("full", FULL)], ids=["read-only", "full"])
def test_triton_moves_to_a_temporary_folder(folder, prelude, tmp_path):
    (tmp_path / "file").touch()  # which stops root too
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_CACHE_DIR": str(tmp_path / folder)}
    run = subprocess.run(
        [sys.executable, "-c", prelude + PROGRAM], env=environment, capture_output=True, text=True, check=False
    )
    assert run.returncode == 0, run.stderr
    assert "cannot be written" in run.stderr
