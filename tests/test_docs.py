"""The manual's Python runs, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page, spawn, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(blocks(page)))
    process = spawn(["python", "example.py"])
    assert process.wait(120) == 0
    assert "Traceback" not in process.output()


def test_every_link_leads_to_a_file_and_the_readme_lists_every_page():
    links = {
        page: re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()) for page in [*PAGES, ROOT / "examples/README.md"]
    }
    assert [(page.name, link) for page in links for link in links[page] if not (page.parent / link).exists()] == []
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= set(links[PAGES[0]])
