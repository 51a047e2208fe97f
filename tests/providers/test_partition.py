"""A graph among several devices. The CPU gets only what it has been allowed."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pelton as pt
from onnx_models import build, normal

WEIGHT, X = normal(4, 4), normal(2, 4)
EXPECTED = -np.tanh(X @ WEIGHT + X) * X

both_levels = pytest.mark.parametrize("level", ["ORT_ENABLE_ALL", "ORT_DISABLE_ALL"])
eager_and_jit = pytest.mark.parametrize("wrap", [lambda function: function, pt.jit], ids=["eager", "jit"])


def session(providers, level="ORT_ENABLE_ALL"):
    text = """(float[batch, 4] x) => (float[batch, 4] y) {
        product = MatMul(x, w)
        shifted = Add(product, x)
        squashed = Tanh(shifted)
        scaled = Mul(squashed, x)
        y = Neg(scaled)
    }"""
    options = pt.onnx.SessionOptions()
    options.graph_optimization_level = getattr(pt.onnx.GraphOptimizationLevel, level)
    return pt.onnx.InferenceSession(build(text, w=WEIGHT).SerializeToString(), options, providers)


def placement_of(session):
    np.testing.assert_allclose(session.run(None, {"x": X})[0], EXPECTED, rtol=1e-5)
    return {device: sorted(counts) for device, counts in session.placement.items()}


@both_levels
def test_each_node_goes_to_the_first_provider_that_supports_it(plugin, level):
    first, second = plugin(name="first", without="matmul,negative"), plugin(name="second", without="multiply")
    assert placement_of(session(["first", "second", "cpu"], level)) == {
        "first:0": ["add", "multiply"],
        "second:0": ["matmul", "negative"],
        "cpu:0": ["tanh"],
    }
    assert min(provider.functions["stats"]()["runs"] for provider in (first, second)) >= 2
    assert placement_of(session(["second:1", "first", "CPUExecutionProvider"], level)) == {
        "second:1": ["add", "matmul", "negative"],
        "first:0": ["multiply"],
        "cpu:0": ["tanh"],
    }


def test_the_cpu_takes_everything_if_it_comes_first(example):
    assert [*placement_of(session(["cpu", "example"]))] == ["cpu:0"]
    assert example.functions["stats"]()["runs"] == 0


def test_a_session_passes_options_and_picks_a_device(example):
    loaded = session([("example", {"device_id": 1, "without": "matmul"}), "cpu"])
    assert placement_of(loaded) == {"example:1": ["add", "multiply", "negative"], "cpu:0": ["matmul", "tanh"]}
    assert loaded.get_provider_options()["example"] == {"device_id": "1", "without": "matmul"}


def test_the_text_shows_segments_and_the_copies_between_them(example):
    placement_of(loaded := session(["example", "cpu"]))
    steps = re.findall(r"(?m)^  \S.* = (run|copy)\(.*\) on (\w+)", loaded.text())
    expected = ["run example", "copy cpu", "run cpu", "copy example", "run example", "copy cpu"]
    assert [" ".join(step) for step in steps][-6:] == expected


def test_weights_are_copied_once(plugin, capfd):
    provider = plugin("")
    placement_of(loaded := session(["example", "cpu"]))
    provider.functions["log"](1)
    placement_of(loaded)
    provider.functions["log"](0)
    calls = capfd.readouterr().out.split()
    assert [calls.count(name) for name in ("compile", "upload", "run", "download")] == [0, 2, 2, 2]


@both_levels
def test_a_session_uses_no_cpu_that_is_not_listed(example, level):
    with pytest.raises(NotImplementedError, match=r"tanh.*not supported on example:0"):
        session(["example"], level).run(None, {"x": X})
    with pt.providers.fallback("cpu"), pytest.raises(NotImplementedError, match="tanh"):
        session(["example"], level).run(None, {"x": X})


def test_a_session_is_told_why_its_provider_cannot_load():
    pt.providers.register("toy", "absent.so")
    with pytest.raises(RuntimeError, match=r"absent\.so"):
        session(["toy"])
    with pytest.warns(UserWarning, match=r"absent\.so"):
        assert session(["toy", "cpu"]).get_providers() == ["CPUExecutionProvider"]


def formula(x):
    return -pt.tanh(x @ pt.asarray(WEIGHT, device=x.device) + x) * x


@eager_and_jit
def test_an_unsupported_operation_is_an_error_that_names_the_remedy(example, wrap):
    with pytest.raises(NotImplementedError, match=r"tanh of \(float32.*example:1.*fallback"):
        wrap(formula)(pt.asarray(X, device="example:1"))
    with pytest.raises(NotImplementedError, match=r"add of \(int64"):
        wrap(lambda x: x + x)(pt.asarray([1], device="example"))


@eager_and_jit
def test_a_fallback_runs_the_rest_elsewhere_and_reports_it(example, wrap):
    function, x = wrap(formula), pt.asarray(X, device="example")
    with pt.providers.fallback("cpu") as fallback:
        y = function(x)
    assert y.device == x.device
    np.testing.assert_allclose(y.numpy(), EXPECTED, rtol=1e-5)
    on_device = {"matmul": 1, "add": 1, "negative": 1, "multiply": 1}
    assert fallback.placement == {"cpu:0": {"tanh": 1}, "example:0": on_device}
    with pytest.raises(NotImplementedError, match="tanh"):
        function(x)


def test_a_fallback_may_be_another_plugin(plugin):
    plugin(name="first", without="negative")
    plugin(name="second")
    x = pt.ones(2, device="first")
    with pt.providers.fallback("second") as fallback:
        assert (-x).tolist() == [-1, -1]
        with pytest.raises(NotImplementedError, match="first:0 or second:0"):
            pt.exp(x)
    assert fallback.placement == {"second:0": {"negative": 1}}


def test_a_fallback_holds_only_for_its_thread(example):
    with pt.providers.fallback(), ThreadPoolExecutor(1) as pool:
        assert isinstance(pool.submit(pt.exp, pt.ones(2, device="example")).exception(), NotImplementedError)


@eager_and_jit
def test_gradients_pass_through_a_fallback(example, wrap):
    x = pt.asarray(X, device="example").requires_grad_()
    with pt.providers.fallback():
        wrap(lambda x: (pt.tanh(x) * x).sum())(x).backward()
    assert x.grad.device == x.device
    np.testing.assert_allclose(x.grad.numpy(), np.tanh(X) + X / np.cosh(X) ** 2, rtol=1e-5)


@pytest.mark.parametrize("flag", [True, False])
def test_a_branch_needs_nothing_of_the_plugin(example, flag):
    function = pt.jit(lambda flag, x: pt.cond(flag, lambda x: x * x, lambda x: -x, x) + x)
    result = function(pt.asarray(flag, device="example"), pt.asarray(X, device="example"))
    np.testing.assert_allclose(result.numpy(), (X * X if flag else -X) + X, rtol=1e-6)


def test_a_loop_and_its_gradient(example):
    @pt.jit
    def grown(x):
        return pt.while_loop(lambda y: y.sum() < 100, lambda y: y * x, x)

    x = pt.asarray([2.0, 3.0], device="example").requires_grad_()
    with pytest.raises(NotImplementedError, match="less"):
        grown(x)
    with pt.providers.fallback() as fallback:
        (y := grown(x)).sum().backward()
    assert (y.tolist(), x.grad.tolist(), y.device) == ([2**5, 3**5], [5 * 2**4, 5 * 3**4], x.device)
    assert "multiply" in fallback.placement["example:0"]
    assert "multiply" not in fallback.placement["cpu:0"]


def test_dynamic_sizes_take_one_trace_and_a_program_each(example):
    function = pt.jit(lambda x: (x * x).mean(axis=0), dynamic={"x": {0: "rows"}})
    for rows in (2, 5, 2, 7):
        result = function(pt.asarray(normal(rows, 3), device="example"))
        np.testing.assert_allclose(result.numpy(), (normal(rows, 3) ** 2).mean(axis=0), rtol=1e-5)
    assert (function.traces, example.functions["stats"]()["compilations"]) == (1, 3)


@eager_and_jit
def test_a_size_may_depend_on_data(example, wrap):
    function = wrap(lambda x: -x[x > 0])
    with pt.providers.fallback() as fallback:
        for x in (X, -X, -abs(X)):
            result = function(pt.asarray(x, device="example"))
            assert (result.tolist(), result.device) == ((-x[x > 0]).tolist(), pt.Device("example"))
    assert fallback.placement["example:0"]["negative"] == 3
