"""A function under `functools.cache` gives a trace what it would give eager code."""

import functools

import numpy as np
import pytest

import pelton as pt


def test_a_cached_tensor_serves_every_trace_and_eager_code():
    @functools.cache
    def mask(size):
        return pt.tril(pt.ones((size, size)))

    masked = pt.jit(lambda x: (x * mask(x.shape[-1])).sum(), dynamic={"x": {-1: "size"}})
    assert [masked(pt.ones(shape)).item() for shape in ((2,), (3,), (2, 2), (2,))] == [3, 6, 3, 3]
    assert mask(2).tolist() == [[1, 0], [1, 1]] and masked.traces == 3


def test_cached_members_of_a_class():
    class Model(pt.nn.Module):
        @functools.lru_cache(1)  # noqa: B019
        def positions(self, count):
            return pt.arange(count)

        @staticmethod
        @functools.cache
        def one():
            return pt.ones(())

        @property
        @functools.cache  # noqa: B019
        def two(self):
            return pt.ones(()) * 2

        def forward(self, x):
            return x.sum() * self.positions(3).sum() * self.positions(4).sum() * self.one() * self.two

    compiled = pt.jit(Model())
    assert [compiled(pt.ones(size)).item() for size in (1, 1, 2)] == [36, 36, 72] and compiled.traces == 2


def test_cached_properties_of_a_module():
    class Model(pt.nn.Module):
        scale = functools.cached_property(lambda self: 3.0)
        table = functools.cached_property(lambda self: pt.arange(2.0))

        def forward(self, x):
            return x * self.scale * self.table

    model = Model()
    compiled = pt.jit(model)
    assert [call(pt.ones(2)).tolist() for call in (compiled, compiled, compiled, model)] == [[0, 3]] * 4
    assert compiled.traces <= 2


@pytest.mark.parametrize("make", [lambda k: {0: k}, lambda k: np.array([k]), lambda k: pt.asarray([k])])
def test_a_result_that_is_changed_or_made_anew(make):
    cached, k = functools.cache(lambda: make(k)), 1.0
    compiled, one = pt.jit(lambda x: x * cached()[0]), pt.ones(())
    assert compiled(one).item() == 1
    cached()[0], k = 2.0, 3.0
    assert compiled(one).item() == 2
    cached.cache_clear()
    assert compiled(one).item() == 3
