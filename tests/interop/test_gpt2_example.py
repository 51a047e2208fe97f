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


def test_200_tokens_take_at_most_two_traces(models):
    model, tokenizer, reference = models
    tokens = tokenizer.encode("The buckets of the wheel split the jet in two, so that").ids
    expected = reference.generate(torch.tensor([tokens]), max_new_tokens=200, do_sample=False)[0].tolist()
    assert len(expected) == len(tokens) + 200
    assert tokens + list(model.generate(tokens, 200)) == expected
    assert model.forward.traces <= 2, model.forward.explain()


def test_logits_are_the_same_when_the_cache_is_filled_in_parts(models):
    model, tokenizer, reference = models
    tokens = tokenizer.encode("A jet of water strikes the buckets on the rim of the wheel").ids
    caches = model.new_caches(len(tokens))
    with pt.no_grad(), torch.no_grad():
        expected = reference(torch.tensor([tokens])).logits
        for start, end in [(0, 5), (5, 6), (6, len(tokens))]:
            logits = model(pt.asarray([tokens[start:end]]), start, caches)
            assert_allclose(logits.numpy(), expected[:, end - 1], rtol=1e-5)
