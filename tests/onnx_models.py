"""Small ONNX models for the tests, written in ONNX's own text format."""

import numpy as np

import onnx
import pelton as pt
from onnx import numpy_helper


def build(text, opset=18, ir=9, functions="", **initializers):
    """`text` is a graph, from its inputs on."""
    model = onnx.parser.parse_model(f'<ir_version: {ir}, opset_import: ["": {opset}, "local": 1]> g {text} {functions}')
    return with_initializers(model, initializers)


def with_initializers(model, initializers):
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(a), name) for name, a in initializers.items())
    return model


def session(model, compiles=True):
    options = pt.onnx.SessionOptions()
    if not compiles:
        options.graph_optimization_level = pt.onnx.GraphOptimizationLevel.ORT_DISABLE_ALL
    return pt.onnx.InferenceSession(model.SerializeToString(), options)


def run(model, **feed):
    """The outputs, which must be the same compiled and node by node."""
    outputs, unoptimized = (session(model, compiles).run(None, feed) for compiles in (True, False))
    for output, other in zip(outputs, unoptimized, strict=True):
        np.testing.assert_allclose(output, other, rtol=1e-5, atol=1e-6, strict=True)
    return outputs[0] if len(outputs) == 1 else outputs


def module(model, **options):
    return pt.onnx.load(model.SerializeToString(), **options)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, dtype=np.float32)


def floats(values):
    return np.array(values, np.float32)


def perceptron():
    text = """(float[batch, 4] x) => (float[batch, 3] y) {
        [first] product = MatMul(x, w1)
        shifted = Add(product, b1)
        hidden = Relu(shifted)
        [second] y = Gemm<transB = 1>(hidden, w2, b2)
    }"""
    return build(text, w1=normal(4, 300), b1=normal(300), w2=normal(3, 300) / 10, b2=normal(3))


def perceptron_of(x, w1, b1, w2, b2):
    return np.maximum(x @ w1 + b1, 0) @ w2.T + b2


def stored(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
