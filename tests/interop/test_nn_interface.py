"""Signatures, initialization, clipping and the order of hooks, against PyTorch."""

import inspect

import numpy as np
import pytest
import torch

import pelton as pt
from interop.nn_oracle import assert_same, normal

# Deprecated.
LEFT_OUT = {"min_value", "max_value"}


def signature(function):
    is_plain_class = inspect.isclass(function) and getattr(function, "__signature__", None) is None
    parameters = inspect.signature(function.__init__ if is_plain_class else function).parameters
    return {name: parameter for name, parameter in parameters.items() if name != "self"}


def comparable_pairs():
    for ours, theirs in [
        (pt.nn, torch.nn),
        *((getattr(pt.nn, name), getattr(torch.nn, name)) for name in ("functional", "init", "utils")),
    ]:
        for name in ours.__all__:
            pair = getattr(ours, name), getattr(theirs, name)
            if inspect.isfunction(pair[1]) or inspect.isclass(pair[1]):
                yield pytest.param(*pair, id=name)
                if inspect.isclass(pair[1]) and name != "Identity" and hasattr(pair[1], "forward"):
                    yield pytest.param(pair[0].forward, pair[1].forward, id=f"{name}.forward")


def is_open(parameters):
    return any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters.values())


@pytest.mark.parametrize(
    ("ours", "theirs"), [pair for pair in comparable_pairs() if not is_open(signature(pair.values[1]))]
)
def test_names_defaults_and_positions(ours, theirs):
    ours, theirs = signature(ours), signature(theirs)
    assert [name for name in ours if name in theirs] == [name for name in theirs if name not in LEFT_OUT]
    for place, (name, parameter) in enumerate(ours.items()):
        expected = theirs[name].default
        assert getattr(parameter.default, "__name__", parameter.default) == getattr(expected, "__name__", expected)
        assert parameter.kind is parameter.KEYWORD_ONLY or list(theirs)[place] == name


def assert_same_distribution(actual, expected, what):
    """Kolmogorov and Smirnov's test, at a significance of about one in a million."""
    actual, expected = np.sort(actual.numpy(), axis=None), np.sort(expected.detach().numpy(), axis=None)
    points = np.concatenate([actual, expected])
    gap = np.abs(np.searchsorted(actual, points, "right") - np.searchsorted(expected, points, "right")).max()
    assert gap / actual.size <= 2.7 * np.sqrt(2 / actual.size), what
    assert (actual[0] == actual[-1]) == (expected[0] == expected[-1]), what


@pytest.fixture(autouse=True)
def seeded():
    pt.manual_seed(0)
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "build",
    [
        lambda nn: nn.Linear(30, 2000),
        lambda nn: nn.Embedding(3, 2000, padding_idx=1),
        lambda nn: nn.Conv2d(8, 2000, (3, 2), groups=2),
        lambda nn: nn.ConvTranspose1d(8, 2000, 3, groups=4),
        lambda nn: nn.BatchNorm1d(100),
        lambda nn: nn.RMSNorm(100),
        lambda nn: nn.PReLU(100, 0.5),
        lambda nn: nn.LSTM(10, 200, proj_size=20),
        lambda nn: nn.GRUCell(10, 100),
        lambda nn: nn.MultiheadAttention(128, 2, add_bias_kv=True),
        lambda nn: nn.MultiheadAttention(128, 2, kdim=20),
    ],
)
def test_layers_start_alike(build):
    ours = build(pt.nn).state_dict()
    for name, expected in build(torch.nn).state_dict().items():
        assert_same_distribution(ours[name], expected, name)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("uniform_", (-2, 5)),
        ("normal_", (1, 3)),
        ("trunc_normal_", ()),
        ("trunc_normal_", (1, 0.5, 1.5, 3)),
        ("xavier_uniform_", (2,)),
        ("xavier_normal_", (2,)),
        ("kaiming_uniform_", (0.5,)),
        ("kaiming_normal_", (0, "fan_out", "tanh")),
        ("orthogonal_", (2,)),
        ("sparse_", (0.3,)),
    ],
)
def test_random_initializers(name, args):
    shape = (100, 600) if name == "sparse_" else (100, 60, 10)
    assert_same_distribution(*(getattr(fw.nn.init, name)(fw.zeros(shape), *args) for fw in (pt, torch)), name)


@pytest.mark.parametrize(
    ("name", "shape", "args"),
    [
        ("constant_", (3,), (2.5,)),
        ("zeros_", (3,), ()),
        ("ones_", (3,), ()),
        ("eye_", (3, 5), ()),
        ("dirac_", (6, 2, 3, 4), (2,)),
        ("dirac_", (2, 3, 5), ()),
    ],
)
def test_fixed_initializers(name, shape, args):
    filled = (getattr(fw.nn.init, name)(fw.nn.Parameter(fw.full(shape, 7.0)), *args) for fw in (pt, torch))
    assert_same(*filled, "float32", name)


@pytest.mark.parametrize("args", [("conv2d",), ("tanh",), ("relu",), ("selu",), ("leaky_relu",), ("leaky_relu", 0.2)])
def test_gains(args):
    assert pt.nn.init.calculate_gain(*args) == pytest.approx(torch.nn.init.calculate_gain(*args))


@pytest.mark.parametrize(
    ("name", "args"),
    [*(("clip_grad_norm_", args) for args in [(1,), (100,), (1, 1), (1, 3), (1, "inf")]), ("clip_grad_value_", (0.5,))],
)
def test_clipping(name, args):
    gradients = [normal(3, 4), normal(5), None, normal()]

    def clip(fw):
        parameters = [fw.nn.Parameter(fw.zeros(np.shape(grad), dtype=fw.float64)) for grad in gradients]
        for parameter, grad in zip(parameters, gradients, strict=True):
            parameter.grad = None if grad is None else fw.asarray(np.array(grad))
        return [getattr(fw.nn.utils, name)(iter(parameters), *args), *(parameter.grad for parameter in parameters)]

    for pair in zip(clip(pt), clip(torch), strict=True):
        assert_same(*pair, "float64", name)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("input_needs_gradient", [True, False])
def test_hooks_see_the_same_things_in_the_same_order(input_needs_gradient):
    def observe(fw):
        class Pair(fw.nn.Module):
            def __init__(self):
                super().__init__()
                self.weight = fw.nn.Parameter(fw.full((2,), 3.0))

            def forward(self, x, factor, constant):
                return x * self.weight * factor, constant, x * x * self.weight

        def plain(value):
            return (
                [plain(item) for item in value]
                if isinstance(value, tuple)
                else getattr(value, "tolist", lambda: value)()
            )

        seen, module = [], Pair()
        for stage in ("forward_pre", "forward", "full_backward_pre", "full_backward"):
            for prepend in (False, True):
                register = getattr(module, f"register_{stage}_hook")
                register(lambda _, *args, tag=(stage, prepend): seen.append((tag, plain(args))), prepend=prepend)
        module.register_full_backward_pre_hook(lambda _, grads: (grads[0] * 2, None, grads[2]))
        x = fw.asarray([1.0, 2.0], requires_grad=input_needs_gradient)
        first, _, last = module(x, 2, fw.ones(1))
        (first + 5 * last).sum().backward()
        return seen, plain((x.grad, module.weight.grad))

    assert observe(pt) == observe(torch)
