"""Small ONNX models, and comparisons of Pelton with ONNX Runtime on them."""

from dataclasses import dataclass

import numpy as np
import onnxruntime as ort
import pytest
from onnx.reference import ReferenceEvaluator

import onnx
import pelton as pt
from onnx import helper, numpy_helper

MICROSOFT = "com.microsoft"
_rng = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def seeded():
    _rng.bit_generator.state = np.random.default_rng(0).bit_generator.state


def normal(*shape, dtype=np.float32):
    return np.asarray(_rng.standard_normal(shape)).astype(dtype)


def uniform(low, high, *shape, dtype=np.float32):
    return np.asarray(_rng.uniform(low, high, shape)).astype(dtype)


def integers(low, high, *shape, dtype=np.int64):
    return np.asarray(_rng.integers(low, high, shape)).astype(dtype)


@dataclass
class Stored:
    """An input that is in the file."""

    array: np.ndarray


def stored(value, dtype=None):
    return Stored(np.asarray(value, dtype))


@dataclass
class Case:
    model: bytes
    feed: dict


def declared(name, array, shape=None):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def node(op, *inputs, outputs=1, domain="", opset=21, **attributes):
    """A model of one node. The sizes of what is fed are open, unless they are 1."""
    names = ["" if x is None else f"x{at}" for at, x in enumerate(inputs)]
    results = [f"y{at}" for at in range(outputs)] if isinstance(outputs, int) else outputs
    feed = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name and not isinstance(x, Stored)}

    graph = helper.make_graph(
        [helper.make_node(op, names, results, domain=domain, **attributes)],
        op,
        [declared(name, x, [1 if n == 1 else None for n in x.shape]) for name, x in feed.items()],
        [helper.make_empty_tensor_value_info(name) for name in results if name],
        [
            numpy_helper.from_array(x.array, name)
            for name, x in zip(names, inputs, strict=True)
            if isinstance(x, Stored)
        ],
    )
    opsets = [helper.make_opsetid("", opset), *([helper.make_opsetid(domain, 1)] if domain else [])]
    return Case(helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString(), feed)


def runtime(model):
    """ONNX Runtime, on the graph as it is written."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return ort.InferenceSession(model, options)


def reference(model):
    return ReferenceEvaluator(model)


def assert_same(results, expected, tolerance=None):
    """The tolerance is a share of the largest element for floats, and a number of steps for integers."""
    assert len(results) == len(expected)
    for at, (got, wanted) in enumerate(zip(results, expected, strict=True)):
        wanted = np.asarray(wanted)
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), f"output {at}"
        if got.dtype.kind in "iubO" and tolerance is None:
            np.testing.assert_array_equal(got, wanted, f"output {at}")
            continue
        allowed = {2: 4e-3, 4: 2e-5, 8: 1e-7}.get(got.itemsize, 0) if tolerance is None else tolerance
        is_integer, got, wanted = got.dtype.kind in "iu", got.astype(float), wanted.astype(float)
        scale = 1 if is_integer else np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=allowed * scale, err_msg=f"output {at}")


def agree(*cases, oracle=runtime, tolerance=None, compilations=1):
    """The first case's model gives the oracle's results on each feed: node by node, and from so many programs."""
    model, stepwise = cases[0].model, pt.onnx.SessionOptions()
    stepwise.graph_optimization_level = pt.onnx.GraphOptimizationLevel.ORT_DISABLE_ALL
    theirs, eager, compiled = oracle(model), pt.onnx.InferenceSession(model, stepwise), pt.onnx.InferenceSession(model)
    for case in cases:
        expected = theirs.run(None, case.feed)
        assert_same(eager.run(None, case.feed), expected, tolerance)
        assert_same(compiled.run(None, case.feed), expected, tolerance)
        assert compilations is None or "node by node" not in compiled.explain(), compiled.explain()
    assert compilations is None or compiled.compilations <= compilations


def gradients(module, feed, loss, jit=False):
    """By name, for the parameters and the float inputs."""
    inputs = {name: pt.asarray(x, requires_grad=x.dtype.kind == "f") for name, x in feed.items()}
    leaves = dict(module.named_parameters()) | {name: x for name, x in inputs.items() if x.requires_grad}

    def step():
        results = module(**inputs)
        loss(results if isinstance(results, tuple) else (results,)).backward()

    module.zero_grad()
    (pt.jit(step) if jit else step)()
    return {name: np.zeros(x.shape) if x.grad is None else x.grad.numpy() for name, x in leaves.items()}


def check_gradients(case, parameters=None, oracle=runtime):
    """Against the oracle's central differences along a random direction, for each parameter and float input."""
    module, results = pt.onnx.load(case.model), oracle(case.model).run(None, case.feed)
    if parameters is not None:
        assert {name for name, _ in module.named_parameters()} == {f"x{at}" for at in parameters}
    weights = {at: normal(*y.shape) for at, y in enumerate(results) if y.dtype.kind == "f"}

    def their_loss(name, change):
        model, feed = onnx.load_from_string(case.model), dict(case.feed)
        for tensor in model.graph.initializer:
            if tensor.name == name:
                tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) + change, name))
        if name in feed:
            feed[name] = np.asarray(feed[name] + change)
        results = oracle(model.SerializeToString()).run(None, feed)
        return sum((results[at].astype(float) * weight).sum() for at, weight in weights.items())

    def loss(results):
        return sum((results[at] * pt.asarray(weight)).sum() for at, weight in weights.items())

    eager, compiled = (gradients(module, case.feed, loss, jit) for jit in (False, True))
    for name, gradient in eager.items():
        change = normal(*gradient.shape) * 2e-3
        expected = (their_loss(name, change) - their_loss(name, -change)) / 2
        for terms in (gradient * change, compiled[name] * change):
            assert abs(terms.sum() - expected) <= 0.02 * np.linalg.norm(terms) + 1e-5, name
