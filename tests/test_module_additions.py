"""The less common layers under `jit`, their errors, and the conveniences of `Module` and of PyTorch's import paths."""

import copy
import importlib
import math
import pickle

import numpy as np
import pytest

import pelton as pt
from pelton import nn
from pelton._array.dtypes import set_default_dtype

F, rnn = nn.functional, nn.utils.rnn


def ones(*shape):
    return pt.ones(shape)


class Calling(nn.Module):
    def __init__(self, call, layer=None):
        super().__init__()
        self.call, self.layer = call, layer

    def forward(self, *args):
        return self.call(self.layer, *args)


def through_packing(layer, x, lengths):
    output, (h, _) = layer(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
    return rnn.pad_packed_sequence(output, total_length=4)[0] + h


# Each case has a layer, the shape of its input, and its other arguments in two calls.
COMPILED = {
    "fold": (lambda: nn.Sequential(nn.Unfold(2, padding=1), nn.Fold(4, 2, padding=1)), (2, 3, 4, 4), [(), ()]),
    "shuffles": (
        lambda: nn.Sequential(nn.PixelUnshuffle(2), nn.ChannelShuffle(2), nn.PixelShuffle(2)),
        (1, 2, 2, 4),
        [(), ()],
    ),
    "grid": (
        lambda: Calling(lambda _, x: F.grid_sample(x, F.affine_grid(x[:, 0, :2], x.shape))),
        (2, 1, 3, 3),
        [(), ()],
    ),
    "unpool": (
        lambda: Calling(lambda _, x: F.max_unpool2d(*F.max_pool2d_with_indices(x, 2), 2)),
        (2, 2, 4, 4),
        [(), ()],
    ),
    "bag": (
        lambda: Calling(lambda _, x, *bags: F.embedding_bag(bags[0], x, bags[1], mode="max")),
        (5, 2),
        [([1, 4, 2], [0, 1]), ([0, 3, 3], [0, 3])],
    ),
    "ctc": (nn.CTCLoss, (40, 2, 4), [([1, 2, 2], [40, 9], [1, 2]), ([3, 1, 1], [7, 33], [3, 0])]),
    "packed": (lambda: Calling(through_packing, nn.LSTM(2, 3)), (4, 3, 2), [([2, 4, 1],), ([3, 1, 2],)]),
    "adaptive": (
        lambda: Calling(lambda layer, *args: layer(*args).loss, nn.AdaptiveLogSoftmaxWithLoss(16, 6, [2, 4])),
        (3, 16),
        [([0, 5, 3],), ([2, 1, 2],)],
    ),
    "transformer": (
        lambda: Calling(lambda layer, x: layer(x, x[1:], tgt_is_causal=True), nn.Transformer(4, 2, 1, 1, 4, 0.0)),
        (3, 2, 4),
        [(), ()],
    ),
    "weight norm": (lambda: nn.utils.weight_norm(nn.Linear(3, 2)), (2, 3), [(), ()]),
    "spectral norm": (lambda: nn.utils.spectral_norm(nn.Linear(3, 2)), (2, 3), [(), ()]),
    "parametrized": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(3, 2)), (2, 3), [(), ()]),
    "lazy": (lambda: nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()), (4, 2), [(), ()]),
}


@pytest.mark.parametrize(("build", "shape", "calls"), COMPILED.values(), ids=COMPILED)
def test_a_compiled_step_gives_what_an_eager_one_does(build, shape, calls):
    def observe(compile):
        pt.manual_seed(0)
        model, inputs, seen = build(), [pt.randn(shape).requires_grad_() for _ in calls], []

        @compile
        def step(x, *rest):
            y = model(x, *rest)
            return y.detach(), pt.autograd.grad((y * y.sin()).sum(), [x, *model.parameters()])

        for x, rest in zip(inputs, calls, strict=True):
            y, grads = step(x, *map(pt.asarray, rest))
            seen += [y, *grads]
        return [*seen, *model.state_dict().values()]

    for actual, expected in zip(observe(pt.jit), observe(lambda step: step), strict=True):
        np.testing.assert_allclose(actual.numpy(), expected.numpy(), rtol=1e-3, atol=1e-4, strict=True)


@pytest.mark.parametrize("wrap", [pt.jit, lambda step: step])
def test_an_optimizer_made_before_the_first_call_trains_a_lazy_layer(wrap):
    layer = nn.LazyLinear(1, bias=False).double()
    optimizer = pt.optim.SGD(layer.parameters(), lr=1)

    @wrap
    def step(x):
        optimizer.zero_grad()
        (loss := layer(x)).backward()
        optimizer.step()
        return loss.detach()

    losses = [step(pt.ones(2, pt.float64)).item() for _ in range(3)]
    assert np.diff(losses) == pytest.approx([-2, -2])
    assert (type(layer), type(layer.weight), layer.in_features) == (nn.Linear, nn.Parameter, 2)


