"""What nn does with bad input, and at the edges where it has a rule of its own."""

import math

import numpy as np
import pytest

import pelton as pt
from pelton import nn

F = nn.functional


def ones(*shape):
    return pt.ones(shape)


class Hasty(nn.Module):
    def __init__(self):
        self.layer = nn.ReLU()


def backward_through(hook):
    layer = nn.Tanh()
    layer.register_full_backward_hook(hook)
    layer(pt.ones((), requires_grad=True)).backward()


# fmt: off
MISTAKES = [
    (Hasty, RuntimeError, r"Hasty: call super\(\).__init__\(\) before assigning the module 'layer'"),
    (lambda: nn.Module()(1), NotImplementedError, "defines no forward method"),
    (lambda: setattr(nn.Linear(1, 1), "weight", ones(1, 1)), TypeError, "assign a Parameter or None, not Tensor"),
    (lambda: nn.Module().register_buffer("a.b", None), ValueError, "contain a dot"),
    (lambda: nn.ModuleDict({"keys": nn.ReLU()}), ValueError, "already has an attribute 'keys'"),
    (lambda: nn.Sequential([nn.ReLU()]), TypeError, "Sequential holds modules, not list"),
    (lambda: nn.ModuleList(nn.ReLU()), TypeError, "takes a list of modules"),
    (lambda: nn.ReLU().to(pt.int32), TypeError, "must be a floating-point one"),
    (lambda: nn.ReLU().autocast(pt.int32), (TypeError, ValueError), "autocast"),
    (lambda: nn.ReLU().register_forward_hook(None), TypeError, "must be callable"),
    (lambda: backward_through(lambda *_: ()), RuntimeError, "hook of Tanh must return None or a tuple of 1"),
    (lambda: nn.Linear(3, 2)(ones(5, 4)), ValueError, r"linear.*\(5, 4\)"),
    (lambda: nn.Embedding(3, 2)(pt.asarray([-1])), IndexError, "-1"),
    (lambda: nn.Embedding(3, 2)(pt.asarray([3])), IndexError, "3"),
    (lambda: nn.Embedding(3, 2)(ones(1)), TypeError, "embedding.*integers"),
    (lambda: nn.Embedding(3, 2, 3), IndexError, "padding_idx 3"),
    (lambda: F.one_hot(pt.asarray([3]), 3), IndexError, "3"),
    (lambda: nn.Conv2d(3, 4, 3, groups=2), ValueError, "groups=2 must divide in_channels=3"),
    (lambda: nn.Conv2d(3, 4, (3, 3, 3)), ValueError, "kernel_size must be an integer or 2 of them"),
    (lambda: nn.Conv2d(3, 4, 2.5), TypeError, "kernel_size must be an integer"),
    (lambda: nn.Conv2d(3, 4, 3, 2, "same"), ValueError, "needs a stride of 1"),
    (lambda: nn.Conv2d(3, 4, 3)(ones(8, 8)), ValueError, r"\(channels, height, width\), but has shape \(8, 8\)"),
    (lambda: nn.Conv2d(3, 4, 3)(ones(1, 2, 8, 8)), ValueError, r"conv.*\(1, 2, 8, 8\)"),
    (lambda: nn.Conv2d(3, 4, 3)(ones(1, 3, 2, 2)), ValueError, "conv"),
    (lambda: nn.Conv1d(3, 4, 3, 0)(ones(1, 3, 8)), ValueError, "stride"),
    (lambda: nn.Conv1d(3, 4, 3, 1, -1)(ones(1, 3, 8)), ValueError, "padding"),
    (lambda: nn.ConvTranspose1d(1, 1, 3, 2)(ones(1, 4), [11]), ValueError, r"from \(9,\) to \(10,\), not \(11,\)"),
    (lambda: F.max_pool2d(ones(1, 4, 4), 2, padding=2), ValueError, "half of the kernel_size"),
    (lambda: F.adaptive_avg_pool1d(ones(1, 0), 2), ValueError, "cannot be pooled"),
    (lambda: F.interpolate(ones(1, 1, 4)), ValueError, "give either size"),
    (lambda: F.interpolate(ones(1, 1, 4), 2, mode="bilinear"), ValueError, r"2 spatial axes, not shape \(1, 1, 4\)"),
    (lambda: F.interpolate(ones(1, 1, 4), scale_factor=0.1), ValueError, r"\(4,\) would become \(0,\)"),
    (lambda: F.pad(ones(3), (3, 0), "reflect"), ValueError, "too much for the axis of size 3"),
    (lambda: F.pad(ones(3), (1,)), ValueError, "two amounts"),
    (lambda: nn.BatchNorm1d(3)(ones(1, 3)), ValueError, "one value for each channel"),
    (lambda: nn.BatchNorm1d(1).eval()(ones(2, 3)), ValueError, r"running_mean must have shape \(3,\), not \(1,\)"),
    (lambda: nn.BatchNorm2d(3)(ones(2, 3)), ValueError, "must have 4 axes"),
    (lambda: nn.LayerNorm(3)(ones(3, 2)), ValueError, r"\(3, 2\) must end in normalized_shape, \(3,\)"),
    (lambda: nn.Dropout(1.5), ValueError, "p must be between 0 and 1, not 1.5"),
    (lambda: F.gelu(ones(3), "fast"), ValueError, "one of 'none', 'tanh', not 'fast'"),
    (lambda: F.glu(ones(3)), ValueError, "even size"),
    (lambda: F.normalize(ones(3)), IndexError, "normalize: axis 1 is out of range"),
    (lambda: F.cross_entropy(ones(2, 3), pt.asarray([0])), ValueError, r"target must have shape \(2,\), not \(1,\)"),
    (lambda: F.cross_entropy(ones(2, 3), ones(2)), TypeError, r"use target.long\(\)"),
    (lambda: F.cross_entropy(ones(1, 3), pt.asarray([3])), IndexError, "3"),
    (lambda: F.cross_entropy(ones(1, 3), pt.asarray([-1])), IndexError, "-1"),
    (lambda: F.nll_loss(ones(1, 3), pt.asarray([-1])), IndexError, "-1"),
    (lambda: F.mse_loss(ones(1), ones(1), reduction="avg"), ValueError, "reduction must be one of"),
    (lambda: F.binary_cross_entropy_with_logits(ones(2, 1), ones(2)), ValueError, r"must have shape \(2, 1\)"),
    (lambda: nn.MultiheadAttention(6, 4), ValueError, "num_heads=4 must divide embed_dim=6"),
    (lambda: nn.MultiheadAttention(2, 1)(ones(3, 2), ones(4, 2), ones(5, 2)), ValueError, r"\(4, 2\) and \(5, 2\)"),
    (lambda: nn.LSTM(2, 3)(ones(4, 5, 2), ones(1, 5, 3)), TypeError, r"a pair of tensors \(h, c\)"),
    (lambda: nn.GRU(2, 3)(ones(4, 5, 2), ones(1, 1, 3)), ValueError, r"state must have shape \(1, 5, 3\)"),
    (lambda: nn.GRU(2, 3)(ones(0, 5, 2)), ValueError, "has no steps"),
    (lambda: nn.init.xavier_normal_(ones(3)), ValueError, "at least 2 axes"),
]
# fmt: on


