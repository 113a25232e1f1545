import re
import runpy
from pathlib import Path

import pytest

import megawatt
from megawatt.harness.results import Row, Table
from megawatt.harness.workloads import WORKLOADS

ROOT = Path(__file__).parent.parent
WRITER = str(ROOT / "tools" / "write_docs.py")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_generated_parts_are_current_and_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    assert runpy.run_path(WRITER)["regenerated"](text) == text, "run `make docs`"
    assert all((page.parent / link).exists() for link in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", text))


def test_each_plot_of_the_lab_is_current_and_shown():
    text = (ROOT / "docs" / "lab.md").read_text(encoding="utf-8")
    for path, drawn in runpy.run_path(WRITER)["plots"]().items():
        assert path.read_text(encoding="utf-8") == drawn, "run `make docs`"
        assert f"(lab/{path.name})" in text


def test_the_scoreboard_is_current():
    writer = runpy.run_path(WRITER)
    assert writer["SCOREBOARD"].read_text(encoding="utf-8") == writer["scoreboard"](), "run `make docs`"


def test_each_workload_is_shown_once():
    text = (ROOT / "docs" / "benchmarks.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"^\*\*([\w-]+)\*\*: ", text, re.MULTILINE)) == sorted(WORKLOADS)


def test_tables_need_no_stock_row_no_peer_and_no_time_and_show_a_loss():
    writer, ours = runpy.run_path(WRITER), Row("megawatt", "ours", 9, gib=2, joules=1)
    stock, liger = Row("stock", "peer", 27, gib=8, joules=2), Row("Liger", "peer", 18, gib=1, joules=3)
    rows = {
        "train": [stock, liger, ours],
        "checkpointed": [Row("Liger", "peer", note="out of memory"), ours],
        "beam": [stock, ours],
        "first-call": [Row("megawatt", "ours", 7000)],
    }
    writer["TABLES"].clear()
    writer["TABLES"].update({name: Table(name, "1B", "", each) for name, each in rows.items()})
    assert re.findall(r">(\d\.\d\d×.*?)<", writer["scoreboard"]()) == [
        "2.00× Liger",
        "0.50× Liger, a loss",
        "2.00× stock",
    ]
    assert writer["tables"]("first-call").endswith("|  | ms |\n| --- | --- |\n| megawatt | 7000 |")
    assert "out of memory" in writer["tables"]("checkpointed")


def test_a_job_names_its_best_peers_and_shows_a_loss():
    peers = Row("stock", "peer", 27, gib=1, joules=2), Row("Liger", "peer", 18, gib=8)
    table = Table("train", "1B shape, bf16", "", [*peers, Row("megawatt", "ours", 9, gib=2)])
    row = runpy.run_path(WRITER)["job_row"]("Train", table)
    assert row == ["Train", "1B", "Liger", "2.00×", "**0.50×, a loss** (stock)", "", "`train`"]


def documented_names(text):
    """Returns the names that a page defines. A mention in prose or in an example defines nothing.

    An entry is a heading that is the name, the name as code in a table row's first cell, or a signature that opens a
    paragraph or a `text` block.
    """
    names = set(re.findall(r"^```text\n(\w+)\(", text, re.MULTILINE))
    text = re.sub(r"^```.*?^```", "", text, flags=re.MULTILINE | re.DOTALL)
    names.update(re.findall(r"^#+ `?(?:megawatt\.)?(\w+)`?$", text, re.MULTILINE))
    names.update(re.findall(r"\n\n`(\w+)\([^`]*\)`", text))
    for first_cell in re.findall(r"^\|([^|\n]*)\|", text, re.MULTILINE):
        names.update(re.findall(r"`(?:megawatt\.)?(\w+)(?:\([^`]*\))?`", first_cell))
    return names


def test_every_public_name_is_documented():
    pages = [(ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("api.md", "own-kernel.md")]
    documented = set().union(*map(documented_names, pages))
    modules = megawatt, megawatt.ops, megawatt.nn, megawatt.compat, megawatt.extend
    missing = [f"{module.__name__}.{name}" for module in modules for name in module.__all__ if name not in documented]
    assert not missing, f"no entry for {', '.join(missing)}"


@pytest.mark.parametrize(
    "entry",
    [
        "### {}",
        "## megawatt.{}",
        "| `{}(x, weight)` | Does it. |",
        "| `other`, `{}` | Do it. |",
        "```text\n{}(x, weight)\n```",
        "`{}(x, weight)` does it.",
    ],
)
def test_an_entry_documents_only_its_own_name(entry):
    names = documented_names(f"# API\n\n{entry.format('linear_cross_entropy')}\n")
    assert "linear_cross_entropy" in names
    assert not {"linear", "cross_entropy", "x"} & names


@pytest.mark.parametrize(
    "mention",
    [
        "It calls `linear(x, weight)`.",
        "### The linear layers",
        "| `mlp` | Calls `linear`. |",
        "```python\n# linear\nlinear(x, weight)\n```",
    ],
)
def test_a_mention_is_not_an_entry(mention):
    assert "linear" not in documented_names(f"# API\n\n{mention}\n")
