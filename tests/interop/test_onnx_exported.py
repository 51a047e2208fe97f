"""Small models of many families, as PyTorch's two exporters and ONNX Runtime's tools write them."""

import io
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import onnxruntime as ort
import pytest
import torch
import transformers as hf
from onnxruntime import quantization
from torch import nn
from torch.nn import functional as F

import onnx
import pelton as pt
from interop.onnx_oracle import Case, agree, gradients, normal, seeded  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore")
SIZES = [(2, 6), (3, 9), (4, 7)]
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}


class Wrapped(nn.Module):
    def __init__(self, call, *parts):
        super().__init__()
        self.call, self.parts = call, nn.ModuleList(parts)

    def forward(self, *inputs):
        return self.call(*self.parts, *inputs)


@dataclass
class Family:
    module: nn.Module
    # From a batch size and a length.
    inputs: Callable
    # For each input, the names of its open axes.
    axes: list = field(default_factory=lambda: [{0: "batch", 1: "length"}] * 2)


def tokens(batch, length):
    return torch.randint(1, 30, (batch, length)), (
        torch.arange(length) < torch.randint(3, length + 1, (batch, 1))
    ).long()


def last_state(model, *inputs):
    return model(*inputs).last_hidden_state


def images(module, side=None):
    axes = {0: "batch"} | ({} if side else {2: "height", 3: "width"})
    return Family(module, lambda b, n: (torch.randn(b, 3, side or 4 * n, side or 4 * n + 4),), [axes])


def sequences(module):
    return Family(module, lambda b, n: (torch.randn(b, n, 8),), [{0: "batch", 1: "length"}])


def bert():
    return Family(
        Wrapped(
            last_state,
            hf.BertModel(
                hf.BertConfig(vocab_size=30, max_position_embeddings=16, attn_implementation="eager", **SMALL), False
            ),
        ),
        tokens,
    )


def llama():
    def step(model, ids, mask, keys, values):
        past = hf.DynamicCache()
        past.update(keys, values, 0)
        logits = model(ids, mask, past_key_values=past).logits
        return logits, past.layers[0].keys, past.layers[0].values

    def inputs(b, n):
        return (
            tokens(b, n)[0],
            torch.ones(b, 2 * n - 2).long(),
            torch.randn(b, 2, n - 2, 4),
            torch.randn(b, 2, n - 2, 4),
        )

    config = hf.LlamaConfig(vocab_size=30, num_key_value_heads=2, **SMALL | {"num_attention_heads": 4})
    axes = [{0: "batch", 1: "length"}, {0: "batch", 1: "total"}, *[{0: "batch", 2: "past"}] * 2]
    return Family(Wrapped(step, hf.LlamaForCausalLM(config)), inputs, axes)


def t5():
    def call(model, ids, mask, targets):
        return model(ids, mask, decoder_input_ids=targets, use_cache=False).logits

    config = hf.T5Config(vocab_size=30, d_model=16, d_kv=4, d_ff=24, num_layers=1, num_heads=2)
    axes = [*[{0: "batch", 1: "length"}] * 2, {0: "batch", 1: "targets"}]
    return Family(
        Wrapped(call, hf.T5ForConditionalGeneration(config)), lambda b, n: (*tokens(b, n), tokens(b, n - 1)[0]), axes
    )


def wav2vec2():
    convolutions = {"conv_dim": (8, 8), "conv_stride": (3, 2), "conv_kernel": (5, 3), "num_conv_pos_embeddings": 4}
    config = hf.Wav2Vec2Config(num_conv_pos_embedding_groups=2, mask_time_prob=0, **convolutions, **SMALL)
    return Family(
        Wrapped(last_state, hf.Wav2Vec2Model(config)),
        lambda b, n: (torch.randn(b, 11 * n),),
        [{0: "batch", 1: "samples"}],
    )


def vit():
    return images(Wrapped(last_state, hf.ViTModel(hf.ViTConfig(image_size=16, patch_size=4, **SMALL), False)), 16)


def swin():
    config = hf.SwinConfig(image_size=16, patch_size=2, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=4)
    return images(Wrapped(last_state, hf.SwinModel(config, False)), 16)


def mobile():
    def call(stem, excite, head, x):
        x = stem(x)
        return head(torch.cat([x + x * excite(x), F.avg_pool2d(x, 3, 1, 1)], 1))

    stem = nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU6(), nn.Conv2d(8, 8, 3, 1, 1, groups=8), nn.Hardswish()
    )
    excite = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Sigmoid())
    return images(Wrapped(call, stem, excite, nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5))))


