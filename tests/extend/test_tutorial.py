"""Runs the code of docs/own-kernel.md as a user's file."""

import json
import re
import runpy
from pathlib import Path

import pytest
import torch
from support import COMPILER, DEVICE

import megawatt
from megawatt.cli import main
from megawatt.extend.files import ops_of
from megawatt.harness.tune import Autotuner
from megawatt.runtime.targets import TARGETS

PAGE = Path(__file__).parents[2] / "docs" / "own-kernel.md"
pytestmark = pytest.mark.usefixtures("no_users_ops")


@pytest.fixture
def script(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    (path := tmp_path / "snake.py").write_text("\n\n".join(blocks), encoding="utf-8")
    return path


def test_it_runs(script, capsys, monkeypatch):
    compile_with = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compile_with(function, backend=COMPILER, **options)
    )
    with megawatt.use_backend("triton"):
        names = runpy.run_path(str(script), run_name="__main__")
    assert "megawatt.snake_triton" in capsys.readouterr().out
    x = names["x"].double()
    torch.testing.assert_close(names["alpha"].grad, (x * (2 * x).sin() - x.sin() ** 2).sum(0).float())


def test_check_passes_it_and_fails_a_wrong_gradient(script, capsys):
    assert main(["check", str(script)]) == 0
    taken = dict(re.findall(r"snake +(\w+) +(\d) of 9", capsys.readouterr().out))
    assert taken == {"triton": "9", "cuda": "9" if DEVICE == "cuda" else "0", "reference": "9"}
    (wrong := script.with_name("wrong.py")).write_text(
        script.read_text().replace("derivative - sine", "derivative + sine")
    )
    assert main(["check", str(wrong)]) == 1
    assert "dalpha is off" in capsys.readouterr().out


@pytest.mark.compile
def test_both_kernels_and_all_candidates_build(script):
    function = runpy.run_path(script)["snake_in_cuda"]
    assert all(function.build("sm_80", dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16))
    search = Autotuner(TARGETS["sm_90"], ops_of(script), [script])
    assert len(list(search.compile())) == 3
    assert (list(search.choices), search.rejected) == (["user/snake"], set())


@pytest.mark.gpu
@pytest.mark.slow
def test_bench_and_tune(script, tmp_path):
    saved = tmp_path / "bench.json"
    assert main(["bench", str(script), "--json", str(saved)]) == 0
    for table in json.loads(saved.read_text())["tables"]:
        timed = {row["contender"] for row in table["rows"] if row["ms"]}
        assert timed >= {"megawatt, triton", "megawatt, cuda", "eager", "torch.compile"}
    assert main(["tune", str(script)]) == 0
    assert "user/snake" in next((tmp_path / "cache" / "tuning").glob("*.json")).read_text()
