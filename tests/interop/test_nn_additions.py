"""What PyTorch's own samples leave out of the less common layers, of `nn.utils` and of `Module`."""

import copy

import numpy as np
import pytest
import torch

import pelton as pt
from interop.nn_oracle import Fixed, assert_same, cases, compare_calls, compare_modules, function, labels, layer, normal

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
IMAGES = normal(2, 4, 5, 6)
SCORES = normal(12, 3, 5)
LOGS = SCORES - np.log(np.exp(SCORES).sum(2, keepdims=True))
REPEATS = np.array([[1, 1, 2, 2], [3, 4, 3, 0], [2, 0, 0, 0]])

test_layers = cases(
    layer("Unfold", (2, 3), 1, (1, 0), 2)(IMAGES),
    layer("Fold", (4, 5), 2, padding=1)(normal(2, 8, 30)),
    layer("Fold", 4, 2, 2, stride=1)(normal(8, 4)),
    layer("PixelShuffle", 2)(IMAGES),
    layer("PixelUnshuffle", 2)(normal(3, 4, 6)),
    layer("ChannelShuffle", 2)(IMAGES),
    layer("CircularPad2d", (1, 2, 0, 1))(IMAGES),
    layer("ConstantPad1d", 2, 0.5)(IMAGES),
    layer("ZeroPad2d", 1)(IMAGES),
    layer("LPPool2d", 2, 2, ceil_mode=True)(IMAGES),
    layer("LocalResponseNorm", 4, 0.5)(IMAGES),
    layer("UpsamplingBilinear2d", scale_factor=2)(IMAGES),
    layer("UpsamplingNearest2d", (7, 7))(IMAGES),
    layer("Threshold", 0.1, 3.0)(IMAGES),
    layer("Softmax")(IMAGES),
    layer("Bilinear", 6, 3, 2)(IMAGES, normal(2, 4, 5, 3)),
    *(
        layer("EmbeddingBag", 6, 3, mode=mode, padding_idx=2)(np.array([1, 2, 5, 5, 2, 0, 3]), np.array([0, 4, 4, 5]))
        for mode in ("sum", "mean", "max")
    ),
    layer("AdaptiveLogSoftmaxWithLoss", 16, 9, [2, 5], 2.0)(normal(7, 16), np.array([0, 8, 3, 1, 5, 4, 2])),
    layer("Transformer", 8, 2, 1, 2, 12, 0.0, norm_first=True)(
        normal(5, 2, 8), normal(3, 2, 8), tgt_mask=np.triu(np.ones((3, 3), bool), 1)
    ),
    function("affine_grid", normal(2, 2, 3), (2, 1, 3, 4), True),
    function("affine_grid", normal(2, 3, 4), (2, 1, 2, 1, 3), False),
    function("lp_pool1d", IMAGES[0], float("inf"), 2),
    function("max_pool2d_with_indices", IMAGES, 2),
)

test_losses = cases(
    function("mse_loss", IMAGES, -IMAGES, False),
    function("cross_entropy", normal(3, 4), labels(4, 3), None, True, 1, False),
    layer("L1Loss", size_average=False)(IMAGES, -IMAGES),
    layer("TripletMarginWithDistanceLoss", swap=True)(normal(4, 3), normal(4, 3), normal(4, 3)),
    function("gaussian_nll_loss", IMAGES, Fixed(-IMAGES), 0.3, True),
    layer("CTCLoss")(LOGS, REPEATS, (12, 7, 3), (4, 3, 1)),
    layer("CTCLoss", 4, "none")(LOGS, np.array([0, 0, 3, 1]), (5, 12, 2), (3, 0, 1)),
    layer("CTCLoss", zero_infinity=True)(LOGS, REPEATS, (5, 7, 3), (4, 3, 1)),
)


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize("lengths", [[5, 3, 3, 1], [2, 4, 1, 3]])
def test_packed_sequences(kind, lengths):
    def build(fw):
        class Packing(fw.nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = getattr(fw.nn, kind)(2, 3, 2, batch_first=True, bidirectional=True)

            def forward(self, x, h):
                rnn = fw.nn.utils.rnn
                given = rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=lengths[0] == 5)
                output, state = self.layers(given, (h, -h) if kind == "LSTM" else h)
                return tuple(given), output.data, state, rnn.pad_packed_sequence(output, True, 7.0, 6)

        return Packing()

    compare_modules(build(pt), build(torch), "float64", (normal(4, 5, 2), normal(4, 4, 3)), {})


def test_lists_of_sequences():
    def lists(fw):
        def run(*sequences):
            rnn = fw.nn.utils.rnn
            padded = rnn.pad_sequence(sequences, padding_value=-1)
            back = rnn.unpad_sequence(padded.clone(), fw.asarray([2, 4, 1]))
            again = rnn.unpack_sequence(rnn.pack_sequence(sequences, enforce_sorted=False))
            return padded, rnn.pad_sequence(sequences, True, 2, "left"), tuple(back), tuple(again)

        return run

    compare_calls(lists(pt), lists(torch), "float64", (normal(2, 3), normal(4, 3), normal(1, 3)), {})


