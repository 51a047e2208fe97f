"""The architectures of MiniLM, distilgpt2 and ResNet-50, tiny. benchmarks/torch_backend.py has the real models."""

import copy

import pytest
import torch
import transformers
from torch.nn import functional as F

import pelton as pt
from interop.torch_oracle import assert_same, compiled, without_fallback


@pytest.fixture(autouse=True)
def _strict_and_seeded():
    torch.manual_seed(0)
    with without_fallback():
        yield


@pytest.fixture
def new_programs():
    """A function that gives the text of each program that has been traced during the test."""
    older = pt.live_executables()
    return lambda: [program.text() for program in pt.live_executables() if program not in older]


def tokens(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[0, -2:] = 0
    return torch.randint(0, 50, (batch, length)), mask


def assert_kernels(text, *names):
    assert [name for name in names if f" = {name}" not in text] == []


def test_bert_trains_on_any_size_with_one_compilation(new_programs):
    config = transformers.BertConfig(
        vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
    )
    model = transformers.BertModel(config).eval()
    twin = compiled(model, dynamic=True)
    for size in [(3, 7), (5, 4), (2, 11)]:
        # The norm of small embeddings gives gradients of 100 and more, whose sums nearly cancel.
        assert_same(model, twin, tokens(*size), list(model.parameters()), rtol=1e-5, atol=1e-4)
    forward, backward = new_programs()
    assert_kernels(forward, "attention", "layer_norm", "linear")
    assert_kernels(backward, "attention_grad", "norm_grad")


def test_attention_with_dropout_drops_the_same_weights_in_both_directions(new_programs):
    q, k, v = (x.requires_grad_() for x in (torch.randn(2, 30, 8), torch.randn(2, 20, 8), torch.eye(20)))
    visible, grad = torch.arange(20) % 5 > 0, torch.randn(2, 30, 20)
    # With the identity for its values, the result shows the weights.
    twin = compiled(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, visible[None], dropout_p=0.25))
    torch.manual_seed(1)
    dropped, other = twin(q, k, v), twin(q, k, v)
    torch.manual_seed(1)
    assert torch.equal(twin(q, k, v), dropped) and not torch.equal(other, dropped)
    assert 0.7 < dropped[..., visible].bool().float().mean() < 0.8
    expected = ((q @ k.mT / 8**0.5).masked_fill(~visible, -torch.inf).softmax(-1) * dropped.bool() / 0.75) @ v
    torch.testing.assert_close(*((y, torch.autograd.grad(y, (q, k, v), grad)) for y in (dropped, expected)))
    assert not any("softmax" in program for program in new_programs())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_layer_keeps_its_attention_whole_under_dropout(new_programs, dtype):
    layer = torch.nn.MultiheadAttention(8, 2, dropout=0.1, dtype=dtype)
    twin = compiled(lambda x: layer(x * 500, x * 500, x, need_weights=False)[0], dynamic=True)
    for length in (5, 9):
        y = twin(torch.randn(length, 3, 8, dtype=dtype))
        y.sum().backward()
        assert y.isfinite().all()
    forward, backward = new_programs()
    assert "attention(" in forward and "attention_grad(" in backward


def test_gpt2_trains_and_infers(new_programs):
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).eval()
    # Without it transformers logs a warning, at which Dynamo breaks the graph.
    model.loss_type = "ForCausalLM"

    def loss_and_logits(ids, mask):
        return model(ids, attention_mask=mask, labels=ids, use_cache=False).to_tuple()

    twin = compiled(loss_and_logits)
    assert_same(loss_and_logits, twin, tokens(3, 7), list(model.parameters()))
    with torch.inference_mode():
        assert_same(loss_and_logits, twin, tokens(3, 7))
    forward, backward, inference = new_programs()
    assert_kernels(forward, "attention", "layer_norm", "cross_entropy")
    assert_kernels(backward, "attention_grad", "norm_grad", "cross_entropy_grad")
    assert "gelu" in forward and "activation_grad" in backward and "gelu" in inference


def test_resnet_follows_eager_training_step_for_step(new_programs):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], num_labels=5)
    # Otherwise the first call sets it, and Dynamo compiles again.
    config.problem_type = "single_label_classification"
    model = transformers.ResNetForImageClassification(config)
    twin = copy.deepcopy(model)
    images, labels = torch.randn(4, 3, 16, 16), torch.tensor([0, 4, 2, 2])
    for module, call in [(model, model), (twin, compiled(twin))]:
        optimizer = torch.optim.SGD(module.parameters(), lr=0.01, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            call(images, labels=labels).loss.backward()
            optimizer.step()
    torch.testing.assert_close(twin.state_dict(), model.state_dict())
    forward, backward = new_programs()
    assert_kernels(forward, "conv", "batch_norm", "max_pool")
    assert_kernels(backward, "conv_transpose", "conv_weight_grad", "norm_grad")
