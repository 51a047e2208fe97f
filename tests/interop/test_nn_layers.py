"""Layers and their functions against PyTorch."""

import itertools

import numpy as np

from interop.nn_oracle import Fixed, cases, function, labels, layer, model, normal, unit

KINKS = np.array([-200, -30, -6, -3, -1, -0.5, -1e-3, 0, 1e-3, 0.5, 1, 3, 6, 20, 30, 200.0])
LINE, IMAGE, VOLUME = normal(2, 4, 11), normal(2, 4, 7, 10), normal(2, 4, 5, 6, 7)
BY_AXES = {1: LINE, 2: IMAGE, 3: VOLUME}
TIES = labels(2, 2, 3, 7, 10).astype(float)
WORDS = np.array([[1, 0, 4, 4], [2, 4, 0, 1]])

test_dense = cases(
    layer("Linear", 11, 3)(LINE),
    layer("Linear", 5, 3, bias=False)(normal(5)),
    layer("Linear", 5, 3)(normal(0, 5)),
    function("linear", normal(3, 5), normal(2, 5), normal(2)),
    layer("Embedding", 5, 3)(WORDS),
    layer("Embedding", 5, 3)(np.array(2, np.int32)),
    layer("Embedding", 5, 3)(WORDS[:0]),
    layer("Embedding", 5, 3, padding_idx=-1)(WORDS),
    layer("Embedding", 5, 3, max_norm=0.7, norm_type=1.0)(WORDS[:1, :3]),
    layer("Embedding", 5, 3, padding_idx=0, scale_grad_by_freq=True)(WORDS),
    model(lambda fw: fw.nn.Embedding.from_pretrained(fw.ones((5, 2))))(WORDS),
    model(lambda fw: fw.nn.Embedding.from_pretrained(fw.ones((5, 2)), freeze=False, padding_idx=1))(WORDS),
    function("one_hot", WORDS),
    function("one_hot", WORDS, 7),
)

test_shapes = cases(
    layer("Identity", 3, unused=True)(LINE),
    layer("Flatten")(IMAGE),
    layer("Flatten", 0, 2)(IMAGE),
    layer("Unflatten", -1, (2, -1))(IMAGE),
    model(lambda fw: fw.nn.Sequential(fw.nn.Linear(11, 3), fw.nn.ReLU(True), fw.nn.Sequential(fw.nn.Flatten())))(LINE),
    function("pad", IMAGE, (1, 2)),
    function("pad", IMAGE, (1, -2, -1, 3, 0, 1), value=2.5),
    *(
        function("pad", x, (2, 3, 0, 1, 4, 2)[: 2 * n], mode)
        for n, x in BY_AXES.items()
        for mode in ("reflect", "replicate", "circular")
    ),
    *(function("pad", IMAGE, (-2, 3, 1, -1), mode) for mode in ("reflect", "replicate", "circular")),
)

test_activations = cases(
    *(
        layer(name)(KINKS)
        for name in [
            *("ReLU", "ReLU6", "LeakyReLU", "PReLU", "ELU", "SELU", "CELU", "GELU", "SiLU", "Mish", "Sigmoid"),
            *("LogSigmoid", "Tanh", "Hardtanh", "Hardswish", "Softplus", "Softsign", "GLU"),
        ]
    ),
    layer("LeakyReLU", 0.3)(KINKS),
    layer("ELU", 0.3)(KINKS),
    layer("CELU", 0.5)(KINKS),
    layer("Hardtanh", -3.0, 0.5)(KINKS),
    layer("Softplus", 2.0, 1.0)(KINKS),
    layer("GELU", "tanh")(KINKS),
    layer("PReLU", 4)(IMAGE),
    layer("GLU", 1)(IMAGE),
    layer("Softmax", 1)(IMAGE),
    layer("LogSoftmax", -1)(KINKS),
    *(
        function(name, Fixed([np.nan, np.inf, -np.inf]))
        for name in ("relu", "relu6", "elu", "softplus", "logsigmoid", "hardsigmoid")
    ),
    *(
        model(lambda fw, name=name: fw.nn.Sequential(fw.nn.Linear(11, 5), getattr(fw.nn, name)(inplace=True)), name)(
            LINE
        )
        for name in ("ReLU", "ReLU6", "LeakyReLU", "ELU", "SELU", "CELU", "SiLU", "Mish", "Hardtanh", "Hardswish")
    ),
    *(
        layer(f"Dropout{kind}", p)(x)
        for kind, x in [("", LINE), ("1d", LINE), ("2d", IMAGE), ("3d", VOLUME)]
        for p in (0.0, 1.0)
    ),
)