def removed(nn, module):
    if nn.utils.parametrize.is_parametrized(module):
        return nn.utils.parametrize.remove_parametrizations(module, "weight")
    return (nn.utils.remove_weight_norm if hasattr(module, "weight_g") else nn.utils.remove_spectral_norm)(module)


@pytest.mark.parametrize(
    "build",
    [
        lambda nn: nn.utils.weight_norm(nn.Conv1d(3, 4, 2)),
        lambda nn: nn.utils.weight_norm(nn.Conv1d(3, 4, 2), dim=None),
        lambda nn: nn.utils.spectral_norm(nn.ConvTranspose1d(3, 4, 2), n_power_iterations=2),
        lambda nn: nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 4, 2), dim=2),
        lambda nn: nn.utils.parametrizations.spectral_norm(nn.Linear(5, 4)),
        lambda nn: nn.utils.parametrizations.spectral_norm(nn.utils.parametrizations.weight_norm(nn.Linear(5, 4))),
        lambda nn: nn.utils.parametrize.register_parametrization(nn.Linear(5, 4), "weight", nn.Softplus()),
    ],
)
def test_derived_weights(build):
    ours, theirs, x = build(pt.nn), build(torch.nn), normal(2, 3, 5)
    assert type(ours).__name__ == type(theirs).__name__
    compare_modules(ours, theirs, "float64", (x,), {})
    ours, theirs = removed(pt.nn, ours), removed(torch.nn, theirs)
    assert (repr(ours), list(ours.state_dict())) == (repr(theirs), list(theirs.state_dict()))
    compare_calls(ours, theirs, "float64", (x,), {})


@pytest.mark.parametrize(
    ("name", "settings", "shape"),
    [
        ("LazyLinear", (3,), (2, 5)),
        ("LazyConv2d", (4, 2, 1, 0, 1, 2), (6, 3, 3)),
        ("LazyConvTranspose1d", (4, 2), (2, 3, 5)),
        ("LazyBatchNorm1d", (), (4, 3)),
        ("LazyInstanceNorm2d", (), (2, 3, 4, 4)),
    ],
)
def test_lazy_layers(name, settings, shape):
    ours, theirs = copy.deepcopy(getattr(pt.nn, name)(*settings)), getattr(torch.nn, name)(*settings)
    assert (repr(ours), list(ours.state_dict())) == (repr(theirs), list(theirs.state_dict()))
    ours(pt.ones(shape)), theirs(torch.ones(shape))
    assert repr(ours) == repr(theirs)
    compare_modules(ours, theirs, "float64", (normal(*shape),), {})


def test_parameters_as_a_vector_and_their_norm():
    def observe(fw):
        model, utils = fw.nn.Linear(2, 3), fw.nn.utils
        utils.vector_to_parameters(fw.arange(9.0), model.parameters())
        vector = utils.parameters_to_vector(model.parameters())
        (vector * vector).sum().backward()
        norm = utils.get_total_norm([weight.grad for weight in model.parameters()], 3)
        utils.clip_grads_with_norm_(model.parameters(), 2, norm)
        return model.weight, vector, norm, model.bias.grad, fw.nn.Transformer.generate_square_subsequent_mask(3)

    for pair in zip(observe(pt), observe(torch), strict=True):
        assert_same(*pair, "float32", "vector")


def test_state_dict_hooks_and_overrides():
    def observe(fw):
        class Doubling(fw.nn.Module):
            def __init__(self):
                super().__init__()
                self.kept, self.passing = fw.nn.Buffer(fw.ones(1)), fw.nn.Buffer(fw.ones(1), persistent=False)

            def _load_from_state_dict(self, state, prefix, *rest):
                state.pop(prefix + "obsolete")
                super()._load_from_state_dict(state, prefix, *rest)
                self.kept.mul_(2)

        def rename(old, new):
            return lambda _, state, prefix, *rest: state.update({prefix + new: state.pop(prefix + old)})

        seen, model = [], fw.nn.Sequential(fw.nn.Linear(1, 1), Doubling())
        model[0].register_state_dict_pre_hook(lambda _, *args: seen.append(args))
        model[0].register_state_dict_post_hook(rename("bias", "shift"))
        model[0].register_load_state_dict_pre_hook(rename("shift", "bias"))
        model.register_load_state_dict_post_hook(lambda _, keys: keys.unexpected_keys.remove("excused"))
        state = {key: value * 0 + 3 for key, value in model.state_dict().items()}
        model.load_state_dict(state | {"excused": 1, "1.obsolete": 2})
        return seen, {key: value.tolist() for key, value in model.state_dict().items()}, list(model[1]._buffers)

    assert observe(pt) == observe(torch)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("alpha_dropout", {"p": 0.3, "training": True}),
        ("feature_alpha_dropout", {"p": 0.6, "training": True}),
        ("rrelu", {"training": True}),
        ("gumbel_softmax", {"tau": 0.5}),
        ("gumbel_softmax", {"hard": True}),
        ("dropout2d", {}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_random_functions_have_the_same_moments(name, options):
    def moments(fw):
        fw.manual_seed(0)
        x = fw.asarray(np.tile(np.float32([-1, 0.5, 1]), (40_000, 1)))
        y = getattr(fw.nn.functional, name)(x, **options).numpy()
        return y.mean(0), y.std(0)

    np.testing.assert_allclose(moments(pt), moments(torch), atol=0.025)
