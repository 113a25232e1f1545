import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.slow
def test_ddp_fsdp_and_tensor_and_expert_parallelism_under_torchrun(tmp_path):
    """Runs two processes on gloo, or up to two GPUs on NCCL. They share a cache that is empty at first."""
    ranks = min(torch.cuda.device_count(), 2) or 2
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "MEGAWATT_CACHE_DIR": str(tmp_path)}
    command = [*torchrun, f"--nproc-per-node={ranks}", str(Path(__file__).with_name("on_each_rank.py"))]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr[-8000:]
    assert run.stdout.count("the same on rank") == 10 * ranks
