"""The ONNX project's own operator cases, compiled and node by node."""

import warnings
from pathlib import Path

import numpy as np
import onnx.reference
import pytest
from onnx.backend.test.loader import load_model_tests

import onnx
import pelton as pt
from onnx_models import session

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CASES = load_model_tests(kind="node")
LINES = Path(__file__).with_name("known_failures.txt").read_text().splitlines()
KNOWN = {name: outcome for outcome, name in (line.split() for line in LINES if line and not line.startswith("#"))}


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if value is None else np.asarray(value)


def check(got, want, case):
    if isinstance(want, list):
        for pair in zip(got, want, strict=True):
            check(*pair, case)
    elif want is None:
        assert got is None
    elif want.dtype.kind in "OUS":
        np.testing.assert_array_equal(got.astype(str), want.astype(str))
    elif want.dtype.kind in "biu":
        np.testing.assert_array_equal(got, want, strict=True)
    else:
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        # ONNX's runner allows bfloat16 this much. The zeros of a Fourier transform are noise of its largest value.
        rtol = max(case.rtol, 2**-6) if want.dtype.name == "bfloat16" else case.rtol
        atol = 1e-5 * np.abs(want).max() if case.name.startswith(("test_dft", "test_stft")) else case.atol
        np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), rtol, atol)


def run(case, compiles):
    prepared = session(case.model, compiles)
    for inputs, outputs in case.data_sets:
        feed = {port.name: plain(value) for port, value in zip(case.model.graph.input, inputs, strict=False)}
        check(prepared.run(None, feed), plain(outputs), case)


@pytest.mark.parametrize("compiles", [True, False], ids=["compiled", "walked"])
@pytest.mark.parametrize("case", [case for case in CASES if case.name not in KNOWN], ids=lambda case: case.name)
def test_case(case, compiles):
    run(case, compiles)


@pytest.mark.parametrize("name", [name for name, outcome in KNOWN.items() if outcome != "random"])
def test_a_known_failure_still_fails(name):
    (case,) = (case for case in CASES if case.name == name)
    with pytest.raises(pt.errors.UnsupportedError if KNOWN[name] == "refused" else AssertionError):
        run(case, compiles=False)


@pytest.mark.parametrize("name", [name for name, outcome in KNOWN.items() if outcome == "unreachable"])
def test_the_reference_evaluator_misses_an_unreachable_value_too(name):
    (case,) = (case for case in CASES if case.name == name)
    inputs, outputs = case.data_sets[0]
    feed = {port.name: plain(value) for port, value in zip(case.model.graph.input, inputs, strict=True)}
    with pytest.raises(AssertionError):
        check(onnx.reference.ReferenceEvaluator(case.model).run(None, feed), plain(outputs), case)


def test_the_docs_list_the_operators_that_the_code_has():
    page = (Path(__file__).parents[2] / "docs" / "onnx-operators.md").read_text()
    supported, missing = (page.split(f"## {heading}\n")[1].split("\n## ")[0] for heading in ("Supported", "Missing"))
    names = [{word.strip("`,.") for word in part.split() if word.startswith("`")} for part in (supported, missing)]
    assert names[0] == {name.removeprefix("com.microsoft.") for name in pt.onnx.supported_operators()}
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    assert standard - set(pt.onnx.supported_operators()) == standard & names[1] - names[0]
