"""The package as a user gets it: built, installed outside the checkout, and without its optional dependencies."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from megawatt import cli

ROOT = Path(__file__).parent.parent
CLEAN = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TRITON_INTERPRET")}


def run(*command, folder=None, **variables):
    done = subprocess.run(command, cwd=folder, env=CLEAN | variables, capture_output=True, text=True, check=False)
    return done.returncode, done.stdout + done.stderr


def succeed(*command, **options):
    status, printed = run(*command, **options)
    assert status == 0, printed
    return printed


def source_files(package):
    return {path.relative_to(package) for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.mark.parametrize("route", ["wheel", "git"])
@pytest.mark.slow
def test_installs_whole_and_runs_the_demo(route, tmp_path):
    """The new environment borrows this one's PyTorch, which is gigabytes."""
    pytest.importorskip("hatchling")
    checkout, home = tmp_path / "checkout", tmp_path / "environment"
    shutil.copytree(ROOT / "src", checkout / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, checkout)
    venv.create(home)
    (site,) = home.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip, alone = (home / "bin" / "python", "-m", "pip", "--quiet"), ("--no-deps", "--no-build-isolation", "--no-index")
    if route == "wheel":
        succeed(*pip, "wheel", *alone, "--wheel-dir", tmp_path, checkout)
        (source,) = tmp_path.glob("*.whl")
    else:
        for step in (("init",), ("add", "."), ("-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test")):
            succeed("git", *step, folder=checkout)
        source = f"git+{checkout.as_uri()}"
    succeed(*pip, "install", "--ignore-installed", *alone, source)
    shutil.rmtree(checkout)
    assert source_files(site / "megawatt") == source_files(ROOT / "src" / "megawatt")
    assert "The losses agree." in succeed(home / "bin" / "megawatt", "demo", folder=tmp_path)


def without(packages, *arguments, **variables):
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({packages})); from megawatt.cli import main; sys.exit(main())"
    )
    return run(sys.executable, "-c", program, *arguments, PYTHONPATH=str(ROOT / "src"), **variables)


@pytest.mark.parametrize(
    ("package", "command", "advice"),
    [
        ("triton", ["check"], "needs Triton"),
        ("transformers", ["demo"], "pip install 'transformers"),
        ("diffusers", ["sample", "x"], "pip install 'diffusers"),
    ],
)
def test_a_missing_package_is_named(package, command, advice):
    status, printed = without([package], *command)
    assert (status, advice in printed, "Traceback" in printed) == (2, True, False), printed


@pytest.mark.parametrize("command", ["demo --model ./absent", "generate ./absent hello", "sample ./absent"])
def test_a_missing_folder_is_named(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.main(command.split()) == 2
    assert "there is no folder ./absent" in capsys.readouterr().err


def test_the_doctor_needs_nothing_and_names_what_is_wrong(tmp_path):
    (tmp_path / "file").touch()
    status, printed = without(["triton", "transformers"], "doctor", MEGAWATT_CACHE_DIR=str(tmp_path / "file" / "cache"))
    assert status == 0, printed
    assert all(words in printed for words in ("Triton is not installed", "CANNOT be written", "MEGAWATT_CACHE_DIR"))
    assert ["rms_norm", "reference", "reference"] in [line.split() for line in printed.splitlines()]