def test_a_lazy_layer_keeps_what_was_loaded_into_it():
    layer = pickle.loads(pickle.dumps(nn.LazyLinear(1)))
    layer.load_state_dict({"weight": ones(1, 3), "bias": ones(1)})
    assert layer(ones(3)).item() == 4


def test_a_parametrized_weight_can_be_assigned_cached_and_copied():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(2, 1))
    layer.weight = pt.asarray([[3.0, 4.0]])
    assert layer.parametrizations.weight.original0.item() == 5
    with nn.utils.parametrize.cached():
        assert layer.weight is layer.weight
    assert type(nn.utils.parametrize.remove_parametrizations(copy.deepcopy(layer), "weight")) is nn.Linear
    layer.load_state_dict({"bias": ones(1), "weight_g": 2 * ones(1, 1), "weight_v": pt.asarray([[0.0, 7.0]])})
    assert layer.weight.tolist() == [[0, 2]]


def test_compile_works_in_place_and_follows_a_copy():
    layer = nn.Linear(1, 1, bias=False)
    layer.compile(mode="max-autotune", fullgraph=True)
    twin = copy.deepcopy(layer)
    nn.init.constant_(layer.weight, 2), nn.init.constant_(twin.weight, 3)
    assert [each(ones(1)).item() for each in (layer, twin, layer)] == [2, 3, 2]
    assert list(layer.state_dict()) == ["weight"] and layer.forward.traces > 0


def test_members_as_dicts_and_by_path():
    model = nn.Sequential(nn.Sequential(nn.ReLU()), nn.Linear(1, 1))
    model.set_submodule("0.0", nn.Tanh(), strict=True)
    model._modules["last"] = nn.ReLU()
    del model[1]._parameters["bias"]
    assert [type(each) for each in model.modules()][2:] == [nn.Tanh, nn.Linear, nn.ReLU]
    assert (list(model._modules), list(model.state_dict())) == (["0", "1", "last"], ["1.weight"])


def test_conversions_take_pytorchs_arguments():
    norm = nn.BatchNorm1d(2).to("cpu", pt.float64, non_blocking=True, memory_format="any").to_empty(device="cpu")
    assert [(each.shape, each.dtype) for each in norm.buffers()] == [((2,), pt.float64)] * 2 + [((), pt.int64)]


def test_new_weights_have_the_default_dtype():
    set_default_dtype(pt.float64)
    try:
        layers = nn.ModuleList([nn.Bilinear(1, 1, 1), nn.EmbeddingBag(1, 1), nn.LazyLinear(1), nn.BatchNorm1d(1)])
    finally:
        set_default_dtype(pt.float32)
    layers[2](pt.ones(1, pt.float64))
    assert {each.dtype for each in layers.state_dict().values()} == {pt.float64, pt.int64}


@pytest.mark.parametrize(
    "name", [name for name in nn.init.__all__ if name.endswith(("normal_", "uniform_", "nal_", "se_"))]
)
def test_initializers_draw_from_their_generator_alone(name):
    state, args = pt.get_rng_state().tolist(), (0.5,) if name == "sparse_" else ()
    first, second, third = (
        getattr(nn.init, name)(ones(4, 3), *args, generator=pt.Generator().manual_seed(seed)).tolist()
        for seed in (1, 1, 2)
    )
    assert first == second != third
    assert pt.get_rng_state().tolist() == state


def test_sync_batch_norm_of_shards_is_batch_norm_of_the_whole():
    x, plain = pt.randn(6, 2, 3).requires_grad_(), nn.BatchNorm1d(2)
    shared = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(copy.deepcopy(plain)))
    results = []
    for model in (pt.parallel.DataParallel(shared, pt.parallel.cpu_devices(2)), plain):
        y = model(x)
        results.append([y.detach(), *pt.autograd.grad(y.sin().sum(), [x, *model.parameters()]), *model.buffers()])
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual.numpy(), expected.numpy(), atol=1e-4)


def test_pytorchs_wrappers_for_several_devices():
    layer = nn.Linear(2, 1, bias=False)
    assert list(nn.DataParallel(layer, [0, 1]).state_dict()) == ["module.weight"]
    assert nn.DataParallel(layer)(ones(3, 2)).tolist() == layer(ones(3, 2)).tolist()

    def rank_step(x):
        model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.BatchNorm1d(1, momentum=1.0).requires_grad_(False))
        nn.init.ones_(model[0].weight)
        nn.parallel.DistributedDataParallel(model, device_ids=None, find_unused_parameters=True)(x)
        return model[1].running_mean

    means = pt.parallel.pmap(rank_step, pt.parallel.cpu_devices(2))(pt.asarray([[1.0], [3.0], [5.0], [9.0]]))
    assert [mean.item() for mean in means] == [2, 2]