@pytest.mark.parametrize(("mistake", "kind", "message"), MISTAKES)
def test_a_mistake_is_named(mistake, kind, message):
    with pytest.raises(kind, match=message) as caught:
        mistake().numpy()
    assert isinstance(caught.value, pt.Error)


def test_indices_and_labels_may_be_numpy_arrays():
    identity, labels = pt.eye(3), np.array([2, 0, 2])
    assert F.embedding(labels, identity).tolist() == F.one_hot(labels).tolist() == np.eye(3)[labels].tolist()
    assert F.nll_loss(identity, labels, reduction="none").tolist() == [0, 0, -1]
    assert F.cross_entropy(ones(3, 3), labels).item() == pytest.approx(math.log(3))


def test_softmax_without_an_axis_warns():
    with pytest.warns(UserWarning, match="guessed dim=1"):
        assert F.softmax(ones(1, 2)).tolist() == [[0.5, 0.5]]


def test_a_broadcast_target_warns():
    with pytest.warns(UserWarning, match=r"broadcast to \(3, 3\)"):
        F.mse_loss(ones(3, 1), ones(3))


def test_clipping_can_refuse_a_nonfinite_norm():
    weight = nn.Parameter(ones(2))
    weight.grad = pt.asarray([1.0, math.inf])
    with pytest.raises(RuntimeError, match="the norm of the gradients is inf"):
        nn.utils.clip_grad_norm_(weight, 1.0, error_if_nonfinite=True)
    assert weight.grad.tolist() == [1, math.inf]


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("weight", [None, [1.0, 2.0, 3.0]])
def test_cross_entropy_with_every_label_ignored(smoothing, weight):
    logits = pt.ones((2, 3), requires_grad=True)
    loss = F.cross_entropy(logits, pt.asarray([-100, -100]), weight and pt.asarray(weight), label_smoothing=smoothing)
    loss.backward()
    assert math.isnan(loss.item())
    assert logits.grad.tolist() == [[0, 0, 0]] * 2