# Even in float64, PyTorch's slope is 1/6 rounded to float32.
test_hardsigmoid = cases(layer("Hardsigmoid")(KINKS), dtypes=["float32"])

test_convolution = cases(
    *(
        layer(f"Conv{n}d", 4, 6, **options)(x)
        for n, x in BY_AXES.items()
        for options in [
            {"kernel_size": 3},
            {"kernel_size": 1, "bias": False},
            {"kernel_size": 3, "stride": 2, "padding": 2, "dilation": 2, "groups": 2},
            {"kernel_size": 4, "padding": "same"},
            {"kernel_size": 2, "padding": "same", "dilation": 3, "padding_mode": "reflect"},
            {"kernel_size": 3, "padding": "valid", "stride": 2},
            {"kernel_size": 3, "padding": 2, "padding_mode": "circular"},
            {"kernel_size": 3, "padding": 1, "padding_mode": "replicate"},
        ]
    ),
    *(layer(f"Conv{n}d", 4, 8, 3, groups=4)(x[0]) for n, x in BY_AXES.items()),
    layer("Conv2d", 4, 2, (3, 2), (1, 2), (0, 1), (2, 1))(IMAGE),
    layer("Conv2d", 4, 2, 3)(IMAGE[:0]),
    *(function(f"conv{n}d", x, normal(6, 2, *[2] * n), normal(6), 2, 1, 2, 2) for n, x in BY_AXES.items()),
    *(
        layer(f"ConvTranspose{n}d", 4, 6, **options)(x)
        for n, x in BY_AXES.items()
        for options in [
            {"kernel_size": 3},
            {"kernel_size": 2, "stride": 2, "bias": False},
            {"kernel_size": 3, "stride": 3, "padding": 2, "output_padding": 1, "dilation": 2, "groups": 2},
        ]
    ),
    layer("ConvTranspose2d", 4, 2, 3, 2, 1)(IMAGE, output_size=[14, 19]),
    layer("ConvTranspose2d", 4, 2, 3, 2, 1)(IMAGE, output_size=[2, 2, 13, 20]),
    layer("ConvTranspose2d", 4, 2, (3, 1), (2, 1))(IMAGE[0], output_size=[16, 10]),
    *(function(f"conv_transpose{n}d", x[0], normal(4, 3, *[2] * n), None, 2, 1, 1, 2, 3) for n, x in BY_AXES.items()),
)

test_pooling = cases(
    *(
        case
        for n, x in BY_AXES.items()
        for case in [
            layer(f"MaxPool{n}d", 2)(x),
            layer(f"MaxPool{n}d", 3, 2, 1, ceil_mode=True, return_indices=True)(x),
            layer(f"MaxPool{n}d", 2, 1, dilation=2, return_indices=True)(x[0]),
            layer(f"AvgPool{n}d", 2)(x[0]),
            layer(f"AvgPool{n}d", 3, 2, 1, ceil_mode=True)(x),
            layer(f"AvgPool{n}d", 3, 2, 1, ceil_mode=True, count_include_pad=False)(x),
            *(layer(f"AdaptiveAvgPool{n}d", size)(x) for size in (1, 3, 4, 13)),
            *(layer(f"AdaptiveMaxPool{n}d", size, True)(x) for size in (1, 3, 4, 13)),
            function(f"max_pool{n}d", x, 3, 2, 1, 1, True),
            function(f"avg_pool{n}d", x, 3, 2, 1, True, False),
            function(f"adaptive_max_pool{n}d", x[0], 2),
            function(f"adaptive_avg_pool{n}d", x[0], 2),
        ]
    ),
    layer("AvgPool2d", (3, 2), (1, 2), divisor_override=5)(IMAGE),
    layer("AdaptiveAvgPool2d", (None, 5))(IMAGE),
    layer("AdaptiveMaxPool2d", (3, None))(IMAGE),
    layer("MaxPool2d", 3, 2, return_indices=True)(TIES),
    layer("AdaptiveMaxPool2d", (3, 4), True)(TIES),
)