def unet():
    def call(down, middle, up, x):
        near = down(x)
        far = middle(near)
        doubled = F.interpolate(far, scale_factor=2.0)
        return up(torch.cat([near, doubled, F.interpolate(far, near.shape[2:], mode="bilinear")], 1))

    down = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 4), nn.SiLU())
    middle = nn.Sequential(
        nn.MaxPool2d(2), nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.InstanceNorm2d(4, affine=True), nn.PReLU()
    )
    return images(Wrapped(call, down, middle, nn.Sequential(nn.ConvTranspose2d(12, 8, 4, 2, 1), nn.PixelShuffle(2))))


def recurrent():
    lstm, gru = nn.LSTM(8, 6, 2, batch_first=True, bidirectional=True), nn.GRU(12, 5, batch_first=True)
    return sequences(Wrapped(lambda lstm, gru, x: gru(lstm(x)[0]), lstm, gru))


def branching():
    def call(up, down, x):
        return torch.cond(x.sum() > 0, lambda x: up(x).tanh(), lambda x: down(x).relu(), (x,))

    return sequences(Wrapped(call, nn.Linear(8, 8), nn.Linear(8, 8)))


def bloom():
    def call(model, ids, mask):
        return model(ids, attention_mask=mask, use_cache=False).last_hidden_state

    return Family(
        Wrapped(call, hf.BloomModel(hf.BloomConfig(vocab_size=30, hidden_size=24, n_layer=1, n_head=6))), tokens
    )


def segformer():
    stages = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 16], "patch_sizes": [7, 3], "strides": [4, 2]}
    config = hf.SegformerConfig(num_encoder_blocks=2, num_attention_heads=[1, 2], mlp_ratios=[2, 2], **stages)
    return images(Wrapped(last_state, hf.SegformerModel(config)))


def number_the_weights(module):
    """Gives each element a value of its own, by which it is found however an exporter has arranged it."""
    parameters = {name: x for name, x in module.named_parameters() if x.requires_grad}
    count = sum(x.numel() for x in parameters.values())
    values = ((torch.randperm(count) + 0.37) / count - 0.5) * 0.6
    for (name, x), own in zip(parameters.items(), values.split([x.numel() for x in parameters.values()]), strict=True):
        x.data.copy_(own.view_as(x) + (x.ndim == 1 and name.endswith("weight")))


def export(family, dynamo, opset):
    example = family.inputs(*SIZES[0])
    names = [f"x{at}" for at in range(len(example))]
    if dynamo:
        shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in family.axes)
        options = {"dynamic_shapes": (shapes,), "opset_version": opset, "input_names": names, "verbose": False}
        return torch.onnx.export(family.module, example, **options).model_proto.SerializeToString()
    file, axes = io.BytesIO(), dict(zip(names, family.axes, strict=True))
    torch.onnx.export(
        family.module, example, file, dynamo=False, opset_version=opset, input_names=names, dynamic_axes=axes
    )
    return file.getvalue()


@cache
def exported(make, dynamo, opset):
    """The module, and its file with a feed of each size."""
    torch.manual_seed(0)
    family = make()
    number_the_weights(family.module.eval())
    feeds = [{f"x{at}": x.numpy() for at, x in enumerate(family.inputs(*sizes))} for sizes in SIZES]
    model = export(family, dynamo, opset)
    return family.module, [Case(model, feed) for feed in feeds]


def flat(arrays):
    return np.concatenate([np.ravel(x) for x in arrays])


def check_training(module, case, folded=()):
    """`folded` are the names of parameters that the exporter has merged with others, or left out."""
    inputs = {name: torch.tensor(x, requires_grad=x.dtype.kind == "f") for name, x in case.feed.items()}
    results = module(*inputs.values())
    first = results[0] if isinstance(results, tuple) else results
    weight = normal(*first.shape)
    module.zero_grad()
    (first * torch.tensor(weight)).sum().backward()
    theirs = [
        x for name, x in module.named_parameters() if x.grad is not None and not any(part in name for part in folded)
    ]
    values, expected = flat(x.detach() for x in theirs), flat(x.grad for x in theirs)
    order = values.argsort()
    values, expected = values[order], expected[order]

    loaded = pt.onnx.load(case.model)
    own = {name: x.numpy() for name, x in loaded.named_parameters() if np.isin(x.numpy(), values).all()}
    assert folded or own.keys() == dict(loaded.named_parameters()).keys()
    assert not [name for name, x in loaded.named_buffers() if x.size > 1 and np.isin(x.numpy(), values).all()]
    for jit in False, True:
        found = gradients(loaded, case.feed, lambda results: (results[0] * pt.asarray(weight)).sum(), jit)
        summed = np.bincount(values.searchsorted(flat(own.values())), flat(found[name] for name in own), len(values))
        pairs = [(summed, expected), *((found[name], x.grad.numpy()) for name, x in inputs.items() if x.requires_grad)]
        for got, wanted in pairs:
            np.testing.assert_allclose(got, wanted, atol=2e-4 * np.abs(wanted).max())


