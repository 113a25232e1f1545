import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


def torchrun(ranks, cache, script, *arguments):
    """Returns the number of comparisons that passed. The ranks share a cache that is empty at first."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "MEGAWATT_CACHE_DIR": str(cache)}
    command = [*launcher, f"--nproc-per-node={ranks}", str(Path(__file__).with_name(script)), *arguments]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr[-8000:]
    return run.stdout.count("the same on rank")


@pytest.mark.slow
def test_ddp_fsdp_and_tensor_and_expert_parallelism_under_torchrun(tmp_path):
    """Runs two processes on gloo, or up to two GPUs on NCCL."""
    ranks = min(torch.cuda.device_count(), 2) or 2
    assert torchrun(ranks, tmp_path, "on_each_rank.py") == 10 * ranks


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.gpu), pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("library", "cases"), [("fsdp1", 7), ("zero", 8)])
def test_fsdp1_and_zero_under_torchrun(library, cases, ranks, tmp_path):
    if library == "zero" and importlib.util.find_spec("deepspeed") is None:  # importing it would patch this process
        pytest.skip("needs deepspeed")
    if 0 < torch.cuda.device_count() < ranks:
        pytest.skip("needs two GPUs")
    assert torchrun(ranks, tmp_path, "sharded_rank.py", library) == cases * ranks
