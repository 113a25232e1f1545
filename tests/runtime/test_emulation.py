"""MEGAWATT_EMULATE takes every choice as for an older GPU, and loads that GPU's PTX."""

import os
import subprocess
import sys

import pytest
import torch

import megawatt
from megawatt.runtime import emulation
from megawatt.runtime.targets import TARGETS

HOPPER = TARGETS["sm_90"]._replace(name="H100")


@pytest.fixture
def emulate(monkeypatch):
    emulation.emulated.cache_clear()
    yield lambda arch: monkeypatch.setenv("MEGAWATT_EMULATE", arch)
    emulation.emulated.cache_clear()


def test_a_gpu_is_taken_for_an_older_one_and_never_for_a_newer(emulate):
    emulate("sm_89")
    assert emulation.as_emulated(HOPPER) == TARGETS["sm_89"]._replace(name="H100 as sm_89", real_arch="sm_90")
    with pytest.raises(ValueError, match="A100 cannot run the code of sm_89"):
        emulation.as_emulated(TARGETS["sm_80"]._replace(name="A100"))


def test_an_unknown_gpu_is_an_error(emulate):
    emulate("4090")
    with pytest.raises(ValueError, match="must be sm_80 or sm_89, got '4090'"):
        emulation.as_emulated(HOPPER)


@pytest.mark.compile
def test_the_older_gpus_ptx_is_what_gets_loaded(emulate):
    from megawatt.runtime.offline import compiling_for

    emulate("sm_80")
    x = torch.empty(40, 24, dtype=torch.float16, device="meta")
    with compiling_for("sm_120") as builds, megawatt.use_backend("triton"):
        megawatt.ops.matmul(x, x.T)
    assert builds
    assert all(b".target sm_80" in each.kernel.kernel for each in builds)


@pytest.mark.gpu
@pytest.mark.slow
def test_an_a100s_kernels_pass_their_checks():
    command = [sys.executable, "-m", "megawatt", "check", "softmax", "matmul"]
    subprocess.run(command, env=os.environ | {"MEGAWATT_EMULATE": "sm_80"}, check=True)
