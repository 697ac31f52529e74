"""Reads the project's Markdown pages."""

import re

from commands import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]

_CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def code_blocks(page):
    """The language and the text of each fenced block, in order."""
    return _CODE_BLOCK.findall((ROOT / page).read_text(encoding="utf-8"))


def prose(page):
    """The page without its fenced blocks."""
    return _CODE_BLOCK.sub("", (ROOT / page).read_text(encoding="utf-8"))
