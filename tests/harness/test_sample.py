import re
import runpy
from pathlib import Path

import diffusers
import pytest
from denoisers import FAMILIES, ready
from PIL import Image

from megawatt.cli import main


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    diffusers.DDPMPipeline(ready(FAMILIES["ddpm"][0]), diffusers.DDPMScheduler()).save_pretrained("model")
    return "model"


def test_writes_a_new_png_each_time_and_a_seed_repeats(saved, capsys):
    for seed in "112":
        assert main(["sample", saved, "--steps", "1", "--seed", seed]) == 0
    first, second, third = (Image.open(f"sample-{count}.png") for count in (1, 2, 3))
    assert (first.format, first.size) == ("PNG", (4, 4))
    assert first.tobytes() == second.tobytes() != third.tobytes()
    assert "1/1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["a cat"], "takes no prompt"),
        (["--guidance-scale", "3"], "takes no guidance_scale"),
        (["--steps", "0"], "--steps"),
        (["--output", "absent/x.png"], "--output"),
    ],
)
def test_bad_arguments_are_named(saved, capsys, arguments, cause):
    assert main(["sample", saved, *arguments]) == 2
    assert cause in capsys.readouterr().err.splitlines()[-1]
    assert not list(Path().glob("*.png"))


def test_the_example_learns_to_pass_on_both_sides(monkeypatch, capsys):
    monkeypatch.setenv("TRITON_INTERPRET", "0")  # on a CPU, that leaves it to PyTorch's ops
    runpy.run_path(Path(__file__).parents[2] / "examples" / "diffusion_policy.py")["main"](400)
    lefts, clearance, miss = map(float, re.findall(r" (\d[\d.]*)", capsys.readouterr().out.splitlines()[-1]))
    assert 4 <= lefts <= 28
    assert clearance > 0.4
    assert miss < 0.1
