"""Prints the path of a Python that has what a job needs, installing it into a virtual environment if need be.

Usage: environment.py demo | test | newest
"""

import os
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
OLDEST_TORCH = "2.11"


class Job(NamedTuple):
    folder: str
    extras: tuple[str, ...]
    modules: tuple[str, ...]  # without which it cannot run at all
    pins: tuple[str, ...] = ()


_BASE = ("torch", "triton", "numpy", "rich", "transformers")
_OLDEST = (f"torch=={OLDEST_TORCH}.*", "transformers==5.17.*")
JOBS = {
    "demo": Job(".venv", ("hf",), _BASE, _OLDEST),
    "test": Job(".venv", ("hf", "diffusion", "dev"), (*_BASE, "pytest"), (*_OLDEST, "trl==1.21.*")),
    "newest": Job(".venv-newest", ("hf", "diffusion", "dev"), (*_BASE, "pytest")),
}
_TEST_TOOLS = (
    "ruff",
    "mypy",
    "xdist",
    "pytest_timeout",
    "peft",
    "accelerate",
    "diffusers",
    "playwright",
    "trl",
    "bitsandbytes",
    "torchao",
    "compressed_tensors",
    "deepspeed",
    "timm",
    "fastapi",
    "uvicorn",
    "openai",
    "hypothesis",
    "hatchling",
)


def has(python: Path | str, *modules: str) -> bool:
    probe = "import sys, importlib.util as u; sys.exit(not all(map(u.find_spec, sys.argv[1:])))"
    return Path(python).exists() and subprocess.run([python, "-c", probe, *modules], check=False).returncode == 0


def torch_version(python: Path | str) -> str:
    probe = "import importlib.metadata as m; print(m.version('torch'))"
    return subprocess.check_output([python, "-c", probe], text=True).strip()


def find(name: str) -> Path | None:
    """Returns the job's own Python, else the running one if it will do, else that of a new environment."""
    job = JOBS[name]
    own, running = ROOT / job.folder / "bin" / "python", Path(sys.executable)
    wanted = job.modules if name == "demo" else job.modules + _TEST_TOOLS
    if has(own, *wanted):
        return own
    if has(running, *wanted) and (
        name == "demo" or torch_version(running).startswith(OLDEST_TORCH + ".") == (name == "test")
    ):
        return running
    if install(job, own):
        return own
    # Nothing can be downloaded: make do.
    return next((python for python in (own, running) if name != "newest" and has(python, *job.modules)), None)


def install(job: Job, python: Path) -> bool:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [need for extra in job.extras for need in project["optional-dependencies"][extra]]
    needs = [need for need in (*project["dependencies"], *extras) if not need.startswith("megawatt")]
    pip = [python, "-m", "pip", "--disable-pip-version-check"]
    print(f"Setting up {job.folder}; PyTorch is a few GB", file=sys.stderr)
    steps = [
        [sys.executable, "-m", "venv", python.parent.parent],
        # Fails in seconds where there is no network, which the real install would take minutes to find.
        [
            *pip,
            "install",
            "--quiet",
            "--retries=1",
            "--timeout=15",
            "--dry-run",
            "--no-deps",
            "--ignore-installed",
            "rich",
        ],
        [*pip, "install", "--quiet", "--no-compile", *needs, *job.pins],
    ]
    clean = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    return all(subprocess.run(step, stdout=sys.stderr, env=clean, check=False).returncode == 0 for step in steps)


if __name__ == "__main__":
    found = find(sys.argv[1])
    if found is None:
        sys.exit(f"Could not install, and {sys.executable} lacks some of: {', '.join(JOBS[sys.argv[1]].modules)}")
    print(found)
