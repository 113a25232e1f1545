"""Runs every check that this machine can: lint, types, and the three tiers of tests.

Triton either interprets or compiles for the life of a process, so the tiers are separate runs of pytest.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from environment import ROOT, find, has


def run(title: str, python: Path, *arguments: str, **variables: str) -> bool:
    print(f"\n== {title}", flush=True)
    # Without cached bytecode, every process spends a quarter of a minute importing torch and transformers.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | variables
    return subprocess.run([python, "-m", *arguments], cwd=ROOT, env=environment, check=False).returncode == 0


def pytest(title: str, python: Path, marks: str, *, interpret: bool, workers: str = "auto") -> bool:
    parallel = ("-n", workers, "--maxprocesses=12", "--dist=worksteal") if has(python, "xdist") and workers else ()
    variables = {"TRITON_INTERPRET": str(int(interpret)), "OMP_NUM_THREADS": "1"}
    if interpret:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    return run(title, python, "pytest", "-q", "-m", marks, *parallel, **variables)


def main() -> int:
    with ThreadPoolExecutor() as pool:  # pip uses one core
        python, newest = pool.map(find, ("test", "newest"))
    if python is None:
        sys.exit("The tests' dependencies are missing, and could not be installed")
    passed, left_out = [], []
    for tool, *arguments in (("ruff", "check"), ("ruff", "format", "--check"), ("mypy",)):
        if has(python, tool):
            passed.append(run(" ".join((tool, *arguments)), python, tool, *arguments))
        else:
            left_out.append(" ".join((tool, *arguments)))
    if newest is None:
        left_out.append("the newest torch")
    else:
        passed.append(pytest("newest torch: compile tier", newest, "compile", interpret=False))
        passed.append(pytest("newest torch: smoke test", newest, "smoke", interpret=True))
    passed.append(pytest("compile tier", python, "compile", interpret=False))
    if (
        subprocess.run(
            [python, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"], check=False
        ).returncode
        == 0
    ):
        passed.append(pytest("gpu tier", python, "not compile and not hub and not whole_card", interpret=False))
        passed.append(pytest("gpu tier: large tensors", python, "whole_card", interpret=False, workers=""))
    passed.append(pytest("interpret tier", python, "not compile and not gpu", interpret=True))
    if left_out:
        print(f"NOT RUN, since it could not be installed: {', '.join(left_out)}")
    return 0 if all(passed) and not (left_out and os.environ.get("REQUIRE_ALL_CHECKS")) else 1


if __name__ == "__main__":
    sys.exit(main())
