"""The programs that benchmarks/porting.py times were written for PyTorch, and run with only their imports changed."""

import math
import runpy

import pytest

import manual

porting = runpy.run_path(str(manual.ROOT / "benchmarks" / "porting.py"))


@pytest.mark.parametrize("path", porting["PROGRAMS"], ids=lambda path: path.stem)
def test_a_program_runs_without_pytorch(path):
    source = "import sys; sys.modules['torch'] = None\n" + porting["ported"](path.read_text())
    _, first, _, last = porting["run"](source, "3")[1].split()
    assert math.isfinite(float(first) + float(last))
