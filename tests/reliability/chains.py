"""Graphs that are one long line. Each function runs one with so many nodes, and checks its result."""

import numpy as np

import pelton as pt


def negated(x, count):
    for _ in range(count):
        x = -x
    return x


def wound(x, count):
    """No pass can shorten it. It leaves 1 as it is, with a gradient of 1."""
    for _ in range(count // 2):
        x = pt.sqrt(x * x)
    return x


def tape(count):
    x = pt.ones(2, requires_grad=True)
    wound(x, count).sum().backward()
    assert x.grad.tolist() == [1, 1]


def dropped_tape(count):
    assert negated(pt.ones(2, requires_grad=True), count).requires_grad


def compiled(count):
    assert pt.jit(wound)(pt.ones(2), count).tolist() == [1, 1]


def compiled_gradient(count):
    assert pt.jit(pt.grad(lambda x: wound(x, count).sum()))(pt.ones(2)).tolist() == [1, 1]


def exported(count):
    pt.onnx.export(lambda x: wound(x, count), (pt.ones(2),), path := f"chain{count}.onnx")
    return path


def session(path):
    assert pt.onnx.InferenceSession(path).run(None, {"x": np.ones(2, np.float32)})[0].tolist() == [1, 1]


def onnx_module(path):
    x = pt.ones(2, requires_grad=True)
    pt.onnx.load(path)(x).sum().backward()
    assert x.grad.tolist() == [1, 1]
