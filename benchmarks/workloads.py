"""What is timed. A workload is prepared for an engine, and gives a job that takes a seed and gives numbers."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import models
import numpy as np
import onnx_files

SEEDS = range(4)
MODELS = ("mlp", "cnn", "gpt", "rnn")
THREADS = len(os.sched_getaffinity(0))

Job = Callable[[int], Sequence[Any]]


@dataclass
class Workload:
    prepare: Callable[[str], Job]
    # The relative error allowed. Training amplifies rounding from step to step, most of all through batch norm.
    tolerance: float = 5e-4
    # Gets the files that it needs, before any engine's memory is measured.
    fetch: Callable[[], object] = lambda: None
    # Whether float32's peak limits it, and the bytes of weights that it reads for too little arithmetic to hide them.
    is_float: bool = True
    streamed_bytes: float = 0


@dataclass
class Suite:
    # The first that is installed gives the expected answers.
    peers: tuple[str, ...]
    workloads: dict[str, Workload]


def framework(engine: str) -> ModuleType:
    """The module torch or pelton."""
    fw = import_module(engine.removesuffix(".compile"))
    fw.set_num_threads(THREADS)
    return fw


def eager(make: Callable[..., Job], *arguments: Any) -> Workload:
    return Workload(lambda engine: make(*arguments, framework(engine)))


def training_step(model: Any, fw: ModuleType, forward: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Forward, backward and AdamW, with PyTorch's fastest usual optimizer."""
    optimizer = fw.optim.AdamW(model.parameters(), lr=1e-3, fused=True)

    def step(*inputs: Any) -> Any:
        optimizer.zero_grad()
        loss = (model if forward is None else forward)(*inputs)
        loss.backward()
        optimizer.step()
        return loss

    return step


def steps(model: Any, batches: list[Any], engine: str, compiled: bool) -> Job:
    fw = framework(engine)
    step = training_step(model, fw, fw.compile(model) if engine == "torch.compile" else None)
    step = fw.jit(step) if compiled and engine == "pelton" else step
    tensors = [[fw.asarray(array) for array in batch] for batch in batches]
    return lambda seed: [step(*tensors[seed]).item()]


def training(name: str, compiled: bool, engine: str) -> Job:
    batches = [models.batch(name, seed) for seed in SEEDS]
    if engine == "jax":
        return import_module("models_jax").make_step(name, batches)
    model = models.build(name, fw := framework(engine))
    if name == "cnn" and engine != "pelton":
        model = model.to(memory_format=fw.channels_last)
    return steps(model, batches, engine, compiled)


def finetuning(engine: str, autocast: bool = False) -> Job:
    """All of MiniLM and a new head, on 8 x 64 tokens. Pelton starts from the ONNX file, PyTorch from the original."""
    fw = framework(engine)
    if engine == "pelton":
        body = fw.onnx.load(onnx_files.path("minilm"))
        if autocast:
            body.autocast()
    else:
        original = "sentence-transformers/all-MiniLM-L6-v2"
        body = import_module("transformers").AutoModel.from_pretrained(original, add_pooling_layer=False).eval()

    class Classifier(fw.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.body, self.head = body, fw.nn.Linear(384, 4, bias=False)
            self.head.load_state_dict(models.initial_weights(self.head, fw))

        def forward(self, ids: Any, mask: Any, kinds: Any, y: Any) -> Any:
            hidden = self.body(input_ids=ids, attention_mask=mask, token_type_ids=kinds)
            hidden = hidden if engine == "pelton" else hidden.last_hidden_state
            return fw.nn.functional.cross_entropy(self.head(hidden.mean(axis=1)), y)

    generators = map(np.random.default_rng, SEEDS)
    batches = [(*onnx_files.sentences(rng, 8, 64).values(), rng.integers(0, 4, 8)) for rng in generators]
    return steps(Classifier(), batches, engine, True)


def inference(name: str, engine: str) -> Job:
    model, make_task = onnx_files.TASKS[name]
    file, tasks = str(onnx_files.path(model)), [make_task(np.random.default_rng(seed)) for seed in SEEDS]
    if engine == "openvino":
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": THREADS}
        request = import_module("openvino").Core().compile_model(file, "CPU", settings).create_infer_request()
        return lambda seed: tasks[seed](lambda feed: list(request.infer(feed).values()))
    api = import_module("pelton.onnx" if engine == "pelton" else engine)
    options = api.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = api.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    return lambda seed: tasks[seed](partial(session.run, None))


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

# Rounding to 8 bits amplifies any difference: on int8, ONNX Runtime is 0.14 from its own unoptimized run.
ONNX_TOLERANCES = {"int8": 0.25, "speech": 2e-3}
# Each of 32 tokens reads the 81 million weights of distilgpt2's products.
STREAMED_BYTES = {"decode": 32 * 81e6 * 4}

SUITES = {
    "overhead": Suite(("torch",), {"ops": eager(overhead, False), "tape": eager(overhead, True)}),
    "eager": Suite(("torch",), {name: Workload(partial(training, name, False)) for name in MODELS}),
    "jit": Suite(
        ("torch", "torch.compile", "jax"), {f"jit_{name}": Workload(partial(training, name, True)) for name in MODELS}
    ),
    "kernels": Suite(("torch",), {name: eager(kernel, *definition) for name, definition in KERNELS.items()}),
    "memory": Suite(("torch",), {"deep": eager(deep_network, False), "checkpointed": eager(deep_network, True)}),
    "onnx": Suite(
        ("onnxruntime", "openvino"),
        {
            name: Workload(
                partial(inference, name),
                ONNX_TOLERANCES.get(name, 1e-4),
                partial(onnx_files.path, model),
                is_float=name != "int8",
                streamed_bytes=STREAMED_BYTES.get(name, 0),
            )
            for name, (model, _) in onnx_files.TASKS.items()
        },
    ),
    "finetune": Suite(
        ("torch", "torch.compile"), {"minilm": Workload(finetuning, 2e-3, partial(onnx_files.path, "minilm"))}
    ),
}
