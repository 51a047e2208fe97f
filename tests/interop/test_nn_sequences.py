"""Attention and recurrent layers against PyTorch."""

import itertools

import numpy as np

from interop.nn_oracle import Fixed, cases, function, layer, model, normal, unit

SDPA = "scaled_dot_product_attention"
Q, K, V = normal(2, 4, 5, 8), normal(2, 4, 7, 8), normal(2, 4, 7, 3)
BLIND_ROW = np.arange(5)[:, None] > np.arange(7)

test_attention = cases(
    function(SDPA, Q, K, V),
    function(SDPA, Q[0, 0], K[0, 0], V[0, 0], scale=0.7),
    function(SDPA, Q, K[:1], V[:1], is_causal=True),
    function(SDPA, Q, K, V, normal(4, 1, 7)),
    function(SDPA, Q, K, V, BLIND_ROW),
    function(SDPA, Q, K[:, :2], V[:, :1], enable_gqa=True),
    # A dropout too rare to happen still takes the path that holds the weights.
    function(SDPA, Q, K, V, BLIND_ROW, 1e-12),
    function(SDPA, Q, K, V, normal(5, 7), 1e-12, scale=0.7),
    function(SDPA, Q, K, V, None, 1e-12, True),
    function(SDPA, Q, K, V, None, 1.0),
)

QUERIES, KEYS, VALUES = normal(5, 3, 8), normal(7, 3, 8), normal(7, 3, 8)
PADDING, FUTURE = np.arange(7) >= np.array([[7], [4], [1]]), np.triu(np.ones((7, 7), bool), 1)
CALLS = [
    {},
    {"key_padding_mask": PADDING, "average_attn_weights": False},
    {"attn_mask": FUTURE[:5], "key_padding_mask": PADDING},
    {"attn_mask": normal(6, 5, 7), "key_padding_mask": Fixed(normal(3, 7))},
]

test_multihead_attention = cases(
    *(
        layer("MultiheadAttention", 8, 2, **options)(QUERIES, KEYS, VALUES, need_weights=weights, **call)
        for options, call, weights in itertools.product(
            [{}, {"bias": False}, {"add_bias_kv": True, "add_zero_attn": True}], CALLS, (True, False)
        )
    ),
    *(
        layer("MultiheadAttention", 8, 4)(KEYS, KEYS, KEYS, padding, weights, FUTURE, is_causal=True)
        for padding, weights in itertools.product((None, PADDING), (True, False))
    ),
    layer("MultiheadAttention", 8, 2, kdim=3, vdim=5, batch_first=True)(
        normal(3, 5, 8), normal(3, 7, 3), normal(3, 7, 5)
    ),
    *(
        layer("MultiheadAttention", 8, 2, batch_first=first)(
            QUERIES[:, 0], KEYS[:, 0], VALUES[:, 0], PADDING[1], attn_mask=unit(2, 5, 7)
        )
        for first in (False, True)
    ),
)


def encoder(fw):
    block = fw.nn.TransformerEncoderLayer(8, 2, 12, 0.0, fw.nn.GELU())
    return fw.nn.TransformerEncoder(block, 2, fw.nn.LayerNorm(8))


test_transformer = cases(
    layer("TransformerEncoderLayer", 8, 2, 12, 0.0)(KEYS, FUTURE, PADDING),
    layer("TransformerEncoderLayer", 8, 2, 12, 0.0, "gelu", 0.1, True, True, False)(KEYS),
    model(encoder)(KEYS, src_key_padding_mask=PADDING),
    model(encoder)(KEYS, FUTURE, is_causal=True),
)

STEPS = normal(5, 3, 4)


def state(name, *shape):
    return (normal(*shape), normal(*shape)) if name.startswith("LSTM") else normal(*shape)


test_recurrent = cases(
    *(
        case
        for name in ("RNN", "LSTM", "GRU")
        for case in [
            layer(name, 4, 6)(STEPS),
            layer(name, 4, 6, bias=False, batch_first=True)(STEPS, state(name, 1, 5, 6)),
            layer(name, 4, 6, 3, bidirectional=True)(STEPS, state(name, 6, 3, 6)),
            layer(name, 4, 6, 2, bidirectional=True, batch_first=True)(STEPS[:, 0], state(name, 4, 6)),
            layer(name, 4, 6, 2, dropout=1.0)(STEPS[:1]),
            layer(f"{name}Cell", 4, 6)(STEPS[0]),
            layer(f"{name}Cell", 4, 6)(STEPS[0], state(name, 3, 6)),
            layer(f"{name}Cell", 4, 6, bias=False)(STEPS[0, 0], state(name, 6)),
        ]
    ),
    layer("RNN", 4, 6, 2, "relu")(STEPS),
    layer("RNNCell", 4, 6, nonlinearity="relu")(STEPS[0]),
    layer("LSTM", 4, 6, 2, bidirectional=True, proj_size=2)(STEPS),
    layer("LSTM", 4, 6, proj_size=2)(STEPS, (normal(1, 3, 2), normal(1, 3, 6))),
)
