"""A piece of work for each way of running a model. Each is a function that gives the same bytes at every call."""

from pathlib import Path

import numpy as np

import pelton as pt
from pelton import nn
from pelton.parallel import Pipeline

BATCH = {"input": {0: "batch"}}


def network(width=256):
    pt.manual_seed(0)
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))


def rows(count, width=256):
    return np.linspace(-1, 1, count * width, dtype=np.float32).reshape(count, width)


def exported(model, width=256):
    pt.onnx.export(model.eval(), (pt.ones((2, width)),), "model.onnx", dynamic=BATCH)
    return Path("model.onnx")


def long_work(x):
    """It is queued, uses the pool, and leaves a matrix of ones as it is."""
    for _ in range(3):
        x = x @ pt.full((512, 512), 1 / 512)
    return x


def bits(*tensors):
    return b"".join(np.asarray(tensor).tobytes() for tensor in tensors)


def workloads(plugin=None, count=256, width=256):
    """By default, they are large enough for the pool."""
    model, array = network(width), rows(count, width)
    x, path, devices = pt.asarray(array), exported(model, width), pt.parallel.cpu_devices(2)
    session, module, compiled = pt.onnx.InferenceSession(path), pt.onnx.load(path), pt.jit(model)
    executable, mapped = pt.jit(model).compile(x), pt.parallel.pmap(pt.distributed.all_reduce, devices)
    pipeline, split = Pipeline([model[:2], model[2]]), Pipeline.split(model, [x], 2)

    def with_gradients(function, owner):
        y = function(x)
        return bits(y, *pt.autograd.grad((y * y).mean(), list(owner.parameters())))

    works = {
        "eager": lambda: with_gradients(model, model),
        "jit": lambda: with_gradients(compiled, model),
        "executable": lambda: bits(executable(x)),
        "session": lambda: bits(*session.run(None, {"input": array})),
        "onnx module": lambda: with_gradients(module, module),
        "pmap": lambda: bits(*mapped(x)),
        "pipeline": lambda: bits(*pipeline.map([x, x])),
        "split pipeline": lambda: bits(*split.map([x, x])),
    }
    if plugin is not None:
        pt.providers.register("toy", plugin)
        there, square = pt.asarray(rows(8, 8), device="toy"), pt.jit(lambda x: x @ x)
        works["plugin"] = lambda: bits(square(there) + there)
    return works


def results(works):
    return {name: work() for name, work in works.items()}


def changed(works, expected):
    """The names of those that now give other bytes."""
    return [name for name, work in works.items() if work() != expected[name]]


def queued_callback(function):
    """A compiled function of a number that calls `function` on the stream's thread, since it has a loop."""

    def program(x):
        pt.host_callback(lambda _: function() and None, None, x)
        return pt.while_loop(lambda x: x < 3, lambda x: x + 1, x)

    return pt.jit(program)


def endless_loop():
    """A compiled function of a number, which ends only if that is positive."""
    return pt.jit(lambda x: pt.while_loop(lambda x: x <= 0, lambda x: x * 2, x))
