import xml.etree.ElementTree as ET

import pytest
import torch
from support import DEVICE

from megawatt.cli import main
from megawatt.lab import EXPERIMENTS, kernel
from megawatt.lab.figures import LabResults
from megawatt.lab.shapes import tile_count
from megawatt.lab.threads import KERNELS
from megawatt.runtime.offline import Build, compiling_for

ONLY_CUDA = ("coalescing", "divergence", "tiling")
SKIP_REASONS = ("out of memory", "needs JAX") if DEVICE == "cuda" else ("needs", "builds")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.whole_gpu] * (DEVICE == "cuda")) for n in EXPERIMENTS]
)
def test_predicts_checks_and_plots(name, tmp_path, capsys):
    assert main(["lab", name, "--output", str(tmp_path)]) == 0
    figures = LabResults.load(tmp_path / "lab.json").figures
    assert figures[0].title in capsys.readouterr().out
    for figure in figures:
        assert ET.parse(tmp_path / f"{figure.name}.svg").getroot().get("aria-label") == figure.title
        assert any(point.verdict == "right" for point in figure.points) or (name in ONLY_CUDA and DEVICE == "cpu")
        for point in figure.points:
            assert point.predicted > 0
            assert point.verdict.startswith(("right", *SKIP_REASONS))
            assert (point.measured is not None) == (point.verdict == "right" and DEVICE == "cuda")


def test_a_wrong_kernel_fails_the_command_and_no_run_overwrites_another(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(kernel, "launch_elementwise", lambda _, first, *rest, **constants: first.zero_())
    assert [main(["lab", "recomputation"]) for _ in range(2)] == [1, 1]
    assert "WRONG" in capsys.readouterr().out
    assert main(["lab", "alchemy"]) == 2
    assert {"lab-1", "lab-2"} == {path.name for path in tmp_path.glob("lab*")}


def test_tile_counts_around_the_a100_wave_boundary():
    assert (tile_count(1792), tile_count(1793)) == (98, 120)


@pytest.mark.compile
def test_the_compiler_keeps_the_instructions_that_the_experiments_measure():
    assert Build(None, 0, KERNELS["divergence"].build("sm_90")).assembly.count("FFMA") >= 31 * 64
    x = torch.empty(4096, 64, device="meta")
    with compiling_for("sm_90") as builds:
        kernel.launch_elementwise(kernel.lab_fma_kernel, x, x, FMAS=16)
        kernel.tiled_gemm(x.bfloat16(), x.bfloat16(), 256, 128)
    assert builds[0].assembly.count("FFMA") >= 16 * 8
    assert "HGMMA" in builds[1].assembly
    assert builds[1].shared_bytes > 232_448 / 2  # so that a wave is one tile on each SM