SMOOTH = [("linear", LINE), ("bilinear", IMAGE), ("bicubic", IMAGE), ("trilinear", VOLUME)]
RESIZINGS = [{"size": 1}, {"size": 4}, {"size": 17}, {"scale_factor": 2}, {"scale_factor": 0.6}, {"scale_factor": 1.7}]
test_interpolation = cases(
    *(
        function("interpolate", x, mode=mode, **resizing)
        for mode, x, resizing in itertools.product(("nearest", "nearest-exact", "area"), BY_AXES.values(), RESIZINGS)
    ),
    *(
        function("interpolate", x, mode=mode, align_corners=corners, **resizing)
        for (mode, x), corners, resizing in itertools.product(SMOOTH, (False, True), RESIZINGS)
    ),
    *(
        function("interpolate", IMAGE, mode=mode, align_corners=corners, antialias=True, **resizing)
        for mode, corners, resizing in itertools.product(("bilinear", "bicubic"), (False, True), RESIZINGS)
    ),
    function("interpolate", IMAGE, scale_factor=(1.7, 0.6), mode="bilinear", recompute_scale_factor=True),
    function("interpolate", IMAGE, size=(7, 10), mode="bicubic"),
    function("interpolate", labels(256, 1, 2, 5, 5).astype(np.uint8), size=(3, 8)),
    layer("Upsample", scale_factor=2)(IMAGE),
    layer("Upsample", (3, 12), mode="bilinear", align_corners=True)(IMAGE),
)

test_normalization = cases(
    *(
        layer(f"{kind}Norm{n}d", 4, **options)(x * 2 + 1)
        for kind in ("Batch", "Instance")
        for n, x in BY_AXES.items()
        for options in [
            {},
            {"affine": True, "track_running_stats": True, "momentum": 0.3, "eps": 0.1},
            {"affine": False, "track_running_stats": True, "momentum": None},
            {"affine": True, "track_running_stats": False, "bias": False},
        ]
    ),
    layer("BatchNorm1d", 4)(normal(5, 4)),
    layer("InstanceNorm2d", 4, affine=True)(IMAGE[0]),
    function("batch_norm", IMAGE, Fixed(normal(4)), Fixed(unit(4)), normal(4), normal(4)),
    function("batch_norm", IMAGE, None, None, None, normal(4), True),
    function("instance_norm", IMAGE, weight=normal(4)),
    layer("LayerNorm", 10)(IMAGE),
    layer("LayerNorm", (7, 10), 0.1, bias=False)(IMAGE),
    layer("LayerNorm", [4, 11], elementwise_affine=False)(LINE),
    layer("LayerNorm", 10)(IMAGE[:0]),
    layer("RMSNorm", 10)(IMAGE * 1e-3),
    layer("RMSNorm", (7, 10), 0.1, False)(IMAGE),
    *(layer("GroupNorm", groups, 4)(IMAGE) for groups in (1, 2, 4)),
    layer("GroupNorm", 2, 8, 0.1, False)(normal(3, 8)),
)

test_distances = cases(
    *(function("normalize", LINE, p, dim) for p, dim in [(2, 1), (1, -1), (3, (1, 2)), (np.inf, 0)]),
    function("normalize", np.zeros((2, 3)), eps=0.1),
    layer("CosineSimilarity")(LINE, normal(2, 4, 11)),
    layer("CosineSimilarity", -1)(LINE, normal(4, 1)),
    function("cosine_similarity", np.zeros((2, 3)), normal(2, 3), eps=0.1),
    layer("PairwiseDistance")(LINE, normal(11)),
    layer("PairwiseDistance", 1, keepdim=True)(LINE, normal(4, 11)),
)
