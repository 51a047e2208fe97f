"""examples/gpt2.py against transformers, on the published weights of DistilGPT2."""

import runpy
from pathlib import Path

import pytest
import torch
from numpy.testing import assert_allclose
from transformers import GPT2LMHeadModel

import pelton as pt

REPOSITORY = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "gpt2.py"))


@pytest.fixture(scope="module")
def models(example):
    return *example["from_hub"](REPOSITORY), GPT2LMHeadModel.from_pretrained(REPOSITORY)


@pytest.mark.parametrize("prompt", ["The history of the water wheel", "def", "Grüße aus 東京! In 1880, Lester"])
def test_greedy_tokens_are_the_same(models, prompt):
    model, tokenizer, reference = models
    tokens = tokenizer.encode(prompt).ids
    expected = reference.generate(torch.tensor([tokens]), max_new_tokens=24, do_sample=False)
    assert tokens + list(model.generate(tokens, 24)) == expected[0].tolist()


def test_logits_are_the_same_when_the_cache_is_filled_in_parts(example, models):
    model, tokenizer, reference = models
    tokens = tokenizer.encode("A jet of water strikes the buckets on the rim of the wheel").ids
    caches = [example["Cache"](model.config, len(tokens)) for _ in model.h]
    with pt.no_grad(), torch.no_grad():
        expected = reference(torch.tensor([tokens])).logits
        for start, end in [(0, 5), (5, 6), (6, len(tokens))]:
            assert_allclose(model(pt.asarray([tokens[start:end]]), caches).numpy(), expected[:, end - 1], rtol=1e-5)
