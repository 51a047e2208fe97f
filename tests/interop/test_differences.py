"""Each row of the manual's tables of differences from PyTorch and JAX is tried in both libraries."""

import ast
import re

import jax
import numpy as np
import pytest
import torch

import manual
import pelton as pt
import pelton.torch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

THEIRS = {
    "from-pytorch.md": {"xp": torch},
    "from-jax.md": {"xp": jax.numpy, "jnp": jax.numpy, "jax": jax, "jit": jax.jit, "grad": jax.grad},
}
OURS = {
    "from-pytorch.md": {"xp": pelton.torch},
    "from-jax.md": dict.fromkeys(["xp", "pt", "jnp", "jax"], pt) | {"jit": pt.jit, "grad": pt.grad},
}


def rows(heading):
    """The page, and the cells that are code."""
    for page in THEIRS:
        section = (manual.ROOT / "docs" / page).read_text("utf-8").partition(f"## {heading}\n")[2].split("\n## ")[0]
        for line in re.findall(r"^\| `.*", section, re.M):
            cells = re.findall(r"\| `([^`]*)` (?=\|)", line)
            yield pytest.param(page, cells, id=f"{page}: {cells[0]}")


def result_of(code, names):
    xp = names["xp"]
    names = names | {"np": np, "v": xp.asarray([3.0, 1.0, 2.0]), "x": xp.asarray([[1.0, 2.0], [3.0, 4.0]])}
    statements, _, expression = code.rpartition("; ")
    exec(statements, names)
    return plain(eval(expression, names))


def plain(value):
    if isinstance(value, pt.DType | torch.dtype | np.dtype):
        return str(value).rpartition(".")[2]
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, list):
        return [*map(plain, value)]
    return round(value, 3) if isinstance(value, float) else value


def stated(cell):
    return cell if re.fullmatch(r"[a-z]+\d+", cell) else ast.literal_eval(cell)


@pytest.mark.parametrize(("page", "cells"), [*rows("The same code, another result")])
def test_each_library_gives_the_stated_result(page, cells):
    code, theirs, ours = cells
    assert (result_of(code, THEIRS[page]), result_of(code, OURS[page])) == (stated(theirs), stated(ours))


@pytest.mark.parametrize(("page", "cells"), [*rows("Code that raises, and what to write")])
def test_their_spelling_raises_and_ours_gives_its_result(page, cells):
    theirs, ours = cells
    assert result_of(ours, OURS[page]) == result_of(theirs, THEIRS[page])
    with pytest.raises((pt.Error, AttributeError, TypeError)):
        result_of(theirs, OURS[page])
