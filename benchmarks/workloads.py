"""What is timed. A workload takes the module torch or pelton, and gives a job that takes a seed and gives numbers."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import models
import numpy as np

SEEDS = range(4)
MODELS = ("mlp", "cnn", "gpt", "rnn")

Job = Callable[[int], list[float]]


def training_step(name: str, fw: ModuleType) -> Callable[[Any, Any], Any]:
    """Forward, backward and AdamW, with PyTorch in its fastest usual form."""
    model = models.build(name, fw)
    if name == "cnn" and fw.__name__ == "torch":
        model = model.to(memory_format=fw.channels_last)
    optimizer = fw.optim.AdamW(model.parameters(), lr=1e-3, fused=True)

    def step(x: Any, y: Any) -> Any:
        optimizer.zero_grad()
        loss = model(x, y)
        loss.backward()
        optimizer.step()
        return loss

    return step


def training(name: str, compiled: bool, fw: ModuleType) -> Job:
    """PyTorch stays eager, so that no C++ compiler is needed."""
    step = training_step(name, fw)
    step = fw.jit(step) if compiled and fw.__name__ == "pelton" else step
    batches = [[fw.asarray(array) for array in models.batch(name, seed)] for seed in SEEDS]
    return lambda seed: [step(*batches[seed]).item()]


def overhead(differentiate: bool, fw: ModuleType) -> Job:
    """1,000 operations on 16 numbers, so that only dispatch counts."""
    values = np.linspace(0, 1, 16, dtype=np.float32)
    scales, shift = [fw.asarray(np.full(16, 0.999 - seed / 1000, np.float32)) for seed in SEEDS], fw.asarray(values)

    def chain(seed: int) -> list[float]:
        scale = scales[seed]
        x = start = fw.asarray(values, requires_grad=differentiate)
        for _ in range(500):
            x = x * scale + shift
        if differentiate:
            x.sum().backward()
            x = start.grad
        return [x.sum().item()]

    return chain


def kernel(function: Callable[..., Any], shapes: list[tuple[int, ...]], fw: ModuleType) -> Job:
    """One operation on random operands, forward and backward."""
    rng = np.random.default_rng(0)
    operands = [fw.asarray(rng.standard_normal(shape, np.float32), requires_grad=True) for shape in shapes]
    seed_grad = function(fw, *operands).detach()

    def both_ways(seed: int) -> list[float]:
        grads = fw.autograd.grad(function(fw, *operands), operands, seed_grad)
        return [grad[(0,) * grad.ndim].item() for grad in grads]

    return both_ways


def deep_network(recompute: bool, fw: ModuleType) -> Job:
    """The gradient of 8 blocks of 4 layers on 8,192 rows, where activations take nearly all the memory."""
    nn, call = fw.nn, lambda block, x: block(x)
    if recompute and fw.__name__ == "torch":
        call = partial(import_module("torch.utils.checkpoint").checkpoint, use_reentrant=False)
    elif recompute:
        call = fw.checkpoint
    layer = lambda: nn.Sequential(nn.Linear(256, 256), nn.Tanh())  # noqa: E731
    blocks = nn.Sequential(*(nn.Sequential(*(layer() for _ in range(4))) for _ in range(8)))
    blocks.load_state_dict(models.initial_weights(blocks, fw))
    rows = fw.asarray(np.random.default_rng(0).standard_normal((8192, 256), np.float32))

    def step(seed: int) -> list[float]:
        x = rows
        for block in blocks:
            x = call(block, x)
        return [fw.autograd.grad((x * x).mean(), list(blocks.parameters()))[0].abs().sum().item()]

    return step


KERNELS: dict[str, tuple[Callable[..., Any], list[tuple[int, ...]]]] = {
    "matmul": (lambda fw, a, b: a @ b, [(1024, 1024), (1024, 1024)]),
    "conv": (lambda fw, x, w: fw.nn.functional.conv2d(x, w, padding=1), [(8, 128, 28, 28), (128, 128, 3, 3)]),
    "depthwise": (
        lambda fw, x, w: fw.nn.functional.conv2d(x, w, padding=1, groups=96),
        [(8, 96, 56, 56), (96, 1, 3, 3)],
    ),
    "attention": (
        lambda fw, *qkv: fw.nn.functional.scaled_dot_product_attention(*qkv, is_causal=True),
        [(2, 8, 512, 64)] * 3,
    ),
    "layer_norm": (lambda fw, x, w: fw.nn.functional.layer_norm(x, (768,), w), [(2048, 768), (768,)]),
    "softmax": (lambda fw, x: fw.softmax(x, -1), [(2048, 1000)]),
    "gelu": (lambda fw, x: fw.nn.functional.gelu(x), [(2048, 1024)]),
}

SUITES: dict[str, dict[str, Callable[[ModuleType], Job]]] = {
    "overhead": {"ops": partial(overhead, False), "tape": partial(overhead, True)},
    "eager": {name: partial(training, name, False) for name in MODELS},
    "jit": {f"jit_{name}": partial(training, name, True) for name in MODELS},
    "kernels": {name: partial(kernel, *definition) for name, definition in KERNELS.items()},
    "memory": {"deep": partial(deep_network, False), "checkpointed": partial(deep_network, True)},
}