@pytest.mark.parametrize("need_weights", [False, True])
def test_a_query_that_may_look_nowhere_gives_zeros(need_weights):
    layer, x = nn.MultiheadAttention(4, 2, bias=False), pt.randn((2, 4)).requires_grad_()
    y, _ = layer(x, x, x, attn_mask=pt.asarray([[True, True], [False, True]]), need_weights=need_weights)
    y.sum().backward()
    assert y[0].tolist() == [0] * 4
    assert all(pt.isfinite(tensor.grad).all() for tensor in (x, *layer.parameters()))


def test_an_empty_batch_leaves_the_running_statistics():
    norm = nn.BatchNorm1d(2)
    assert norm(ones(0, 2)).shape == (0, 2)
    assert (norm.running_mean.tolist(), norm.running_var.tolist()) == ([0, 0], [1, 1])


@pytest.mark.parametrize("bad", [-0.5, 1.5, math.nan])
@pytest.mark.parametrize("role", ["input", "target"])
def test_binary_cross_entropy_of_what_is_no_probability_fails_late_and_spares_the_weights(role, bad):
    weight = nn.Parameter(ones(2))
    values = {"input": [0.5, 0.5], "target": [0.0, 1.0], role: [0.5, bad]}
    loss = F.binary_cross_entropy(weight * values["input"], pt.asarray(values["target"]))
    loss.backward()
    pt.optim.SGD([weight], lr=1).step()
    with pytest.raises(pt.errors.InvalidValueError, match=f"the {role} must be from 0 to 1.*test_module_errors.py"):
        loss.item()
    assert weight.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("input", "weight", "bias"),
    [((2, 3), (3,), None), ((3,), (3,), ()), ((5, 2, 3), (3,), (1,)), ((2, 3), (4, 3), ()), ((2, 3), (4, 3), (2, 4))],
)
def test_linear_takes_a_vector_as_the_weight_and_broadcasts_the_bias(input, weight, bias):
    x, w, b = (np.random.default_rng(0).normal(size=shape) for shape in (input, weight, bias or ()))
    result = F.linear(pt.asarray(x), pt.asarray(w), None if bias is None else pt.asarray(b))
    np.testing.assert_allclose(result.numpy(), x @ w.T + (0 if bias is None else b), rtol=1e-12, strict=True)
    with pytest.raises(pt.errors.InvalidValueError, match="the bias"):
        F.linear(pt.asarray(x), pt.asarray(w), ones(7))


@pytest.mark.parametrize("factor", [1, 2])
def test_an_upsampled_tensor_can_be_changed_in_place(factor):
    x = pt.asarray([[[-1.0, 2.0]]])
    y = nn.Sequential(nn.Upsample(scale_factor=factor), nn.ReLU(inplace=True))(x)
    assert (x.tolist(), y.tolist()) == ([[[-1, 2]]], [[[0] * factor + [2] * factor]])
