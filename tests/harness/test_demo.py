import pytest
from support import DEVICE
from tiny import build

from megawatt.cli import main

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU the demo is a benchmark")


@pytest.mark.smoke
def test_runs_the_kernels_and_says_what_that_shows(capsys):
    assert main(["demo"]) == 0
    printed = capsys.readouterr().out
    assert "correctness, not speed" in printed
    assert "The losses agree." in printed
    assert "linear_cross_entropy" in printed
    assert "reference" not in printed


def test_takes_a_checkpoint_whose_path_looks_like_markup(tmp_path, capsys):
    build("gpt2", resid_pdrop=0.1).save_pretrained(tmp_path / "[bold]x")
    assert main(["demo", "--model", str(tmp_path / "[bold]x")]) == 0
    assert "[bold]x" in capsys.readouterr().out


def test_names_a_folder_that_holds_no_model(tmp_path, capsys):
    assert main(["demo", "--model", str(tmp_path)]) == 2
    assert str(tmp_path) in capsys.readouterr().err.splitlines()[-1]
