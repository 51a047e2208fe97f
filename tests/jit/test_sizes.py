"""One trace serves every size of a dynamic dimension, and sizes may depend on data."""

import math

import pytest

import pelton as pt
from pelton import nn
from pelton._utils import pytree
from pelton.nn import functional as F
from twins import Learner, assert_same, batch


def test_a_training_step_takes_any_batch():
    eager, twin = Learner(), Learner()
    compiled = pt.jit(twin.step, dynamic={"x": {0: "batch"}, "y": {0: "batch"}})
    for rows in (8, 3, 33, 5):
        assert_same(compiled(*batch(rows, rows)), eager.step(*batch(rows, rows)))
    assert_same(twin.state(), eager.state())
    assert compiled.traces == 1


def built(make, call=lambda module, x: module(x)):
    module = make()
    return lambda x: call(module, x)


# Each takes (batch, length, 8).
FUNCTIONS = {
    "reshape": lambda x: x.reshape(x.shape[0] * x.shape[1], 2, -1).flatten(1),
    "view": lambda x: x.view(x.size(0), -1, 2, 4).permute(0, 2, 1, 3).contiguous().view(-1, 4),
    "mean": lambda x: (x.mean(axis=1), x.mean(), x.sum() / x.size(1), x.sum() / x.numel()),
    "var": lambda x: (pt.var(x, axis=1), pt.std(x, correction=1)),
    "scale": lambda x: x * x.shape[1] ** -0.5 + 1 / x.shape[0],
    "arange": lambda x: x + pt.arange(x.shape[1])[:, None] + pt.arange(2, 2 + x.shape[1], dtype=pt.float32)[:, None],
    "creation": lambda x: (
        pt.zeros(x.shape),
        pt.ones_like(x),
        pt.full((x.shape[0], 2), x.shape[1]),
        x.new_zeros(x.shape[:2]),
    ),
    "shape as a tensor": lambda x: pt.asarray(x.shape[1]) + pt.asarray(x.shape),
    "triangle": lambda x: pt.tril(pt.ones((x.shape[1], x.shape[1]))) @ x + pt.eye(x.shape[1]) @ x,
    "linspace": lambda x: pt.linspace(0, 1, x.shape[1]),
    "slices": lambda x: (x[:, 1:], x[:, :-1], x[:, -1], x[:, ::2], x[:, : x.shape[1] // 2], x[::-1], x[:, -3:]),
    "concat": lambda x: (pt.concat([x, x[:, :1]], axis=1), pt.stack([x, x]), pt.roll(x, 1, axis=1), pt.flip(x, axis=1)),
    "split": lambda x: (x.chunk(2, dim=-1), x.split(4, dim=2), pt.unstack(x, axis=2)),
    "repeat": lambda x: (pt.tile(x, (1, 2, 1)), pt.repeat(x, 2, axis=1), x[:, :1].expand(-1, x.shape[1], -1)),
    "squeeze": lambda x: x.unsqueeze(1).squeeze(1),
    "pad": lambda x: (pt.pad(x, ((0, 0), (1, 2), (0, 0))), F.pad(x, (0, 0, 1, 0))),
    "scans": lambda x: (pt.cumulative_sum(x, axis=1), pt.sort(x, axis=1), pt.argmax(x, axis=1), pt.diff(x, axis=1)),
    "topk": lambda x: (pt.topk(x, 2), pt.topk(x, 1, dim=1)),
    "einsum": lambda x: pt.einsum("bik,bjk->bij", x, x),
    "softmax": lambda x: (F.softmax(x, dim=1), F.log_softmax(x, dim=1), F.normalize(x, dim=1)),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "losses": lambda x: (F.mse_loss(x, x * 2), F.cross_entropy(x.reshape(-1, 8), x.argmax(axis=2).reshape(-1))),
    "random": lambda x: (pt.randn(x.shape), pt.rand(x.shape[0]), F.dropout(x, 0.5), pt.randperm(x.shape[1])),
    "multihead": built(lambda: nn.MultiheadAttention(8, 2, batch_first=True), lambda module, x: module(x, x, x)),
    "encoder": built(lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)),
    "norms": built(lambda: nn.Sequential(nn.BatchNorm1d(8), nn.GroupNorm(2, 8)), lambda module, x: module(x.mT)),
    "conv": built(lambda: nn.Conv1d(8, 4, 3, 2, 1), lambda module, x: module(x.mT)),
    "conv transpose": built(lambda: nn.ConvTranspose1d(8, 4, 3, 2), lambda module, x: module(x.mT)),
    "pools": lambda x: (F.max_pool1d(x.mT, 2), F.avg_pool1d(x.mT, 2), F.adaptive_avg_pool1d(x.mT, 1)),
    "interpolate": lambda x: F.interpolate(x.mT, scale_factor=2),
    "resize": lambda x: (
        F.interpolate(x.mT, scale_factor=1.5, mode="linear"),
        F.interpolate(x.mT, size=x.shape[1] + 3),
    ),
    "adaptive pools": lambda x: (F.adaptive_avg_pool1d(x.mT, 3), F.adaptive_max_pool1d(x.mT, 2)),
    "pad to a multiple": lambda x: F.pad(x, (0, 0, 0, -x.shape[1] % 4)),
    "counts": lambda x: (pt.repeat(x, x.shape[1], axis=0), pt.topk(x, x.shape[1] // 2, dim=1), x.chunk(2, dim=1)),
    "projected lstm": built(lambda: nn.LSTM(8, 4, batch_first=True, proj_size=3, bias=False)),
    "rnn": built(lambda: nn.RNN(8, 4)),
    "lstm": built(lambda: nn.LSTM(8, 4, 2, batch_first=True, bidirectional=True)),
    "gru": built(lambda: nn.GRU(8, 4, batch_first=True)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_library_keeps_sizes_open(name):
    def with_gradient(x):
        x = x.detach().clone().requires_grad_()
        results = pytree.leaves(FUNCTIONS[name](x))
        tracked = [(result * result).sum() for result in results if result.requires_grad]
        return results, tracked and pt.autograd.grad(sum(tracked), x)

    compiled = pt.jit(with_gradient, dynamic={"x": {0: "batch", 1: "length"}})
    for shape in ((2, 5, 8), (3, 4, 8), (1, 17, 8), (6, 6, 8)):
        x, stream = pt.randn(shape), pt.get_rng_state()
        expected = with_gradient(x)
        pt.set_rng_state(stream)
        assert_same(compiled(x), expected, 1e-4)
    assert compiled.traces == 1, compiled.explain()


@pytest.mark.parametrize("lowered", [False, True], ids=["float32", "autocast"])
@pytest.mark.parametrize("layer", [nn.RNN, nn.LSTM, nn.GRU])
def test_a_recurrent_layer_trains_at_any_length(layer, lowered):
    def results(call, x):
        module.zero_grad()
        with pt.autocast(enabled=lowered):
            output, state = call(x)
        (output.float() ** 2).sum().backward()
        return output, state, [parameter.grad for parameter in module.parameters()]

    module = layer(4, 6, 2, bidirectional=True)
    compiled = pt.jit(module, dynamic={"input": {0: "length", 1: "batch"}})
    for shape in ((5, 2, 4), (1, 3, 4), (9, 1, 4)):
        x = pt.randn(shape)
        assert_same(results(compiled, x), results(module, x), 0.1 if lowered else 1e-5)
    assert compiled.traces == 1


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_has_second_derivatives_at_any_length(layer):
    def penalty_gradients(x):
        slopes = pt.grad(lambda x: sum((y * y).sum() for y in pytree.leaves(module(x))))(x)
        return pt.autograd.grad((slopes * slopes).sum(), [*module.parameters()])

    module = layer(4, 6, bidirectional=True)
    compiled = pt.jit(penalty_gradients, dynamic={"x": {0: "length"}})
    for length in (5, 1):
        x = pt.randn((length, 2, 4))
        assert_same(compiled(x), penalty_gradients(x), 1e-4)
    assert compiled.traces == 1


@pytest.mark.parametrize("first", [0, 1, 4])
def test_the_example_may_have_any_size(first):
    compiled = pt.jit(lambda x: (x * 2 + x.sum(axis=0)).T @ x, dynamic={"x": {0: "n"}})
    for rows in (first, 0, 1, 7):
        x = pt.randn((rows, 3))
        assert_same(compiled(x), (x * 2 + x.sum(axis=0)).T @ x)
    assert compiled.traces == 1


def test_a_branch_on_a_size_is_guarded():
    compiled = pt.jit(lambda x: x.sum() if x.shape[0] > 4 else -x.sum(), dynamic={"x": {0: "n"}})
    assert [compiled(pt.ones(n)).item() for n in (2, 3, 5, 9, 4)] == [-2, -3, 5, 9, -4]
    assert compiled.traces == 2


def test_a_size_that_python_reads_is_frozen():
    compiled = pt.jit(lambda x: x.sum() * math.sqrt(x.shape[0]) + len(x), dynamic={"x": {0: "n"}})
    assert [compiled(pt.ones(n)).item() for n in (4, 9)] == [12, 36]


def test_a_size_can_be_returned():
    assert pt.jit(lambda x: x.shape[0] * 2, dynamic={"x": {0: "n"}})(pt.ones(4)) == 8


def test_a_dynamic_int_bounds_slices():
    cache = pt.zeros(10)

    @pt.jit(dynamic={"position": "p"})
    def write(value, position):
        cache[position] = value
        return cache[: position + 1].sum() + position

    assert [write(pt.asarray(2.0), at).item() for at in range(10)] == [2 * (at + 1) + at for at in range(10)]
    assert write.traces == 1
    with pytest.raises(IndexError):
        write(pt.asarray(2.0), 10).item()


def test_one_name_is_one_size():
    compiled = pt.jit(lambda a, b: a + b, dynamic={"a": {0: "n"}, "b": {0: "n"}})
    compiled(pt.ones(2), pt.ones(2))
    with pytest.raises(ValueError, match=r"3.*4"):
        compiled(pt.ones(3), pt.ones(4))


def test_two_names_may_broadcast_or_agree():
    compiled = pt.jit(lambda a, b: a + b, dynamic={"a": {0: "m"}, "b": {0: "n"}})
    for m, n in ((2, 2), (5, 5), (1, 3), (3, 1)):
        assert compiled(pt.ones(m), pt.ones(n)).tolist() == [2] * max(m, n)
    with pytest.raises(ValueError, match=r"3.*4"):
        compiled(pt.ones(3), pt.ones(4)).tolist()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 0],
        lambda x: (x[x > 0] ** 2).mean(),
        lambda x: pt.nonzero(x > 0),
        lambda x: pt.unique_values(pt.round(x)),
        lambda x: pt.repeat(x, (x > 0).astype(pt.int64) * 2),
        lambda x: (pt.any(x[x > 0] > 1), pt.logsumexp(x[x > 0]), pt.var(x[x > 0]), pt.topk(x[x < 9], 2)),
        lambda x: pt.stack([x[x > 0], (x * 2)[x > 0]]),
        lambda x: F.cross_entropy(pt.stack([x, -x], 1)[x > 0], (x > 1).long()[x > 0]),
        lambda x: F.mse_loss(x[x > 0], pt.sin(x)[x > 0]),
        pt.grad(lambda x: (x[x > 0] ** 2).sum()),
    ],
)
def test_a_size_can_depend_on_data(function):
    compiled = pt.jit(function)
    for x in (*pt.randn((3, 12)), -pt.ones(12)):
        assert_same(compiled(x), function(x))
    assert compiled.traces == 1


@pytest.mark.parametrize(
    "function", [lambda x: pt.stack([x[x > 1], x[x > 2], x[x > 0]]), lambda x: pt.topk(x[x > 2], 2).values]
)
def test_a_size_that_depends_on_data_is_checked_by_the_run(function):
    with pytest.raises(ValueError, match="reshape"):
        pt.jit(function)(pt.arange(4)).tolist()


def test_the_tape_follows_dynamic_and_measured_sizes():
    compiled = pt.jit(lambda x: x[x > 0] ** 2, dynamic={"x": {0: "n"}})
    for n in (5, 9):
        x = pt.randn(n).requires_grad_()
        compiled(x).sum().backward()
        assert_same(x.grad, pt.where(x > 0, 2 * x, 0))
    assert compiled.traces == 1


@pytest.mark.parametrize(
    ("dynamic", "message"),
    [({"z": {0: "n"}}, "parameters are: x"), ({"x": {3: "n"}}, "axis 3"), ({"x": "n"}, "is a tensor"), ([0], "dict")],
)
def test_bad_declarations(dynamic, message):
    with pytest.raises(pt.Error, match=message):
        pt.jit(lambda x: x, dynamic=dynamic)(pt.ones(2))


def windowed_stages(x):
    """Each stage pads to a multiple of a window and halves, which multiplies the length of the size's formula."""
    for _ in range(5):
        n = x.shape[0]
        x = F.pad(x, (0, (7 - n % 7) % 7)).reshape(-1, 7).softmax(-1).reshape(-1)[:n]
        x = F.pad(x, (0, n % 2))[::2]
    return x


def test_a_size_whose_formula_grows_too_long_becomes_fixed():
    compiled = pt.jit(windowed_stages, dynamic={"x": {0: "n"}})
    for n in (256, 100, 256):
        x = pt.randn(n)
        assert_same(compiled(x), windowed_stages(x))
    assert compiled.traces == 2


def test_such_a_size_cannot_become_fixed_if_it_depends_on_data():
    def function(x):
        n = x[x > 0].shape[0]
        for _ in range(9):
            n = n // 3 + n // 5
        return pt.ones(n)

    with pytest.raises(NotImplementedError, match="too long to follow"):
        pt.jit(function)(pt.ones(4))
