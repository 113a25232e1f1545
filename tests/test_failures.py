"""Tests of what the suite itself does when a CUDA context breaks, or a program dies under compute-sanitizer."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from sanitizer import FP8_SCALES, HOPPER_ATTENTION, HOPPER_RECURRENCE, assert_clean
from source_tree import SOURCE, launched_kernels

TESTS = """
import torch

def fault():
    raise RuntimeError("an illegal memory access")

def test_faults_unnoticed(request):
    if {is_worker}:
        request.config.workerinput = {{}}
    torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, fault

def test_next():
    pass
"""


@pytest.mark.parametrize("is_worker", [False, True])
def test_a_broken_context_fails_its_test_and_ends_the_process(is_worker, tmp_path):
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path)
    (tmp_path / "test_two.py").write_text(TESTS.format(is_worker=is_worker))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-v"]
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 1
    assert "test_faults_unnoticed FAILED" in run.stdout
    assert "test_next" not in run.stdout
    # A worker must die without ending its session, which xdist would take for a regular end.
    assert ("broke the CUDA context: an illegal memory access" in run.stdout) != is_worker


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("kill -9 $$", "was killed by SIGKILL"),
        ("echo 'torch.OutOfMemoryError: no room' >&2; exit 1", "status 1: torch.OutOfMemoryError: no room"),
        ("echo 'Fatal Python error: Segmentation fault' >&2; exit 11", "status 11: Fatal Python error: Segm"),
        ("exit 9", "status 9: no Python error"),
    ],
    ids=["signal", "exception", "crash", "silence"],
)
def test_a_crash_under_the_sanitizer_is_explained(script, cause, tmp_path, monkeypatch):
    (tool := tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(pytest.fail.Exception, match=cause):
        assert_clean("memcheck", "")


def test_the_explained_races_name_kernels_and_files_that_exist():
    """A rename would otherwise show only on a GPU."""
    (scales,), (in_a_file, in_the_prologue) = FP8_SCALES, HOPPER_ATTENTION
    kernels = [name for name, _ in launched_kernels()]
    files = [path.name for path in (SOURCE / "ops" / "attention" / "sm90").glob("*.py")]

    def explained(pattern, report):
        return {name for name in kernels for file in files if re.fullmatch(pattern, report.format(name, file))}

    assert explained(scales, "Write access at {0}+0x10\nRead access at {0}+0x20\n") == {"gemm_sm90_kernel"}
    attention = {"attention_forward_sm90_kernel", "attention_backward_sm90_kernel"}
    assert explained(in_a_file, "Read access at {0}+0x900 in {1}:1\n") >= attention
    assert explained(in_the_prologue, "Read access at {0}+0x100 in {1}:1\nWrite access at {0}+0x900\n") >= attention
    recurrence = explained(HOPPER_RECURRENCE[1], "Read access at {0}+0xe0 in {1}:1\nWrite access at {0}+0x900\n")
    assert recurrence == {"chunk_scan_sm90_kernel", "chunk_gradients_sm90_kernel"}


def test_only_the_exchange_of_the_keys_dot_products_is_explained():
    lines = (SOURCE / "ops" / "recurrence" / "sm90" / "gradients.py").read_text(encoding="utf-8").splitlines()
    report = "Write access at chunk_gradients_sm90_kernel+0x900 in gradients.py:{} [8 hazards]\n"
    store, load = (line for n, line in enumerate(lines, 1) if re.fullmatch(HOPPER_RECURRENCE[0], report.format(n)))
    assert "_row_dots(dk, k)" in store
    assert "k_norms" in load