def test_pytorchs_import_paths():
    def imported(path, name):
        return getattr(importlib.import_module(f"pelton.nn.{path}"), name)

    assert imported("modules.utils", "_pair")(3) == (3, 3)
    assert isinstance(nn.BatchNorm2d(1), imported("modules.batchnorm", "_BatchNorm"))
    assert isinstance(nn.MSELoss(), nn.modules.loss._Loss) and isinstance(nn.GRU(1, 1), nn.RNNBase)
    assert imported("modules.module", "Module") is nn.Module and imported("parameter", "Parameter") is nn.Parameter
    assert imported("utils.weight_norm", "weight_norm") is nn.utils.weight_norm
    assert nn.init.xavier_uniform is nn.init.xavier_uniform_
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        assert F.scaled_dot_product_attention(*[ones(1, 1)] * 3).item() == 1


def test_shrinking_keeps_nan():
    assert all(math.isnan(shrink(pt.asarray(math.nan)).item()) for shrink in (F.hardshrink, F.softshrink))


LOGS, LABELS = ones(4, 1, 3), pt.asarray([[1, 2]])
MISTAKES = [
    (lambda: nn.CrossMapLRN2d, NotImplementedError, "torch.nn.CrossMapLRN2d is a PyTorch feature"),
    (lambda: F.conv_tbc, AttributeError, "torch.nn.functional.conv_tbc is a PyTorch feature"),
    (lambda: nn.utils.prune, AttributeError, "torch.nn.utils.prune is a PyTorch feature"),
    (lambda: nn.ReLU().share_memory(), NotImplementedError, "share_memory"),
    (lambda: nn.ReLU().set_submodule("a", nn.ReLU(), strict=True), AttributeError, "no module at 'a'"),
    (lambda: nn.init.normal_(nn.LazyLinear(1).weight), ValueError, "call its lazy layer"),
    (lambda: nn.LazyConv2d(1, 1)(ones(2, 2)), ValueError, "too few axes"),
    (lambda: F.fold(ones(1, 4, 5), 3, 2), ValueError, r"\(batch, channels \* 4, 4\), not \(1, 4, 5\)"),
    (lambda: F.unfold(ones(1, 1, 2, 2), 3), ValueError, "does not fit"),
    (lambda: F.unfold(ones(1, 1, 2, 2), 1, stride=0), ValueError, "stride"),
    (lambda: F.pixel_shuffle(ones(3, 2, 2), 2), ValueError, "4 must divide the channels"),
    (lambda: F.grid_sample(ones(1, 1, 2, 2), ones(1, 2, 2, 3)), ValueError, r"\(1, 2, 2, 3\)"),
    (lambda: F.max_unpool1d(ones(2, 1), pt.asarray([[2], [0]]), 2), IndexError, "2"),
    (lambda: F.embedding_bag(LABELS[0], ones(3, 1), pt.asarray([1])), ValueError, "must start at 0"),
    (lambda: F.embedding_bag(LABELS[0], ones(3, 1)), ValueError, "without offsets"),
    (lambda: F.ctc_loss(LOGS, LABELS, [5], [2]), ValueError, "input_lengths must be from 0"),
    (lambda: F.ctc_loss(LOGS, LABELS + 1, [4], [2]), IndexError, "3"),
    (lambda: F.gaussian_nll_loss(ones(2), ones(2), -ones(2)), ValueError, "must not be negative"),
    (lambda: rnn.pack_padded_sequence(ones(3, 2), [1, 2]).data, ValueError, "enforce_sorted=False"),
    (lambda: rnn.pack_padded_sequence(ones(3, 2), [4, 2]).data, ValueError, "from 1 to the number of steps"),
    (lambda: nn.GRU(1, 1)(rnn.pack_sequence([ones(1, 1)], False), ones(1, 2, 1)), ValueError, "state must have shape"),
    (
        lambda: nn.utils.parametrize.register_parametrization(nn.Linear(2, 2), "weight", nn.Flatten(0)),
        ValueError,
        "unsafe=True",
    ),
    (lambda: nn.utils.remove_weight_norm(nn.Linear(1, 1)), ValueError, "has no weight_norm"),
]


@pytest.mark.parametrize(("mistake", "kind", "message"), MISTAKES)
def test_a_mistake_is_named(mistake, kind, message):
    with pytest.raises(kind, match=message) as caught:
        mistake().numpy()
    assert isinstance(caught.value, pt.Error)
