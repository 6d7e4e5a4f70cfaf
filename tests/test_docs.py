"""The manual's Python runs, and its links lead somewhere."""

import inspect
import re
from pathlib import Path

import pytest

import scheduler
from scheduler.domain.policies import HookPolicies

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
OTHER_READMES = [ROOT / "CHANGELOG.md", ROOT / "examples/README.md", ROOT / "jobs/README.md"]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def links(page):
    """The file and the anchor of each link within the repository. Either may be empty."""
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


# The tutorial's blocks are separate files, which test_tutorial.py runs.
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page) and page.name != "tutorial.md"], ids=lambda page: page.name
)
def test_the_examples_of_a_page_run_in_order(page, spawn, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(blocks(page)))
    process = spawn(["python", "example.py"], env={"HOOKCRON_TOKEN": "t" * 32})
    assert process.wait(120) == 0
    assert "Traceback" not in process.output()


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in [*PAGES, *OTHER_READMES]:
        for file, anchor in links(page):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, file, anchor))
    assert broken == []


def test_the_reference_has_every_public_name():
    names = {*scheduler.__all__, *HookPolicies.__annotations__, *inspect.signature(scheduler.Scheduler).parameters}
    for kind in (getattr(scheduler, name) for name in scheduler.__all__):
        if inspect.isclass(kind) and not issubclass(kind, dict | Exception | scheduler.RunLogFilter):
            for name, member in vars(kind).items():
                if not name.startswith("_"):
                    names |= {name, *(inspect.signature(member).parameters if inspect.isfunction(member) else ())}
    names |= scheduler.EventSpec.__annotations__.keys()
    in_code = " ".join(re.findall(r"`[^`]+`", (ROOT / "docs/reference/python-api.md").read_text("utf-8")))
    assert names - {"self", "generator", *re.findall(r"\w+", in_code)} == set()


def test_the_readme_lists_every_page():
    assert {page.relative_to(ROOT).as_posix() for page in PAGES[1:]} <= {file for file, _ in links(PAGES[0])}