FOLDED = {mobile: ["parts.0.0", "parts.0.1"], wav2vec2: ["parametrizations"]}
EXPORTS = [
    (bert, False, 14),
    (llama, False, 17),
    (llama, True, 18),
    (bert, True, 23),
    (t5, False, 14),
    (wav2vec2, False, 14),
    (vit, True, 18),
    (swin, False, 17),
    (mobile, False, 13),
    (unet, False, 11),
    (unet, True, 21),
    (recurrent, False, 9),
    (branching, True, 18),
    (bloom, False, 11),
    (segformer, False, 17),
]


@pytest.mark.parametrize(("make", "dynamo", "opset"), EXPORTS)
def test_it_compiles_once_and_gives_onnx_runtimes_results(make, dynamo, opset):
    agree(*exported(make, dynamo, opset)[1])


@pytest.mark.parametrize(("make", "dynamo", "opset"), EXPORTS)
def test_it_has_pytorchs_parameters_and_gradients(make, dynamo, opset):
    module, cases = exported(make, dynamo, opset)
    check_training(module, cases[1], FOLDED.get(make, ()))


def rewritten(cases, folder, rewrite, operators):
    """The cases with the file that a tool makes of theirs, which must have these operators."""
    (folder / "in.onnx").write_bytes(cases[0].model)
    rewrite(str(folder / "in.onnx"), str(folder / "out.onnx"))
    model = (folder / "out.onnx").read_bytes()
    assert operators <= {node.op_type for node in onnx.load_from_string(model).graph.node}
    return [Case(model, case.feed) for case in cases]


def optimize(source, target):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = target
    ort.InferenceSession(source, options)


def fuse_transformer(source, target):
    from onnxruntime.transformers import optimizer

    optimizer.optimize_model(source, "bert", 2, 16, opt_level=0).save_model_to_file(target)


@pytest.mark.parametrize(
    ("make", "opset", "rewrite", "operators"),
    [
        (bert, 14, optimize, {"BiasGelu", "FusedMatMul"}),
        (bert, 14, fuse_transformer, {"SkipLayerNormalization", "BiasGelu"}),
        (llama, 17, optimize, {"SimplifiedLayerNormalization", "QuickGelu"}),
        (mobile, 13, optimize, {"FusedConv"}),
    ],
)
def test_an_optimized_file_runs_and_trains(make, opset, rewrite, operators, tmp_path):
    module, cases = exported(make, False, opset)
    cases = rewritten(cases, tmp_path, rewrite, operators)
    agree(*cases)
    check_training(module, cases[1], FOLDED.get(make, ()))


@pytest.mark.parametrize(
    ("make", "opset", "form", "operators"),
    [
        (mobile, 13, "QDQ", {"QuantizeLinear", "Conv"}),
        (mobile, 13, "QOperator", {"QLinearConv", "QLinearAdd", "QLinearConcat", "QGemm"}),
        (bert, 14, "QOperator", {"QLinearMatMul", "QLinearSoftmax"}),
        (bert, 14, None, {"MatMulInteger"}),
        (recurrent, 13, None, {"DynamicQuantizeLSTM"}),
    ],
)
def test_a_quantized_file_runs(make, opset, form, operators, tmp_path):
    """A number that rounds the other way moves a result by a step or two of its 255."""
    cases = exported(make, False, opset)[1]

    class Reader(quantization.CalibrationDataReader):
        feeds = iter(case.feed for case in cases)

        def get_next(self):
            return next(self.feeds, None)

    def quantize(source, target):
        if form is None:
            return quantization.quantize_dynamic(source, target, reduce_range=True)
        types = {"activation_type": quantization.QuantType.QUInt8, "per_channel": True, "reduce_range": True}
        return quantization.quantize_static(source, target, Reader(), quantization.QuantFormat[form], **types)

    agree(*rewritten(cases, tmp_path, quantize, operators), tolerance=2.5 / 255)
