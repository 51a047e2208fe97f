"""What a PyTorch program may assume of any backend: aliases, strides, randomness, errors, and the fallback."""

import inspect
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import pelton as pt
from interop.torch_oracle import assert_same, compiled, without_fallback
from pelton._dynamo.operators.table import _TABLE
from pelton.torch import FallbackWarning


@pytest.fixture(autouse=True)
def _strict_and_seeded():
    torch.manual_seed(0)
    with without_fallback():
        yield


def storages(tensors):
    """For each tensor, the number of the first that shares its storage."""
    addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return [addresses.index(address) for address in addresses]


def test_importing_pelton_does_not_import_torch():
    subprocess.run([sys.executable, "-c", "import pelton.torch, sys; assert 'torch' not in sys.modules"], check=True)


def test_inputs_are_changed_in_place():
    def change(x, y):
        old = x.clone()
        x[1:].mul_(2)
        y.add_(x.sum())
        return old, x

    x, y = torch.arange(3.0), torch.ones(2)
    old, same = compiled(change)(x, y)
    assert (old.tolist(), x.tolist(), y.tolist()) == ([0, 1, 2], [0, 2, 4], [7, 7])
    assert same is x


def test_results_share_memory_exactly_where_eager_ones_do():
    def results(x):
        y = x * 2
        return x.T, x[1:], x.clone(), x.to(x.dtype, copy=True), x * 1, y, y[1], y.expand(2, 3, 4), x * 2, x.sum(())

    x = torch.randn(3, 4)
    found, expected = compiled(results)(x), results(x)
    torch.testing.assert_close(found, expected, check_stride=True)
    assert storages([x, *found]) == storages([x, *expected])


def test_writing_into_a_result_does_not_reach_the_next_call():
    twin = compiled(lambda: (torch.zeros(3), torch.arange(3), torch.tensor([1.0, 2.0]), torch.ones(300, 300)))
    for _ in range(3):
        assert [result.add_(1).sum().item() for result in twin()] == [3, 6, 5, 180_000]


def test_an_input_that_changes_before_backward_is_noticed():
    weight, x = torch.randn(3, 3, requires_grad=True), torch.randn(2, 3, requires_grad=True)
    loss = compiled(lambda x, weight: F.linear(x, weight).sum())(x, weight)
    with torch.no_grad():
        weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_weights_are_read_at_each_call():
    """A write through `.data` leaves no trace in the version counter."""
    model, x = nn.Sequential(nn.Conv2d(16, 32, 3), nn.Flatten(), nn.Linear(128, 64)), torch.randn(8, 16, 4, 4)
    twin = compiled(model)
    with torch.no_grad():
        for _ in range(4):
            assert_same(model, twin, [x])
            for weight in model.parameters():
                weight.data.mul_(-0.9)


def test_freezing_sees_recorded_changes_and_keeps_no_weight_alive():
    model, x = nn.Sequential(nn.Conv2d(16, 32, 3), nn.Flatten(), nn.Linear(128, 64)), torch.randn(8, 16, 4, 4)
    twin = compiled(model, options={"freezing": True})

    def fused_step(weight):
        weight.grad = weight * 2
        torch.optim.SGD([weight], lr=1, fused=True).step()

    with torch.no_grad():
        for change in (torch.Tensor.neg_, lambda weight: setattr(weight, "data", -weight), fused_step):
            for weight in model.parameters():
                change(weight)
            # Weights are packed at their second use.
            for _ in range(3):
                assert_same(model, twin, [x])
    memory = StorageWeakRef(model[2].weight.untyped_storage())
    model[2].weight = nn.Parameter(torch.ones(64, 128))
    assert memory.expired()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_results_and_gradients_have_eager_strides(layout):
    layer = nn.Conv2d(3, 4, 3).to(memory_format=layout)
    x = torch.randn(2, 3, 5, 6).to(memory_format=layout).requires_grad_()

    def results(x):
        y = layer(x).relu()
        return y, y.mean((2, 3), keepdim=True), y.transpose(0, 3) + 1, y.contiguous().view(2, -1)

    assert_same(results, compiled(results), [x], [layer.weight], check_stride=True)


def test_a_compiled_optimizer_follows_the_eager_one():
    weights, gradients = [nn.Parameter(torch.ones(5)) for _ in range(2)], torch.randn(3, 5)
    eager, twin = (torch.optim.AdamW([weight], lr=0.1).step for weight in weights)
    for weight, step in zip(weights, [eager, compiled(twin, fullgraph=False)], strict=True):
        for weight.grad in gradients:
            step()
    torch.testing.assert_close(*weights)


