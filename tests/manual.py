"""The pages of the manual, and their examples."""

import re
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^ *```(?P<kind>[^\n]*)\n(?P<code>.*?)^ *```$", re.S | re.M)
# Which tests run a block: tests/test_docs.py, tests/interop or tests/gpu.
KINDS = ("python", "python interop", "python gpu", "python cuda")


def blocks(page):
    return FENCE.finditer(page.read_text("utf-8"))


def program(page, kind):
    """The page's blocks of one kind, in order. Each line keeps its number, for the sake of tracebacks."""
    code = ""
    for block in blocks(page):
        if block["kind"] == kind:
            lines_before = block.string.count("\n", 0, block.start("code"))
            code += "\n" * (lines_before - code.count("\n")) + textwrap.dedent(block["code"])
    return code


def pages_with(kind):
    return [pytest.param(page, id=page.name) for page in PAGES if program(page, kind)]
