"""The training workloads, written once in the subset of Python that PyTorch and Pelton share."""

import math
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np


class Transformer(NamedTuple):
    words: int
    width: int
    heads: int
    layers: int
    tokens: tuple[int, int]
    # Those of a classifier, whose tokens all see each other. A model without any predicts the next token.
    classes: int = 0


TRANSFORMERS = {
    "gpt": Transformer(65, 128, 4, 4, (12, 64)),
    "gpt-large": Transformer(50257, 768, 12, 12, (8, 512)),
    # MiniLM's sizes.
    "finetune": Transformer(30522, 384, 12, 6, (8, 64), classes=4),
}


def batch(name: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Inputs and integer targets of one step."""
    rng = np.random.default_rng(seed)
    if sizes := TRANSFORMERS.get(name):
        x = rng.integers(0, sizes.words, sizes.tokens)
        return x, rng.integers(0, sizes.classes, len(x)) if sizes.classes else rng.integers(0, sizes.words, x.shape)
    shape = {"mlp": (64, 784), "cnn": (32, 3, 32, 32), "cnn-large": (64, 3, 64, 64), "rnn": (16, 32, 64)}[name]
    return rng.standard_normal(shape, dtype=np.float32), rng.integers(0, 10, shape[0])


def initial_weight(key: str, shape: tuple[int, ...]) -> np.ndarray:
    """The same starting value for every engine, from the parameter's name and shape."""
    if len(shape) == 1:
        return np.full(shape, 1.0 if key.endswith("weight") else 0.0, np.float32)
    rng = np.random.default_rng(list(key.encode()))
    return rng.standard_normal(shape, dtype=np.float32) / np.float32(math.sqrt(math.prod(shape[1:])))


def initial_weights(model: Any, fw: ModuleType) -> dict[str, Any]:
    return {key: fw.asarray(initial_weight(key, tuple(weight.shape))) for key, weight in model.named_parameters()}


def build(name: str, fw: ModuleType) -> Any:
    """The model, whose forward(x, y) is the loss. `fw` is the module torch or pelton."""
    nn, F = fw.nn, fw.nn.functional

    class Mlp(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.a, self.b, self.c = nn.Linear(784, 256), nn.Linear(256, 256), nn.Linear(256, 10)

        def forward(self, x: Any, y: Any) -> Any:
            return F.cross_entropy(self.c(F.relu(self.b(F.relu(self.a(x))))), y)

    class Residual(nn.Module):
        def __init__(self, wide_in: int, wide: int, stride: int) -> None:
            super().__init__()
            self.c1, self.n1 = nn.Conv2d(wide_in, wide, 3, stride, 1, bias=False), nn.BatchNorm2d(wide)
            self.c2, self.n2 = nn.Conv2d(wide, wide, 3, 1, 1, bias=False), nn.BatchNorm2d(wide)
            self.skip = nn.Conv2d(wide_in, wide, 1, stride, bias=False) if stride > 1 else nn.Identity()

        def forward(self, x: Any) -> Any:
            return F.relu(self.n2(self.c2(F.relu(self.n1(self.c1(x))))) + self.skip(x))

    class Cnn(nn.Module):
        def __init__(self, c: int = 16) -> None:
            super().__init__()
            self.stem, self.norm = nn.Conv2d(3, c, 3, 1, 1, bias=False), nn.BatchNorm2d(c)
            self.blocks = nn.Sequential(Residual(c, c, 1), Residual(c, 2 * c, 2), Residual(2 * c, 4 * c, 2))
            self.head = nn.Linear(4 * c, 10)

        def forward(self, x: Any, y: Any) -> Any:
            x = self.blocks(F.relu(self.norm(self.stem(x))))
            return F.cross_entropy(self.head(x.mean(axis=(2, 3))), y)

    class Block(nn.Module):
        def __init__(self, sizes: Transformer) -> None:
            super().__init__()
            c, self.heads, self.is_causal = sizes.width, sizes.heads, not sizes.classes
            self.n1, self.qkv, self.out = nn.LayerNorm(c), nn.Linear(c, 3 * c), nn.Linear(c, c)
            self.n2, self.up, self.down = nn.LayerNorm(c), nn.Linear(c, 4 * c), nn.Linear(4 * c, c)

        def forward(self, x: Any) -> Any:
            b, t, c = x.shape
            qkv = self.qkv(self.n1(x)).reshape(b, t, 3, self.heads, c // self.heads)
            q, k, v = (qkv[:, :, i].swapaxes(1, 2) for i in range(3))
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal)
            x = x + self.out(mixed.swapaxes(1, 2).reshape(b, t, c))
            return x + self.down(F.gelu(self.up(self.n2(x)), approximate="tanh"))

    class Gpt(nn.Module):
        def __init__(self, sizes: Transformer) -> None:
            super().__init__()
            self.token, self.place = nn.Embedding(sizes.words, sizes.width), nn.Embedding(sizes.tokens[1], sizes.width)
            self.blocks = nn.Sequential(*(Block(sizes) for _ in range(sizes.layers)))
            self.norm, self.head = nn.LayerNorm(sizes.width), nn.Linear(sizes.width, sizes.classes or sizes.words)

        def forward(self, x: Any, y: Any) -> Any:
            hidden = self.norm(self.blocks(self.token(x) + self.place.weight))
            logits = self.head(hidden.mean(axis=1) if y.ndim == 1 else hidden)
            return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), y.reshape(-1))

    class Rnn(nn.Module):
        """An LSTM cell written out and looped in Python: many small operations."""

        def __init__(self) -> None:
            super().__init__()
            self.wx, self.wh, self.head = nn.Linear(64, 256), nn.Linear(64, 256), nn.Linear(64, 10)

        def forward(self, x: Any, y: Any) -> Any:
            h = c = fw.zeros((x.shape[0], 64), device=x.device)
            for t in range(x.shape[1]):
                g = self.wx(x[:, t]) + self.wh(h)
                c = F.sigmoid(g[:, 64:128]) * c + F.sigmoid(g[:, :64]) * fw.tanh(g[:, 128:192])
                h = F.sigmoid(g[:, 192:]) * fw.tanh(c)
            return F.cross_entropy(self.head(h), y)

    others: dict[str, Any] = {"mlp": Mlp, "cnn": Cnn, "cnn-large": lambda: Cnn(64), "rnn": Rnn}
    model = Gpt(TRANSFORMERS[name]) if name in TRANSFORMERS else others[name]()
    model.load_state_dict(initial_weights(model, fw), strict=False)
    return model
