"""Layers with float32 weights on bfloat16 activations, and autocast by module."""

import numpy as np
import pytest

import pelton as pt
from pelton import nn

F = nn.functional


class Probe(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        self.seen = x.dtype, y.dtype
        return y


def test_a_module_under_autocast_gives_float32_to_its_caller():
    model = nn.Sequential(Probe(4, 4).autocast(), Probe(4, 4))
    model(pt.ones(4)).sum().backward()
    assert [layer.seen for layer in model] == [(pt.float32, pt.bfloat16), (pt.float32, pt.float32)]
    assert {tensor.dtype for p in model.parameters() for tensor in (p, p.grad)} == {pt.float32}


def test_a_module_can_opt_out_of_autocast_and_back_in():
    model = nn.Sequential(Probe(4, 4).autocast(), Probe(4, 4).autocast(enabled=False), Probe(4, 4))
    with pt.autocast():
        assert model(pt.ones(4)).dtype == pt.bfloat16
        assert [layer.seen for layer in model] == [
            (pt.float32, pt.bfloat16),
            (pt.float32,) * 2,
            (pt.float32, pt.bfloat16),
        ]
        model[1].autocast(None)
        model(pt.ones(4))
        assert model[1].seen == (pt.bfloat16, pt.bfloat16)


def test_all_results_of_a_module_are_widened():
    x = pt.ones((2, 4))
    assert [y.dtype for y in nn.MultiheadAttention(4, 2).autocast()(x, x, x)] == [pt.float32, pt.float32]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("name", "args", "dtype"),
    [
        *((name, (8,), pt.bfloat16) for name in ("BatchNorm1d", "LayerNorm", "RMSNorm", "PReLU", "InstanceNorm1d")),
        *((name, (8, 8), pt.bfloat16) for name in ("Linear", "RNN")),
        *((name, (8, 8), pt.float32) for name in ("LSTM", "GRU")),
        *((name, (8, 4, 3), pt.bfloat16) for name in ("Conv1d", "ConvTranspose1d")),
        *((name, (3,), pt.bfloat16) for name in ("MaxPool1d", "AvgPool1d", "AdaptiveAvgPool1d", "AdaptiveMaxPool1d")),
        *((name, (), pt.bfloat16) for name in ("GELU", "Mish", "SELU", "Softplus", "Hardswish", "GLU")),
        ("GroupNorm", (2, 8), pt.bfloat16),
        ("Softmax", (1,), pt.bfloat16),
        ("Upsample", (13, None, "linear"), pt.bfloat16),
        ("TransformerEncoderLayer", (8, 2, 16, 0.0, "gelu"), pt.bfloat16),
    ],
)
def test_layers_on_bfloat16_stay_near_float32(name, args, dtype, training):
    pt.manual_seed(0)
    layer, x = getattr(nn, name)(*args).train(training), pt.randn((4, 8, 8)).to(pt.bfloat16)

    def run(x):
        layer.zero_grad()
        y = layer(x.requires_grad_())
        y = y[0] if isinstance(y, tuple) else y
        y.backward(pt.cos(pt.arange(y.numel(), dtype=pt.float32)).reshape(y.shape).to(y.dtype))
        return y, x.grad, *(p.grad for p in layer.parameters())

    expected = run(x.float())
    with pt.autocast():
        actual = run(x)
    assert [tensor.dtype for tensor in actual] == [dtype, pt.bfloat16] + [pt.float32] * (len(actual) - 2)
    for low, full in zip(actual, expected, strict=True):
        assert np.linalg.norm(low.numpy() - full.numpy()) <= 0.05 * max(np.linalg.norm(full.numpy()), 1)


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, y: F.cross_entropy(x, y.argmax(1)),
        lambda x, y: F.cross_entropy(x, y.argmax(1), label_smoothing=0.1),
        lambda x, y: F.nll_loss(x, y.argmax(1)),
        lambda x, y: F.triplet_margin_loss(x, y, -y, 3.0),
        lambda x, y: F.cosine_embedding_loss(x, y, pt.ones(6)),
        lambda x, y: F.margin_ranking_loss(x, y, -y),
        *(F.cross_entropy, F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.kl_div),
        *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits),
    ],
)
def test_losses_are_float32_under_autocast(loss):
    x, y = (pt.rand((6, 5)).to(pt.bfloat16) for _ in range(2))
    with pt.autocast():
        actual = loss(x, y)
    assert actual.dtype == pt.float32
    assert actual.item() == pytest.approx(loss(x.float(), y.float()).item(), rel=1e-6)


def test_a_float16_mean_over_many_labels_does_not_overflow():
    loss = F.cross_entropy(pt.zeros((70_000, 3), dtype=pt.float16), pt.zeros(70_000, dtype=pt.int64))
    assert (loss.dtype, loss.item()) == (pt.float16, pytest.approx(np.log(3), rel=1e-3))