def test_a_training_step_with_dropout_copies_no_tensor():
    model = nn.Sequential(nn.Linear(64, 64), nn.Dropout(), nn.Linear(64, 64))
    twin, x = compiled(model), torch.randn(32, 64)
    twin(x).backward(x)
    with pt.profile() as profile:
        twin(x).backward(x)
    assert any(event["name"] == "matmul" for event in profile.events)
    assert [event for event in profile.events if "copy" in (event["name"], event["cat"])] == []


def test_an_unaligned_weight_moves_once_unless_it_has_an_alias():
    def unaligned():
        return nn.Parameter(torch.frombuffer(bytearray(65), dtype=torch.float32, offset=1).copy_(torch.arange(16)))

    alone, aliased = unaligned(), unaligned()
    alias, twin = aliased.detach(), compiled(lambda: alone * aliased)
    assert twin().tolist() == [n * n for n in range(16)]
    alias.fill_(2)
    assert twin().tolist() == [2 * n for n in range(16)] and alone.data_ptr() % 4 == 0


def test_an_unaligned_input_stays_with_its_buffer():
    buffer = bytearray(17)
    x, seen = (torch.frombuffer(buffer, dtype=torch.float32, offset=1) for _ in range(2))
    twin = compiled(lambda x: x.add_(1) * 2)
    twin(x)
    seen *= 10
    assert twin(x).tolist() == [22] * 4 and seen.tolist() == [11] * 4


def test_a_derived_size_of_one_is_squeezed():
    def function(x):
        return x[: x.shape[0] // 2].squeeze(0).softmax(0), x[1:].squeeze((0, -1)) * 2

    twin = compiled(function)
    for rows in (8, 6, 2, 3, 4):
        assert_same(function, twin, [torch.randn(rows, 3, requires_grad=True)])


def test_narrow_integers_wrap_wherever_they_are_made():
    def function(x, small):
        assigned = torch.zeros(4, dtype=torch.uint8)
        assigned[:] = x
        return assigned, x.sum(dtype=torch.uint8), x.cumsum(0, dtype=torch.int8), small < 256, small == -56

    arguments = [torch.tensor([-1.0, 300.0, 5.0, -47.0]), torch.tensor([5, 200], dtype=torch.uint8)]
    assert_same(function, compiled(function), arguments)


def test_bounds_that_equal_the_defaults_still_apply():
    def function(x):
        return F.hardtanh(x, 0, 1), F.hardtanh(x, -1, 1)

    assert_same(function, compiled(function), [torch.tensor([-3.0, -0.5, 0.5, 3.0], requires_grad=True)])


def test_each_lowering_has_the_defaults_of_its_schema():
    """PyTorch drops the arguments that equal them."""
    mismatches, placement = [], {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
    for operator, lowering in _TABLE.items():
        if not inspect.isfunction(lowering.function):
            continue
        own = inspect.signature(lowering.function).parameters
        overloads = (
            [getattr(operator, name) for name in operator.overloads()] if hasattr(operator, "overloads") else [operator]
        )
        for schema in (each._schema for each in overloads if hasattr(each, "_schema")):
            for at, argument in enumerate(schema.arguments):
                twin = own.get(argument.name) if argument.kwarg_only else dict(enumerate(own.values())).get(at)
                is_optional = twin and twin.default is not twin.empty and argument.has_default_value()
                if is_optional and argument.name not in placement and twin.default != argument.default_value:
                    mismatches.append((schema.name, argument.name, argument.default_value, twin.default))
    assert mismatches == []


def test_attention_draws_no_random_number():
    twin, x, state = (
        compiled(lambda x: F.scaled_dot_product_attention(x, x, x)),
        torch.ones(1, 2, 3, 8),
        torch.get_rng_state(),
    )
    twin(x)
    assert torch.equal(torch.get_rng_state(), state)


def test_inputs_may_have_any_strides():
    x = torch.randn(6, 8)
    arguments = [x[1:4, ::2], x.T[2:5, 1:5], x[0, :4].expand(3, 4), x[2, 3], x[:0]]

    def results(a, b, c, number, nothing):
        return a @ b.T + c.sum() * number, nothing.sum(0)

    assert_same(results, compiled(results), arguments)


def test_dropout_follows_the_seed_of_pytorch_and_leaves_that_of_pelton():
    x, twin = torch.ones(100, 100, requires_grad=True), compiled(lambda x: (F.dropout(x, 0.2), F.dropout(x, 0.2)))
    state = pt.get_rng_state().tolist()
    torch.manual_seed(1)
    (first, beside), (second, _) = twin(x), twin(x)
    torch.manual_seed(1)
    assert torch.equal(twin(x)[0], first) and not torch.equal(second, first) and not torch.equal(beside, first)
    assert first.unique().tolist() == [0, 1.25] and 0.78 < first.bool().float().mean() < 0.82
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    assert pt.get_rng_state().tolist() == state


def test_a_checkpoint_repeats_its_dropout():
    x = torch.ones(200, requires_grad=True)
    y = checkpoint(compiled(lambda x: F.dropout(x)), x, use_reentrant=False)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


def test_random_numbers_have_their_distributions():
    def draw(x):
        return torch.rand_like(x), torch.randn(x.shape), torch.randint(3, 6, x.shape), torch.bernoulli(x + 0.25)

    draws = [each.float() for each in compiled(draw)(torch.zeros(20_000))]
    assert [each.mean().item() for each in draws] == pytest.approx([0.5, 0, 4, 0.25], abs=0.03)
    assert [each.var().item() for each in draws] == pytest.approx([1 / 12, 1, 2 / 3, 3 / 16], rel=0.05)


def test_gradients_pass_through_a_graph_break():
    def branching(x):
        y = x.sin()
        return y.cos() if y.sum() > 0 else y * 2

    twin = compiled(branching, fullgraph=False)
    for sign in (1, -1):
        assert_same(branching, twin, [(torch.rand(4) * sign).requires_grad_()])


def test_autocast():
    model, labels = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 3)), torch.tensor([0, 2])

    def results(x):
        with torch.autocast("cpu"):
            logits = model(x)
            return logits, F.cross_entropy(logits, labels)

    # Two of bfloat16's steps, at the size of the largest values.
    assert_same(results, compiled(results), [torch.randn(2, 8)], list(model.parameters()), atol=2**-6, rtol=2**-6)


