"""The manual's links lead somewhere, and its reference names everything that is public."""

import re

import pytest

import torch_batchrules
from batchrules_tools.common import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_each_link_has_its_file_and_its_heading(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_reference_lists_each_public_name():
    listed = re.findall(r"^\| \[?`(\w+)", (ROOT / "docs/reference/README.md").read_text(), re.M)
    assert set(torch_batchrules.__all__) <= set(listed)
