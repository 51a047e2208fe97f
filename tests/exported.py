"""Functions and modules to export, with arguments of any size. What they compute eagerly is the reference."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

import pelton as pt
from pelton import nn
from pelton._utils import pytree
from pelton.nn import functional as F


def floats(*shape):
    return pt.asarray(np.random.default_rng(shape).standard_normal(shape, np.float32))


def integers(high, *shape):
    return pt.asarray(np.random.default_rng(shape).integers(0, high, shape))


@dataclass
class Subject:
    make: Callable
    # The arguments for two open sizes.
    arguments: Callable
    dynamic: dict
    sizes: list = field(default_factory=lambda: [(2, 9), (1, 16), (3, 7), (5, 40)])


def settled(module, *arguments):
    """In eval mode, with running statistics that are not the initial ones."""
    with pt.no_grad():
        module(*arguments)
    return module.eval()


def convolutional():
    layers = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU6(), nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        nn.Conv2d(8, 8, 3, 2, 1, groups=4, bias=False), nn.GroupNorm(2, 8), nn.SiLU(), nn.Dropout(),
        nn.ConvTranspose2d(8, 6, 3, 2, 1, 1), nn.BatchNorm2d(6, affine=False), nn.AvgPool2d(3, 2, 1),
        nn.Upsample(scale_factor=2, mode="bilinear"), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(24, 5),
    )  # fmt: skip
    return settled(layers, floats(4, 3, 12, 12) * 3)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(11, 16), nn.Parameter(pt.randn(64, 16))
        self.norm, self.mix, self.last = nn.LayerNorm(16), nn.Linear(16, 48), nn.RMSNorm(16)
        self.head = nn.Linear(16, 11, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, ids):
        batch, length = ids.shape
        x = self.tokens(ids) + self.places[:length]
        query, key, value = self.mix(self.norm(x)).reshape(batch, length, 3, 2, 8).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.head(self.last(x + F.gelu(mixed.swapaxes(1, 2).reshape(batch, length, 16))))


def padded_attention(x, lengths):
    """A length of 0 hides every key."""
    is_token = pt.arange(x.shape[1]) < lengths[:, None]
    return F.scaled_dot_product_attention(x, x, x, is_token[:, None, :])


def branching(x):
    return pt.cond(x.sum() > 0, lambda x: (x.exp(), x), lambda x: (x * x.shape[0], -x), x)


def halving(x):
    def step(state):
        steps, x = state
        return steps + 1, pt.cond(steps % 2 == 0, lambda: x / 2, lambda: x / 3)

    return pt.while_loop(lambda state: state[1].abs().sum() > 0.5, step, (pt.asarray(0), x))


def selecting(x):
    chosen = x[x > 0.3]
    return chosen.reshape(-1, 1) * pt.arange(chosen.shape[0]), chosen.shape[0]


def assigning(x):
    x = x.copy()
    x[:, 1:-1:2] = 7
    x[::-1, 2:4] += x[:, :2]
    return x, x[:, -3::-2], x[:, :-20:-1], x[:, 12:]


def gradient_of_a_loop():
    layer = nn.GRU(4, 3, batch_first=True)
    return pt.grad(lambda x: (layer(x)[0] ** 2).sum())


ROWS = {"x": {0: "batch", 1: "length"}}
SEQUENCES = {"input": {0: "batch", 1: "length"}}
SUBJECTS = {
    "convolutional": Subject(convolutional, lambda a, b: [floats(a, 3, b, b + 3)], {"input": {0: "n", 2: "h", 3: "w"}}),
    "language model": Subject(LanguageModel, lambda a, b: [integers(11, a, b)], {"ids": {0: "batch", 1: "length"}}),
    "transformer layer": Subject(
        lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(),
        lambda a, b: [floats(a, b, 8)],
        {"src": {0: "batch", 1: "length"}},
    ),
    "lstm": Subject(
        lambda: nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True), lambda a, b: [floats(a, b, 4)], SEQUENCES
    ),
    "padded attention": Subject(
        lambda: padded_attention,
        lambda a, b: [floats(a, b, 4), pt.arange(a) * 2],
        ROWS | {"lengths": {0: "batch"}},
    ),
    "resizing": Subject(
        lambda: lambda x: F.interpolate(x, (9, 16), mode="bilinear"),
        lambda a, b: [floats(a, 2, b, b)],
        {"x": {0: "batch", 2: "height", 3: "width"}},
    ),
    "cond": Subject(lambda: branching, lambda a, b: [floats(a, b) + (b % 2 - 0.5) * 4], ROWS),
    "while_loop": Subject(lambda: halving, lambda a, b: [floats(a, b) * (a - 1)], ROWS),
    "sizes from data": Subject(lambda: selecting, lambda a, b: [floats(a, b) * (a - 1)], ROWS),
    "slices": Subject(lambda: assigning, lambda a, b: [floats(a, b)], ROWS),
    "dynamic int": Subject(
        lambda: lambda x, at: (x[:, at : at + 2] + at, x[:, :at].sum()),
        lambda a, b: [floats(a, b), a],
        ROWS | {"at": "position"},
    ),
    "gradient of a loop": Subject(
        gradient_of_a_loop, lambda a, b: [floats(a, b, 4)], ROWS, sizes=[(2, 9), (3, 7), (5, 40)]
    ),
}


def feed(session, arguments):
    arrays = [np.asarray(leaf) for leaf in pytree.leaves(arguments)]
    return dict(zip((port.name for port in session.get_inputs()), arrays, strict=True))


def check_subject(subject, path, open_session):
    """One export gives the eager results at every size."""
    pt.manual_seed(0)
    function = subject.make()
    pt.onnx.export(function, tuple(subject.arguments(*subject.sizes[0])), path, subject.dynamic)
    session = open_session(path)
    for sizes in subject.sizes:
        arguments = subject.arguments(*sizes)
        expected = [np.asarray(leaf) for leaf in pytree.leaves(function(*arguments))]
        for actual, wanted in zip(session.run(None, feed(session, arguments)), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5, strict=True, err_msg=f"at {sizes}")