def test_the_modes_of_pelton_do_not_apply():
    x = torch.randn(8, 8)
    with pt.autocast():
        assert_same(torch.matmul, compiled(lambda a, b: a @ b), [x, x])


def test_dynamic_sizes_and_integers_take_one_trace():
    weight = torch.randn(2, 3, 3, 3, requires_grad=True)

    def results(x, count):
        y = F.max_pool2d(F.conv2d(x, weight, stride=2), 2).flatten(1)
        return y[:, :count] / x.shape[0] + torch.arange(count), y.shape[1] * torch.ones(())

    older, twin = pt.live_executables(), compiled(results, dynamic=True)
    for batch, side, count in [(4, 15, 5), (2, 18, 7), (6, 21, 2)]:
        assert_same(results, twin, [torch.randn(batch, 3, side, side + 5), count], [weight], atol=1e-4, rtol=1e-5)
    assert len([program for program in pt.live_executables() if program not in older]) == 2


@pytest.mark.parametrize(
    ("function", "index"),
    [
        (lambda x, i: F.embedding(i, x), -1),
        (lambda x, i: x[i], 3),
        (lambda x, i: x.gather(0, i[None]), -1),
        (lambda x, i: x.index_put((i,), x[0]), -4),
        (lambda x, i: F.cross_entropy(x[:1], i), 4),
    ],
)
def test_an_index_out_of_range_raises_and_the_next_call_works(function, index):
    twin, x = compiled(function), torch.randn(3, 4)
    with pytest.raises(IndexError):
        twin(x, torch.tensor([index]))
    assert_same(function, twin, [x, torch.tensor([2])])


def test_what_is_unsupported_runs_in_pytorch_and_is_reported():
    weight = torch.randn(4, 3, 1, 1, requires_grad=True)

    def mixed(x):
        y = F.conv2d(x, weight).exp()
        return y.view(2, -1).lgamma().sin().lgamma() + torch.fft.fft(y).abs().flatten(1)

    with pytest.warns(FallbackWarning) as caught:
        assert_same(mixed, compiled(mixed), [torch.rand(2, 3, 2, 2) * 0.1], [weight], atol=1e-3, rtol=1e-3)
    forward, backward = (each.message for each in caught if each.category is FallbackWarning)
    assert forward.operators["aten.lgamma.default"] == 2 and "aten.convolution.default" not in forward.operators
    assert "aten.abs.default: a tensor of torch.complex64" in str(forward)
    assert "aten.digamma.default" in backward.operators


def test_a_size_that_depends_on_data():
    def selected(x):
        return (x[x > 0] * 2).sum() + x.nonzero().float().mean()

    twin = compiled(selected)
    with pytest.warns(FallbackWarning, match="nonzero"):
        for x in ([1.0, -2, 3, 0], [0.0, 0, 0, -1], [1.0, 2, 3, 4]):
            assert_same(selected, twin, [torch.tensor(x)])


def test_the_report_as_an_error_forbids_fallback():
    with pytest.raises(Exception, match=r"1 x aten\.lgamma\.default"):
        compiled(lambda x: x.lgamma())(torch.ones(2))


@pytest.mark.parametrize(("option", "message"), [("fast", "no option 'fast'"), ("freezing", "True or False")])
def test_a_bad_option_is_refused(option, message):
    with pytest.raises(Exception, match=message):
        compiled(lambda x: x + 1, options={option: "yes"})(torch.ones(2))
