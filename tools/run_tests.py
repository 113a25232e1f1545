"""Runs every check that this machine can: lint, types, and the tiers of tests.

Usage: run_tests.py [quick | TIER [PYTEST ARGUMENT...]]

`quick` runs lint, types and a sample of the interpret tier, and sets up its environment as the full run does.

With a tier, it runs only that one, on the running Python, and installs nothing. Triton either interprets or compiles
for the life of a process, so the tiers are separate runs of pytest.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from environment import ROOT, find, has


class Tier(NamedTuple):
    marks: str
    needs_gpu: bool = False
    interprets: bool = False
    max_workers: int = 16


TIERS = {
    "compile": Tier("compile"),
    "gpu": Tier("not (compile or hub or slow or sanitizer or whole_gpu)", needs_gpu=True),
    "slow": Tier("slow", needs_gpu=True),
    "sanitizer": Tier("sanitizer", needs_gpu=True, max_workers=8),  # each worker starts a second CUDA process
    "whole_gpu": Tier("whole_gpu", needs_gpu=True, max_workers=1),
    "interpret": Tier("not compile and not gpu", interprets=True, max_workers=12),
}
SMOKE = TIERS["interpret"]._replace(marks="smoke and not compile")
QUICK = TIERS["interpret"]._replace(marks="not (compile or gpu or hub or slow)")


def run(title: str, python: Path, *arguments: str, **variables: str) -> bool:
    print(f"\n== {title}", flush=True)
    # Without cached bytecode, every process spends a quarter of a minute importing torch and transformers.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | variables
    return subprocess.run([python, "-m", *arguments], cwd=ROOT, env=environment, check=False).returncode == 0


def pytest(title: str, python: Path, tier: Tier, *arguments: str) -> bool:
    variables = {"TRITON_INTERPRET": str(int(tier.interprets)), "OMP_NUM_THREADS": "1"}
    if tier.interprets:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    if tier.needs_gpu and tier.max_workers > 1:
        # The slower launchers get a cache of their own, where no benchmark finds them.
        variables |= {
            "CC": str(ROOT / "tools" / "cc_unoptimized.sh"),
            "TRITON_CACHE_DIR": str(ROOT / "build" / "triton"),
        }
    if tier.max_workers > 1 and has(python, "xdist"):
        workers = min(tier.max_workers, available_cores())
        arguments = ("-n", str(workers), "--dist=worksteal", *arguments)
        variables["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or each worker starts a process for every core
    return run(title, python, "pytest", "-q", "-m", tier.marks, *arguments, **variables)


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def has_gpu(python: Path) -> bool:
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([python, "-c", probe], check=False).returncode == 0


def run_one_tier(name: str, *arguments: str) -> int:
    if name not in TIERS:
        sys.exit(f"There is no tier {name!r}; choose from {', '.join(TIERS)}")
    python = Path(sys.executable)
    if TIERS[name].needs_gpu and not has_gpu(python):  # or every test would be skipped, and the tier would pass
        sys.exit(f"The {name} tier needs a CUDA GPU, and {python} finds none")
    return 0 if pytest(f"{name} tier", python, TIERS[name], *arguments) else 1


def required(python: Path | None) -> Path:
    if python is None:
        sys.exit("The tests' dependencies are missing, and could not be installed")
    return python


def lint(python: Path) -> tuple[list[bool], list[str]]:
    """Runs ruff and mypy. Returns whether each check passed, and the checks whose tool is missing."""
    passed, left_out = [], []
    for tool, *arguments in (("ruff", "check"), ("ruff", "format", "--check"), ("mypy",)):
        if has(python, tool):
            passed.append(run(" ".join((tool, *arguments)), python, tool, *arguments))
        else:
            left_out.append(" ".join((tool, *arguments)))
    return passed, left_out


def exit_status(passed: list[bool], left_out: list[str]) -> int:
    if left_out:
        print(f"NOT RUN, since it could not be installed: {', '.join(left_out)}")
    return 0 if all(passed) and not (left_out and os.environ.get("REQUIRE_ALL_CHECKS")) else 1


def run_quick() -> int:
    python = required(find("test"))
    passed, left_out = lint(python)
    passed.append(pytest("a sample of the interpret tier", python, QUICK, "--sample=quick"))
    return exit_status(passed, left_out)


def run_everything() -> int:
    with ThreadPoolExecutor() as pool:  # pip uses one core
        oldest, newest = pool.map(find, ("test", "newest"))
    python = required(oldest)
    passed, left_out = lint(python)
    if newest is None:
        left_out.append("the newest torch")
    else:
        passed.append(
            pytest("newest torch: a sample of the compile tier", newest, TIERS["compile"], "--sample=compile")
        )
        passed.append(pytest("newest torch: smoke test", newest, SMOKE))
    on_gpu = has_gpu(python)
    passed += [pytest(f"{name} tier", python, tier) for name, tier in TIERS.items() if on_gpu or not tier.needs_gpu]
    return exit_status(passed, left_out)


if __name__ == "__main__":
    if sys.argv[1:] == ["quick"]:
        sys.exit(run_quick())
    sys.exit(run_one_tier(*sys.argv[1:]) if sys.argv[1:] else run_everything())
