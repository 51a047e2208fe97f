"""A GPT that is sized to learn as much as it can in half a minute on two cores."""

import math
from typing import cast

import pelton as pt
from pelton import Tensor, nn
from pelton.nn import functional as F

CONTEXT = 64


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.RMSNorm(width)
        self.query, self.key, self.value, self.merge = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.mlp = nn.Sequential(
            nn.RMSNorm(width), nn.Linear(width, 3 * width), nn.GELU(), nn.Linear(3 * width, width, bias=False)
        )

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        query, key, value = (
            project(normed).reshape(*x.shape[:2], self.heads, -1).swapaxes(1, 2)
            for project in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(query, key, value, attn_mask=bias)
        x = x + self.merge(attended.swapaxes(1, 2).reshape(x.shape))
        return cast(Tensor, x + self.mlp(x))


class GPT(nn.Module):
    """Maps tokens (batch, length) to the logits of each next token."""

    def __init__(self, alphabet_size: int, width: int = 96, layers: int = 3, heads: int = 3) -> None:
        super().__init__()
        self.embedding = nn.Embedding(alphabet_size, width)
        nn.init.normal_(self.embedding.weight, std=0.2)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.norm = nn.RMSNorm(width)
        self.head = nn.Linear(width, alphabet_size)
        self.distance_bias = _distance_bias(heads)

    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, self.distance_bias[:, :length, :length])
        return cast(Tensor, self.head(self.norm(x)))


def _distance_bias(heads: int) -> Tensor:
    """Hides the future, and makes each head favour the recent past at its own rate, as in ALiBi (Press et al., 2022).

    Learned positions would take much of the run to discover that.
    """
    distance = pt.arange(CONTEXT)[:, None] - pt.arange(CONTEXT)
    slopes = 2 * 4.0 ** -pt.arange(heads).reshape(heads, 1, 1)
    return pt.where(distance >= 0, -slopes * distance, -math.inf)
