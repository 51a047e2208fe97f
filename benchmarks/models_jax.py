"""The workloads of models.py as a JAX user writes them: same weights, same losses."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from models import initial_weight


class Weights(dict[str, Array]):
    """Makes each weight the first time that it is asked for."""

    def __call__(self, key: str, *shape: int) -> Array:
        if key not in self:
            self[key] = jnp.asarray(initial_weight(key, shape))
        return self[key]


def linear(w: Weights, key: str, x: Array, wide: int) -> Array:
    return x @ w(f"{key}.weight", wide, x.shape[-1]).T + w(f"{key}.bias", wide)


def norm(w: Weights, key: str, x: Array, axes: int | tuple[int, ...]) -> Array:
    scaled = (x - x.mean(axes, keepdims=True)) * jax.lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)
    return scaled * w(f"{key}.weight", x.shape[-1]) + w(f"{key}.bias", x.shape[-1])


def conv(w: Weights, key: str, x: Array, wide: int, size: int, stride: int) -> Array:
    kernel = w(f"{key}.weight", wide, x.shape[-1], size, size).transpose(2, 3, 1, 0)
    pad = [(size // 2, size // 2)] * 2
    return jax.lax.conv_general_dilated(x, kernel, (stride, stride), pad, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def mlp(w: Weights, x: Array) -> Array:
    return linear(w, "c", jax.nn.relu(linear(w, "b", jax.nn.relu(linear(w, "a", x, 256)), 256)), 10)


def cnn(w: Weights, x: Array) -> Array:
    axes = (0, 1, 2)
    x = jax.nn.relu(norm(w, "norm", conv(w, "stem", x.transpose(0, 2, 3, 1), 16, 3, 1), axes))
    for i, (wide, stride) in enumerate([(16, 1), (32, 2), (64, 2)]):
        k = f"blocks.{i}"
        h = jax.nn.relu(norm(w, f"{k}.n1", conv(w, f"{k}.c1", x, wide, 3, stride), axes))
        h = norm(w, f"{k}.n2", conv(w, f"{k}.c2", h, wide, 3, 1), axes)
        x = jax.nn.relu(h + (conv(w, f"{k}.skip", x, wide, 1, stride) if stride > 1 else x))
    return linear(w, "head", x.mean((1, 2)), 10)


def gpt(w: Weights, tokens: Array) -> Array:
    x = w("token.weight", 65, 128)[tokens] + w("place.weight", 64, 128)
    b, t, c = x.shape
    for i in range(4):
        k = f"blocks.{i}"
        qkv = linear(w, f"{k}.qkv", norm(w, f"{k}.n1", x, -1), 384).reshape(b, t, 3, 4, c // 4)
        mixed = jax.nn.dot_product_attention(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], is_causal=True)
        x = x + linear(w, f"{k}.out", mixed.reshape(b, t, c), 128)
        x = x + linear(w, f"{k}.down", jax.nn.gelu(linear(w, f"{k}.up", norm(w, f"{k}.n2", x, -1), 512)), 128)
    return linear(w, "head", norm(w, "norm", x, -1), 65)


def rnn(w: Weights, x: Array) -> Array:
    h = c = jnp.zeros((x.shape[0], 64))
    linear(w, "wh", h, 256)  # makes the weights outside the scan

    def cell(state: tuple[Array, Array], from_input: Array) -> tuple[tuple[Array, Array], None]:
        h, c = state
        i, f, g, o = jnp.split(from_input + linear(w, "wh", h, 256), 4, axis=1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        return (jax.nn.sigmoid(o) * jnp.tanh(c), c), None

    (h, _), _ = jax.lax.scan(cell, (h, c), linear(w, "wx", x, 256).swapaxes(0, 1))
    return linear(w, "head", h, 10)


def make_step(name: str, batches: list[tuple[np.ndarray, np.ndarray]]) -> Callable[[int], list[float]]:
    """A function that runs one jitted AdamW step on the batch with that index, and returns its loss."""
    forward = {"mlp": mlp, "cnn": cnn, "gpt": gpt, "rnn": rnn}[name]
    batches, weights = jax.tree.map(jnp.asarray, batches), Weights()
    forward(weights, batches[0][0])
    optimizer = optax.adamw(1e-3, weight_decay=0.01)
    state = [dict(weights), optimizer.init(dict(weights))]

    def update(params: Any, moments: Any, x: Array, y: Array) -> tuple[Array, Any, Any]:
        def loss_of(params: Any) -> Array:
            return optax.softmax_cross_entropy_with_integer_labels(forward(Weights(params), x), y).mean()

        loss, grads = jax.value_and_grad(loss_of)(params)
        changes, moments = optimizer.update(grads, moments, params)
        return loss, optax.apply_updates(params, changes), moments

    compiled = jax.jit(update, donate_argnums=(0, 1))

    def step(index: int) -> list[float]:
        loss, *state[:] = compiled(*state, *batches[index])
        return [float(loss)]

    return step
