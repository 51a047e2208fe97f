"""Compiled GPT-2 with a key-value cache. It loads published weights from the Hugging Face hub, and continues a prompt.

pip install huggingface_hub tokenizers
python examples/gpt2.py "The history of the water wheel"
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import pelton as pt
from pelton import Tensor, nn
from pelton.nn import functional as F


# Here and in the modules, the names are those of the published files.
@dataclass
class Config:
    vocab_size: int
    n_positions: int
    n_embd: int
    n_layer: int
    n_head: int
    layer_norm_epsilon: float
    eos_token_id: int


@dataclass
class Cache:
    """One layer's keys and values of the tokens so far, so that a new token need not compute them again."""

    keys: Tensor
    values: Tensor

    def extend(self, start: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        end = start + keys.shape[2]
        self.keys[:, :, start:end] = keys
        self.values[:, :, start:end] = values
        return self.keys[:, :, :end], self.values[:, :, :end]


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.n_head
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd)
        self.c_proj = nn.Linear(config.n_embd, config.n_embd)

    def forward(self, x: Tensor, start: int, visible: Tensor, cache: Cache) -> Tensor:
        queries, keys, values = self.c_attn(x).reshape(*x.shape[:2], 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(queries, *cache.extend(start, keys, values), attn_mask=visible)
        return self.c_proj(attended.swapaxes(1, 2).reshape(x.shape))


class MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.c_fc = nn.Linear(config.n_embd, 4 * config.n_embd)
        self.c_proj = nn.Linear(4 * config.n_embd, config.n_embd)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(F.gelu(self.c_fc(x), approximate="tanh"))


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.attn = Attention(config)
        self.ln_2 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, start: int, visible: Tensor, cache: Cache) -> Tensor:
        x = x + self.attn(self.ln_1(x), start, visible, cache)
        return x + self.mlp(self.ln_2(x))


class GPT2(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.wpe = nn.Embedding(config.n_positions, config.n_embd)
        self.h = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)

    def new_caches(self, capacity: int) -> list[Cache]:
        shape = (1, self.config.n_head, capacity, self.config.n_embd // self.config.n_head)
        return [Cache(pt.zeros(shape), pt.zeros(shape)) for _ in self.h]

    # With these sizes left open, one trace serves every prompt and every token after it.
    @pt.jit(dynamic={"tokens": {1: "length"}, "start": "start", "caches": {2: "capacity"}})
    def forward(self, tokens: Tensor, start: int, caches: list[Cache]) -> Tensor:
        """The logits of what comes after `tokens` (1, length), which follow the first `start` in the caches."""
        new_positions = pt.arange(start, start + tokens.shape[1])
        visible = pt.arange(start + tokens.shape[1]) <= new_positions[:, None]
        x = self.wte(tokens) + self.wpe(new_positions)
        for block, cache in zip(self.h, caches, strict=True):
            x = block(x, start, visible, cache)
        return F.linear(self.ln_f(x[:, -1]), self.wte.weight)

    @pt.no_grad()
    def generate(self, prompt: list[int], count: int) -> Iterator[int]:
        """Yields the likeliest next token, until there are `count`, the text ends, or the context is full."""
        end = self.config.eos_token_id
        tokens = prompt[-self.config.n_positions :] or [end]
        capacity = min(len(tokens) + count - 1, self.config.n_positions)
        caches = self.new_caches(max(capacity, 0))
        for length in range(len(tokens), capacity + 1):
            tokens = self(pt.asarray([tokens]), length - len(tokens), caches).argmax(axis=-1).tolist()
            yield tokens[0]
            if tokens == [end]:
                return


def from_hub(repository: str) -> tuple[GPT2, Tokenizer]:
    settings = json.loads(Path(hf_hub_download(repository, "config.json")).read_bytes())
    model = GPT2(Config(*(settings[field.name] for field in fields(Config))))
    weights = {}
    for name, tensor in pt.load(hf_hub_download(repository, "model.safetensors")).items():
        # The file also holds causal masks, and has the matrices of its linear layers as (in, out).
        if not name.endswith((".attn.bias", ".attn.masked_bias")):
            weights[name.removeprefix("transformer.")] = tensor.T if ".c_" in name and tensor.ndim == 2 else tensor
    model.load_state_dict(weights)
    return model, Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))


def main() -> None:
    parser = argparse.ArgumentParser(description="Continues a prompt with GPT-2's likeliest tokens.")
    parser.add_argument("prompt", nargs="?", default="The history of the water wheel")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 on the hub")
    options = parser.parse_args()

    model, tokenizer = from_hub(options.model)
    print(options.prompt, end="", flush=True)
    # One character can span several tokens.
    decoder = DecodeStream(skip_special_tokens=True)
    for token in model.generate(tokenizer.encode(options.prompt).ids, options.tokens):
        print(decoder.step(tokenizer, token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
