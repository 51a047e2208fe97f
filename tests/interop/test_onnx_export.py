"""What `pt.onnx.export` writes passes ONNX's checker, and gives Pelton's results in ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from numpy.testing import assert_allclose

import onnx
import pelton as pt
from conformance.harness import SUMMED, TOLERANCE, Trial, assert_close
from conformance.table import CASES
from conformance.test_dynamic import FROZEN
from exported import SUBJECTS, check_subject, feed

# ONNX Runtime's own functions are a few units in the last place less exact than Pelton's.
SLACK = 4


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def checked_session(path):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


@pytest.mark.parametrize("name", SUBJECTS)
def test_models_at_every_size(name, path):
    check_subject(SUBJECTS[name], path, checked_session)


def check_case(case, dtype, sizes, path, differentiate=False):
    """Exports at the first size. NumPy has no bfloat16, so that comes and goes as float32."""
    outer = pt.float32 if dtype is pt.bfloat16 else dtype

    def function(a=None, b=None, c=None, d=None):
        tensors = [x.astype(data.dtype or dtype) for x, data in zip((a, b, c, d), case.operands, strict=False)]
        if differentiate:
            variables = tuple(at for at, data in enumerate(case.operands) if data.dtype is None)
            return pt.grad(lambda *x: sum((y * y).sum() for y in case.call(*x) if y.dtype is dtype), variables)(
                *tensors
            )
        return [y.astype(outer) if y.dtype is pt.bfloat16 else y for y in case.call(*tensors)]

    examples = [Trial(None, case, dtype, n).tensors(outer, "contiguous") for n in sizes if n in case.sizes]
    dynamic = {
        name: {axis: "n" for axis, size in enumerate(data.shape.split()) if size == "n" and len(sizes) > 1}
        for name, data in zip("abcd", case.operands, strict=False)
    }
    pt.onnx.export(function, examples[0], path, dynamic)
    session = checked_session(path)
    tolerance = SLACK * TOLERANCE.get(dtype, TOLERANCE[pt.float32])
    for tensors in examples:
        for actual, expected in zip(session.run(None, feed(session, tensors)), function(*tensors), strict=True):
            assert actual.dtype == expected.numpy().dtype
            assert_close(pt.asarray(actual), expected.numpy(), tolerance, SUMMED)


def table(keep=lambda case: True):
    cases = [case for case in CASES if case.name != "nextafter" and keep(case)]
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def main_dtype(case):
    return pt.float32 if pt.float32 in case.dtypes else case.dtypes[-1]


@table()
def test_the_table_in_every_dtype(case, path):
    for dtype in case.dtypes:
        try:
            check_case(case, dtype, [17], path)
        except Exception as error:
            # The file is valid, but ONNX Runtime lacks float64 kernels for some operators.
            if not (dtype is pt.float64 and "Could not find an implementation" in str(error)):
                error.add_note(dtype.name)
                raise


@table(lambda case: case.name not in FROZEN)
def test_the_table_with_a_dynamic_size(case, path):
    check_case(case, main_dtype(case), [17, 8, 33, 20, 65], path)


@table(lambda case: case.differentiable and pt.float32 in case.dtypes and case.name not in FROZEN)
def test_the_gradients_of_the_table(case, path):
    results = case.call(*Trial(None, case, pt.float32, 17).tensors(pt.float32, "contiguous"))
    if any(result.dtype is pt.float32 for result in results) and any(data.dtype is None for data in case.operands):
        check_case(case, pt.float32, [17, 8, 20], path, differentiate=True)


@pytest.mark.parametrize("name", ["expm1", "log1p", "trunc", "atan2", "hypot", "copysign", "floor_divide", "remainder"])
def test_formulas_hold_at_the_edges(name, path):
    sizes = np.array([0, 1e-30, 1e-6, 0.3, 0.5, 1, 2.5, 80, 1e30, np.inf], np.float32)
    values = np.concatenate([sizes, -sizes, np.float32([np.nan])])
    arrays = np.meshgrid(values, values)[: getattr(np, name).nin]
    pt.onnx.export(getattr(pt, name), tuple(arrays), path)
    session = checked_session(path)
    with np.errstate(all="ignore"):
        assert_allclose(session.run(None, feed(session, arrays))[0], getattr(np, name)(*arrays), rtol=2e-6)


@pytest.mark.parametrize("file", ["onnx/model.onnx", "onnx/model_quantized.onnx"])
def test_a_published_model_goes_out_as_it_came(file, path):
    def sentences(count, length):
        ids = np.random.default_rng(0).integers(1000, 20000, (count, length))
        return ids, (np.arange(length) < np.arange(3, count + 3)[:, None]).astype(np.int64), np.zeros_like(ids)

    original = hf_hub_download("Xenova/all-MiniLM-L6-v2", file)
    model = pt.onnx.load(original)
    pt.onnx.export(model, sentences(1, 8), path, {name: {0: "batch", 1: "length"} for name in model.input_names})
    ours, theirs = checked_session(path), onnxruntime.InferenceSession(original)
    given = feed(theirs, sentences(3, 21))
    (actual,), (expected,) = ours.run(["last_hidden_state"], given), theirs.run(None, given)
    # Rounding to 8 bits amplifies any difference: ONNX Runtime is 0.14 from its own unoptimized run.
    assert np.linalg.norm(actual - expected) / np.linalg.norm(expected) < (0.25 if "quantized" in file else 1e-5)
