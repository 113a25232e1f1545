import re
import runpy
from pathlib import Path

import pytest

import megawatt

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_generated_parts_are_current_and_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    assert runpy.run_path(ROOT / "tools" / "write_docs.py")["regenerated"](text) == text, "run `make docs`"
    assert all((page.parent / link).exists() for link in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", text))


def test_every_public_name_is_documented():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [
        name
        for module in (megawatt, megawatt.ops, megawatt.nn, megawatt.compat)
        for name in module.__all__
        if name not in text
    ] == []
