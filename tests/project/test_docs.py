"""The manual's Python runs as it stands, and its links lead somewhere."""

import re
import sys
from types import ModuleType

import pytest
import torch

from tests.harness.repository import ROOT

DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *DOCS]
PYTHON = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
FENCED = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@each([page for page in PAGES if PYTHON.search(page.read_text())])
def test_the_blocks_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    text, module = page.read_text(), ModuleType("page")
    if "from transformers import" in text:
        pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "page", module)
    torch.manual_seed(0)
    for block in PYTHON.finditer(text):
        lines_before = "\n" * text.count("\n", 0, block.start(1))  # so that tracebacks are true
        exec(compile(lines_before + block[1], page, "exec"), vars(module))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each(PAGES)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCED.sub("", page.read_text())):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_lists_every_page():
    text = PAGES[0].read_text()
    assert not [page.name for page in DOCS if f"(docs/{page.name})" not in text]
