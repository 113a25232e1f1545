"""A profile in the terminal, as JSON and in a browser, and the command."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import megawatt
from megawatt.cli import main

NAME = "<img src=x onerror=alert(1)></svg></title>[bold]&amp;\x1b[2J\"'"
STORED = Path(__file__).with_name("profile-v1.json")


def profile_of(width):
    layers = nn.Sequential()
    layers.add_module(NAME, type("<b>Evil", (nn.Linear,), {})(1024, width, device="meta", dtype=torch.bfloat16))
    layers.extend([nn.Tanh(), nn.Sigmoid()])
    return megawatt.profile(layers, torch.empty(8192, 1024, device="meta", dtype=torch.bfloat16))


@pytest.fixture(scope="module")
def compared():
    return profile_of(4096).compare(profile_of(4097))


def test_the_terminal_gets_no_control_character(compared):
    assert "\x1b" not in str(compared)
    assert "Before and after" in str(compared)
    assert "[bold]&amp;\\x1b[2J" in str(compared)


def test_json_comes_back_whole(compared, tmp_path):
    compared.save(path := tmp_path / "profile.JSON")
    assert json.loads(path.read_text())["version"] == 1
    assert megawatt.Profile.load(path) == compared
    path.write_text(path.read_text().replace("\n", "\r\n"), encoding="utf-16")
    assert megawatt.Profile.load(path) == compared
    with pytest.raises(ValueError, match=r"\.html or \.json"):
        compared.save(tmp_path / "profile.txt")
    with pytest.raises(TypeError, match="must be a Profile"):
        compared.compare(path)


def test_gemms_keep_their_stored_kind_and_are_shown_as_gemm(compared):
    assert "product" in [kind.name for kind in compared.kinds]
    for report in (compared, megawatt.Profile.load(STORED)):
        assert "GEMM, ms" in str(report)
        assert "product" not in str(report)


def test_the_first_format_still_opens(tmp_path):
    stored = megawatt.Profile.load(STORED)
    stored.save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(STORED.read_text())
    assert stored.findings
    assert stored.before.ops


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "Expecting"), ("[1]", "not a saved"), ('{"version": 9}', "version 9"), ('{"version": 1}', "'ops'")],
)
def test_another_file_is_refused(text, cause, tmp_path):
    (path := tmp_path / "other.json").write_text(text)
    with pytest.raises(ValueError, match=cause):
        megawatt.Profile.load(path)


def brightness(colour):
    return sum(map(int, colour.removeprefix("rgb(").removesuffix(")").split(","))) / 3


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_page_in_a_browser(compared, scheme, tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None and not os.environ.get("REQUIRE_ALL_CHECKS"):
        pytest.skip("needs Chromium")
    compared.save(path := tmp_path / "profile.html")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser).new_page(color_scheme=scheme)
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        assert requests == [path.as_uri()]
        assert page.locator("img, script, td b").count() == 0
        assert "<img src=x onerror=alert(1)></svg></title>[bold]&amp;" in page.inner_text("body")
        assert page.locator("svg circle").count() >= 4
        assert {"before", "after"} <= set(page.locator("svg text").all_text_contents())
        for selector, background in (("body", "body"), ("svg text", "svg")):
            colour = page.eval_on_selector(selector, "e => getComputedStyle(e).color")
            style = (
                "getComputedStyle(e).backgroundColor"
                if background == "body"
                else "getComputedStyle(e.children[1]).fill"
            )
            contrast = brightness(page.eval_on_selector(background, f"e => {style}")) - brightness(colour)
            assert contrast > 150 if scheme == "light" else contrast < -150
        page.set_viewport_size({"width": 380, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 380


SCRIPT = """
import os, sys, torch, neighbour
os.chdir("/")
if __name__ == "__main__":
    print("given", sys.argv[1:])
    a = torch.empty(neighbour.SIDE, neighbour.SIDE, device="meta")
    a @ a
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "neighbour", raising=False)
    (tmp_path / "neighbour.py").write_text("SIDE = 4096")
    (path := tmp_path / "my script.py").write_text(SCRIPT, encoding="utf-8-sig", newline="\r\n")
    return path


def test_the_command_runs_a_script_once_and_compares(script, capsys):
    saved = str(script.with_name("a.json"))
    assert main(["profile", str(script), "--card", "H200", "--output", "a.json", "--", "--output", "x"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("given ['--output', 'x']") == 1
    assert all(words in printed for words in ("H200", "precision", "my script.py:7"))
    assert main(["profile", saved, "--before", saved, "--output", str(script.with_name("b.html"))]) == 0
    assert "Before and after" in script.with_name("b.html").read_text()


@pytest.mark.parametrize(("ending", "status"), [("sys.exit(3)", 3), ("1 / 0", 1), ("raise KeyboardInterrupt", 130)])
def test_a_script_that_ends_early_is_still_reported(script, ending, status, capsys):
    script.write_text(SCRIPT + ending)
    assert main(["profile", str(script)]) == status
    assert f"ended early, with status {status}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--output", "x.txt"], ".html or .json"),
        (["--output", "no/x.html"], "can be written"),
        (["--card", "x"], "H100"),
        (["--before", "neighbour.py"], "not a saved"),
    ],
)
def test_bad_options_are_named_before_the_script_runs(script, options, cause, capsys):
    assert main(["profile", str(script), *options]) == 2
    printed = capsys.readouterr()
    assert cause in printed.err
    assert "given" not in printed.out
