"""Shards, stages and ranks on a plugin's devices."""

import numpy as np
import pytest

import pelton as pt
from launching import launch
from onnx_models import normal
from pelton import distributed as dist
from pelton import nn
from pelton.parallel import DataParallel, Pipeline, pmap
from twins import assert_same


def network():
    pt.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))


def squared_error(output, y):
    return ((output - y) * (output - y)).mean()


WAYS = {
    "list": lambda model, devices, x, y: Pipeline(model, devices).train_step(x, y, squared_error, 3),
    "split": lambda model, devices, x, y: Pipeline.split(model, [x], 2, devices).train_step(x, y, squared_error, 3),
    "shards": lambda model, devices, x, y: squared_error(DataParallel(model, devices)(x), y).backward(),
}


@pytest.mark.parametrize("way", WAYS)
def test_gradients_are_those_of_the_cpu(example, way):
    model, twin, x, y = network(), network(), pt.asarray(normal(7, 3)), pt.asarray(normal(7, 2))
    before = example.functions["stats"]()
    WAYS[way](model, example.devices, x, y)
    squared_error(twin(x), y).backward()
    assert_same(*([weight.grad for weight in each.parameters()] for each in (model, twin)))
    assert example.functions["stats"]() != before


@pytest.mark.parametrize("wrap", [lambda fn: fn, pt.jit], ids=["eager", "compiled"])
def test_a_collective_among_shards(example, wrap):
    x = normal(4, 3)
    results = pmap(wrap(lambda x: dist.all_reduce(x * x)), example.devices)(x)
    assert [result.device for result in results] == list(example.devices)
    np.testing.assert_allclose([result.numpy() for result in results], [x[:2] ** 2 + x[2:] ** 2] * 2, rtol=1e-6)


def test_a_sharded_executable(example):
    shards = [pt.asarray([at + 1.0], device=device) for at, device in enumerate(example.devices)]
    (results,) = (
        pt.jit(lambda x: dist.all_reduce(x) * x).compile(shards[0]).execute_sharded([shards], [*example.devices])
    )
    assert [(result.item(), result.device) for result in results] == [*zip([3, 6], example.devices, strict=True)]


def test_ranks_take_the_devices_in_turn(build, tmp_path):
    library = build(file="libpelton_example.so")
    status, output = launch(tmp_path, 3, "on_a_plugin", PROVIDER="example", PELTON_PLUGIN_PATH=str(library))
    assert status == 0, output
