"""Reads the manual."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def section(page, title):
    """The text under a second-level heading. One page has several jobs or models, whose keys share names."""
    [text] = re.findall(rf"^## {title}\n(.*?)(?=^## |\Z)", (DOCS / page).read_text(), re.MULTILINE | re.DOTALL)
    return text
