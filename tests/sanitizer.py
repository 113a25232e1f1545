"""Runs a program under NVIDIA's compute-sanitizer."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest
from source_tree import SOURCE

each_tool = pytest.mark.parametrize(
    "tool", [pytest.param(tool, marks=pytest.mark.sanitizer) for tool in ("memcheck", "racecheck")]
)

PRELUDE = """
import torch, megawatt
from megawatt import compat, ops

def randn(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda", requires_grad=True)

def both_ways(out):
    out.backward(out.detach())
"""
# An autograd thread that drops a tensor while Python shuts down would abort the process.
CODA = "torch.cuda.synchronize(); import os; os._exit(0)"


def _idle_warps_word(kernel, offset):
    """Triton reads it in a warp-specialised kernel's first instructions."""
    return rf".*Read access at (?P<kernel>{kernel})\+0x{offset} in .*\n(.*Write access at (?P=kernel).*\n)+"


def _lines_with(text, file):
    lines = (SOURCE / file).read_text(encoding="utf-8").splitlines()
    return "|".join(str(number) for number, line in enumerate(lines, 1) if text in line)


# Reports in which racecheck misses the synchronisation. docs/training.md explains them.
FP8_SCALES = (r".*Write access at gemm_sm90_kernel\S+\n(.*Read access at gemm_sm90_kernel.*\n)+",)
_ATTENTION = r"attention_(for|back)ward(_sm90)?_kernel"
HOPPER_ATTENTION = (
    rf"(.*(Read|Write) access at {_ATTENTION}\S+ in schedule\.py.*\n)+",
    _idle_warps_word(_ATTENTION, r"[0-3]\w\w"),
)
_KEY_DOTS = _lines_with("dots_smem.index(2", "ops/recurrence/sm90/gradients.py")
HOPPER_RECURRENCE = (
    rf"(.*(Read|Write) access at chunk_gradients_sm90_kernel\S+ in gradients\.py:({_KEY_DOTS})\b.*\n)+",
    _idle_warps_word("chunk_(scan|gradients)_sm90_kernel", r"1?\w\w"),
)


def assert_clean(tool, program, explained=()):
    if shutil.which("compute-sanitizer") is None:
        pytest.skip("needs compute-sanitizer")
    # Without PyTorch's allocator, each tensor has its own bounds.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    options = [f"--tool={tool}", "--report-api-errors=no", "--show-backtrace=no"]
    options += ["--target-processes=application-only"]  # not the ptxas and C compiler that Triton starts
    if tool == "racecheck":  # the races of PyTorch's own kernels are not ours
        options += [f"--kernel-name-exclude=kernel_substring={name}" for name in ("_Z", "nvjet", "cudnn", "xmma")]
    python = [sys.executable, "-X", "faulthandler", "-c", f"{PRELUDE}{program}{CODA}"]
    command, started = ["compute-sanitizer", *options, *python], time.monotonic()
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if "Device not supported" in run.stdout:
        pytest.skip("compute-sanitizer does not support this machine")
    if run.returncode:
        stderr = re.sub(r"(?m)^Extension modules: .*", "", run.stderr)  # faulthandler's list would fill the report
        pytest.fail(
            f"{tool} {describe_exit(run)}, after {time.monotonic() - started:.0f} s\n"
            f"stderr:\n{stderr[-6000:]}\nstdout:\n{run.stdout[:12_000]}",
            pytrace=False,
        )
    assert unexplained(run.stdout, explained) == [], run.stdout[:12_000]


def describe_exit(run):
    """Says in one line how a run failed."""
    if run.returncode < 0:
        return f"was killed by {signal.Signals(-run.returncode).name}"
    causes = re.findall(r"^(?:Fatal Python error|[\w.]+Error): .*", run.stderr, re.MULTILINE)
    cause = causes[-1] if causes else "no Python error, as when the host runs out of memory and sends SIGKILL"
    return f"exited with status {run.returncode}: {cause}"


def unexplained(output, explained):
    """Returns the reports that match no pattern in `explained`.

    Reports lie between a title and a summary that counts them, and each ends with an empty line.
    """
    title, *lines, summary = (line[9:].strip() for line in output.splitlines() if line.startswith("========="))
    reports = re.findall(r"(?:.+\n)+", "\n".join([*lines, ""]))
    assert (title, int(re.search(r"SUMMARY: (\d+)", summary)[1]) > 0) == ("COMPUTE-SANITIZER", bool(reports)), output
    return [report for report in reports if not any(re.fullmatch(form, report) for form in explained)]
