"""Tests that the links, paths and make targets in the docs exist."""

import re

import pytest
from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_paths_and_targets_exist(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
    tops = "src|cli|python|tests|bench|scripts|examples|packaging|include"
    for path in re.findall(rf"`((?:{tops})/[\w./-]*)[` ]", page.read_text()):
        assert (ROOT / path).exists()
    targets = " ".join(re.findall(r"^([\w -]+):", (ROOT / "Makefile").read_text(), re.M)).split()
    assert set(re.findall(r"(?:`|^|&& )make ([a-z][\w-]*)", page.read_text(), re.M)) <= set(targets)
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text()
