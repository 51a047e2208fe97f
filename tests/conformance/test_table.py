import ast
import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import pelton as pt
from conformance.harness import Case, Data, Trial, is_supported
from conformance.table import CASES
from pelton import _core

# Around the widths of vectors and tiles; the last is past the size at which work is divided among threads.
SIZES = (0, 1, 7, 8, 9, 15, 16, 17, 31, 33, 63, 65, 1023, 1025, 12_011)
USUAL_SIZE = 17

every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def main_dtype(case):
    return pt.float32 if pt.float32 in case.dtypes else case.dtypes[-1]


@every_case
def test_dtypes(run, case):
    for dtype in filter(is_supported, case.dtypes):
        Trial(run, case, dtype, USUAL_SIZE).check()


@every_case
def test_sizes(run, case):
    for n in SIZES:
        if n in case.sizes:
            Trial(run, case, main_dtype(case), n).check()


@every_case
def test_layouts(run, case):
    for layout in ("transposed", "sliced", "broadcast"):
        Trial(run, case, main_dtype(case), 33, layout).check()


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.differentiable and pt.float64 in case.dtypes], ids=lambda case: case.name
)
@pytest.mark.parametrize("dtype", [pt.float64], ids=["float64"])
def test_second_derivatives(run, case, dtype):
    Trial(run, case, dtype, max(7, case.sizes.start)).check(order=2)


@pytest.mark.parametrize(
    ("order", "dtype", "flawed"),
    [
        pytest.param(1, pt.float32, lambda x: pt.sin(x) * (1 + 1e-5), id="value"),
        pytest.param(1, pt.float32, lambda x: pt.sin(x) + 1e-4 * (x - x.detach()), id="gradient"),
        pytest.param(1, pt.float64, lambda x: pt.sin(x) + 1e-6 * (x - x.detach()), id="float64 gradient"),
        pytest.param(2, pt.float64, lambda x: pt.sin(x) + 1e-2 * (x - x.detach()) ** 2, id="second derivative"),
    ],
)
def test_a_small_flaw_is_noticed(run, order, dtype, flawed):
    case = Case("flawed", lambda xp, x: flawed(x), (Data(),), reference=np.sin)
    with pytest.raises(AssertionError, match="off by"):
        Trial(run, case, dtype, USUAL_SIZE).check(order)


def functions_of(module):
    return {name for name, value in vars(module).items() if inspect.isroutine(value) and not name.startswith("_")}


def called_by_the_table(monkeypatch, module):
    """The module's functions that the table reaches through it."""
    called = set()

    def watched(name, function):
        return lambda *args, **kwargs: called.add(name) or function(*args, **kwargs)

    for name in functions_of(module):
        monkeypatch.setattr(module, name, watched(name, getattr(module, name)))
    for case in CASES:
        case.call(*Trial(None, case, main_dtype(case), USUAL_SIZE).tensors(main_dtype(case), "contiguous"))
    return called


def test_the_table_covers_the_namespace(monkeypatch):
    operations = {name for name in functions_of(pt) if getattr(pt, name).__module__.startswith("pelton._array")}
    random = {name for name in operations if getattr(pt, name).__module__.endswith(("random", "generators"))}
    not_computations = {"can_cast", "finfo", "iinfo", "isdtype", "result_type", "from_dlpack"}
    assert len(operations) > 150
    assert operations - called_by_the_table(monkeypatch, pt) <= random | not_computations | {"allclose"}


def test_allclose_gives_a_python_bool():
    """So it has no row in the table: no trace can read it."""
    assert pt.allclose(pt.ones(9), 1 + 1e-6) is True
    assert pt.allclose(pt.ones(9), [1] * 8 + [1.001]) is False


def test_the_table_covers_the_extension(monkeypatch):
    """Its operations are the functions that take tensors and give some."""
    stub = ast.parse(Path(pt.__file__).with_name("_core.pyi").read_text())
    operations = {
        node.name
        for node in stub.body
        if isinstance(node, ast.FunctionDef)
        and "Tensor" in ast.unparse(node.returns)
        and re.search("Tensor|_Operand", ast.unparse(node.args))
    }
    autograd = {"checkpoint", "gradients", "record", "snapshot", "variable"}
    tracing = {"cond", "trace_argument", "trace_callback", "trace_function", "while_loop"}
    groups = {"all_gather", "all_reduce", "broadcast", "execute_sharded", "map_shards", "reduce_scatter"}
    random = {"integers", "normal", "uniform"}
    elsewhere = {"after", "decode_codes", "primitive", "replay", "sparse_product", "stack_samples"}
    assert operations - called_by_the_table(monkeypatch, _core) <= autograd | tracing | groups | random | elsewhere
