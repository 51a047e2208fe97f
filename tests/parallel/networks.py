"""A small network, made anew for each side of a comparison with the run on one device."""

import pytest

import pelton as pt
from pelton import nn
from pelton.nn import functional as F
from twins import assert_same

every_count = pytest.mark.parametrize("count", [1, 2, 3, 4])


def network():
    pt.manual_seed(3)
    hidden = [nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Tanh()) for _ in range(2)]
    return nn.Sequential(nn.Sequential(nn.Linear(6, 16), nn.GELU()), *hidden, nn.Linear(16, 3))


def in_stages(model, count):
    layers = list(model)
    return [nn.Sequential(*layers[4 * at // count : 4 * (at + 1) // count]) for at in range(count)]


def grads(model):
    return [parameter.grad for parameter in model.parameters()]


def assert_as_on_one_device(loss, model, x, y):
    twin = network()
    expected = F.cross_entropy(twin(x), y)
    expected.backward()
    assert_same((loss, grads(model)), (expected, grads(twin)))
