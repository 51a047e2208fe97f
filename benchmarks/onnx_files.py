"""Published models as ONNX files, and what to feed them. Those that the hub lacks are exported by PyTorch, once."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "pelton-benchmarks")
ON_THE_HUB = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
}

Feed = dict[str, np.ndarray]
Run = Callable[[Feed], list[np.ndarray]]
# Runs a model, and gives the arrays to compare.
Task = Callable[[Run], list[np.ndarray]]


def path(model: str) -> Path:
    file = CACHE / f"{model}.onnx"
    if not file.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        unfinished = file.with_suffix(".tmp")
        if model in ON_THE_HUB:
            from huggingface_hub import hf_hub_download

            unfinished.write_bytes(Path(hf_hub_download(*ON_THE_HUB[model])).read_bytes())
        else:
            {"resnet50": export_resnet, "distilgpt2": export_decoder}[model](unfinished)
        unfinished.replace(file)
    return file


def export_resnet(file: Path) -> None:
    import torch
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    example = (torch.zeros(1, 3, 224, 224),)
    torch.onnx.export(model, example, file, input_names=["pixels"], external_data=False, verbose=False)


def export_decoder(file: Path) -> None:
    """One decoding step of distilgpt2, with a key-value cache whose length is dynamic."""
    import torch
    from transformers import AutoModelForCausalLM

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.lm = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

        def forward(self, token: Any, place: Any, past: list[Any]) -> Any:
            body, present = self.lm.transformer, []
            x = body.wte(token) + body.wpe(place)
            for block, keys, values in zip(body.h, past[::2], past[1::2], strict=True):
                parts = block.attn.c_attn(block.ln_1(x)).split(768, 2)
                q, k, v = (part.reshape(1, 1, 12, 64).transpose(1, 2) for part in parts)
                k, v = torch.cat([keys, k], 2), torch.cat([values, v], 2)
                present += [k, v]
                mixed = torch.softmax(q @ k.transpose(2, 3) / 8, -1) @ v
                x = x + block.attn.c_proj(mixed.transpose(1, 2).reshape(1, 1, 768))
                x = x + block.mlp(block.ln_2(x))
            return self.lm.lm_head(body.ln_f(x)), *present

    example = (torch.tensor([[1]]), torch.tensor([[5]]), [torch.zeros(1, 12, 5, 64) for _ in range(12)])
    names = ["token", "place", *(f"past{i}" for i in range(12))]
    shapes = (None, None, [{2: torch.export.Dim("past", max=1023)}] * 12)
    options = {"input_names": names, "dynamic_shapes": shapes, "external_data": False, "verbose": False}
    torch.onnx.export(Step().eval(), example, file, **options)


def sentences(rng: np.random.Generator, count: int, length: int) -> Feed:
    ids = rng.integers(1000, 20000, (count, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def phonemes(rng: np.random.Generator, count: int) -> Feed:
    """Without noise, so that engines can be compared."""
    return {
        "input": rng.integers(3, 100, (1, count)),
        "input_lengths": np.array([count]),
        "scales": np.float32([0, 1, 0]),
    }


def each_of(*feeds: Feed) -> Task:
    return lambda run: [np.asarray(run(feed)[0]) for feed in feeds]


def decoding(first_token: int, steps: int) -> Task:
    """Greedy generation, in which every step has a new cache length."""

    def generate(run: Run) -> list[np.ndarray]:
        token, past = np.array([[first_token]]), [np.zeros((1, 12, 1, 64), np.float32)] * 12
        for place in range(steps):
            cache = {f"past{i}": part for i, part in enumerate(past)}
            logits, *past = run({"token": token, "place": np.array([[place]])} | cache)
            token = logits.argmax(-1)
        return [logits - logits.mean(), *past]

    return generate


# For each workload, its model and how to make a task of random numbers.
TASKS: dict[str, tuple[str, Callable[[np.random.Generator], Task]]] = {
    "query": ("minilm", lambda rng: each_of(sentences(rng, 1, 16))),
    "batch": ("minilm", lambda rng: each_of(sentences(rng, 8, 128))),
    "ragged": ("minilm", lambda rng: each_of(*(sentences(rng, 1, n) for n in rng.permutation(np.arange(4, 132, 2))))),
    "resnet": ("resnet50", lambda rng: each_of({"pixels": rng.standard_normal((1, 3, 224, 224), np.float32)})),
    "decode": ("distilgpt2", lambda rng: decoding(int(rng.integers(464, 468)), 32)),
    "speech": ("piper", lambda rng: each_of(phonemes(rng, 61))),
    "int8": ("minilm-int8", lambda rng: each_of(sentences(rng, 8, 128))),
}
