"""The com.microsoft operators, against ONNX Runtime."""

from functools import partial
from itertools import product

import ml_dtypes
import numpy as np
import pytest

import onnx
import pelton as pt
from interop.onnx_oracle import (
    MICROSOFT,
    agree,
    assert_same,
    check_gradients,
    integers,
    node,
    normal,
    runtime,
    seeded,  # noqa: F401
    stored,
    uniform,
)

ms = partial(node, domain=MICROSOFT)
SIZES = [(2, 5), (3, 7)]


def weight(*shape, dtype=np.float32):
    return stored(normal(*shape) / 2, dtype)


def scale(*shape):
    return stored(uniform(0.01, 0.05, *shape))


def codes(dtype, *shape, low=0, high=256):
    """Signed ones are half as large, since ONNX Runtime's products of them saturate on some processors."""
    values = integers(low, high, *shape)
    return (values if dtype == np.uint8 else values // 2 - 64).astype(dtype)


def zero_point(dtype, *shape):
    return stored(codes(dtype, *shape, low=100, high=150))


def check(make, parameters=None, **options):
    cases = [make(*sizes) for sizes in SIZES]
    agree(*cases, **options)
    if parameters is not None:
        check_gradients(cases[0], parameters)


def run(case):
    return pt.onnx.InferenceSession(case.model).run(None, case.feed)


@pytest.mark.parametrize(
    ("op", "has_bias", "attributes"),
    [
        ("Gelu", False, {}),
        ("FastGelu", False, {}),
        ("FastGelu", True, {}),
        ("BiasGelu", True, {}),
        ("QuickGelu", False, {}),
        ("QuickGelu", False, {"alpha": 1.0}),
    ],
)
def test_gelus(op, has_bias, attributes):
    check(lambda *sizes: ms(op, normal(*sizes, 8), *[weight(8)] * has_bias, **attributes), [1] * has_bias)


@pytest.mark.parametrize("flags", list(product([0, 1], repeat=4)))
def test_fused_matmul(flags):
    def factor(shape, turns, rotates):
        x = normal(*shape).swapaxes(-1, -2) if turns else normal(*shape)
        return np.moveaxis(x, -2, 0) if rotates else x

    attributes = dict(zip(["transA", "transBatchA", "transB", "transBatchB"], flags, strict=True))
    check(
        lambda b, n: ms(
            "FusedMatMul", factor((b, 4, n, 6), *flags[:2]), factor((b, 4, 6, 3), *flags[2:]), alpha=0.3, **attributes
        ),
        [],
    )


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Relu", []), ("Tanh", []), ("LeakyRelu", [0.2]), ("Clip", [-1.0, 2.0]), ("HardSigmoid", [0.3, 0.4])],
)
def test_fused_conv_and_gemm(activation, parameters):
    listed = {"activation_params": parameters} if parameters else {}
    conv = partial(ms, "FusedConv", activation=activation, pads=[1] * 4, **listed)
    check(
        lambda b, n: conv(normal(b, 3, n, n), weight(4, 3, 3, 3), weight(4), normal(b, 4, n, n)),
        [1, 2] if activation == "Tanh" else None,
    )
    if activation != "Clip":
        named = dict(zip(["activation_alpha", "activation_beta"], parameters, strict=False))
        check(
            lambda _, n: ms(
                "FusedGemm", normal(n, 6), weight(4, 6), weight(4), transB=1, activation=activation, **named
            )
        )


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("op", "count"), [("", 1), ("", 2), ("", 3), ("Simplified", 1), ("Simplified", 2)])
def test_skip_normalization(op, count, dtype):
    def make(b, n):
        skip = normal(*([b] if count > 1 else []), n, 8, dtype=dtype)
        weights = [weight(8, dtype=dtype) for _ in range(count)]
        return ms(
            f"Skip{op}LayerNormalization",
            normal(b, n, 8, dtype=dtype),
            skip,
            *weights,
            outputs=["y", "", "", "sum"],
            epsilon=0.01,
        )

    check(make, range(2, 2 + count) if dtype == np.float32 else None)


@pytest.mark.parametrize("shape", [(8,), (3, 8)])
def test_simplified_normalization_is_in_the_default_domain(shape):
    check(
        lambda _, n: node("SimplifiedLayerNormalization", normal(n, 3, 8), weight(*shape), axis=-len(shape), outputs=2),
        [1],
    )


@pytest.mark.parametrize(("has_segments", "has_rest"), list(product([False, True], repeat=2)))
def test_embed_normalization(has_segments, has_rest):
    def make(b, n):
        ids = partial(integers, 0, dtype=np.int32)
        segments, table = (ids(2, b, n), weight(2, 8)) if has_segments else (None, None)
        rest = [(np.arange(n) < integers(1, n, b, 1)).astype(np.int32), ids(9, b, n)] * has_rest
        return ms(
            "EmbedLayerNormalization",
            ids(11, b, n),
            segments,
            weight(11, 8),
            weight(9, 8),
            table,
            weight(8),
            weight(8),
            *rest,
            outputs=3,
        )

    check(make, [2, 3, 5, 6] + [4] * has_segments)


def test_quantized_embed_normalization():
    weights = [stored(codes(np.uint8, *shape)) for shape in [(11, 8), (9, 8), (2, 8), (8,), (8,)]]
    scaling = [scale() for _ in weights] + [zero_point(np.uint8) for _ in weights]

    def make(b, n):
        ids, segments = (integers(0, high, b, n, dtype=np.int32) for high in (11, 2))
        return ms("QEmbedLayerNormalization", ids, segments, *weights, np.ones_like(ids), *scaling, outputs=2)

    check(make)


def mask(form, batch, queries, keys):
    masks = {
        None: None,
        "ends": integers(1, keys + 1, batch),
        "ends and starts": np.concatenate(
            [integers(keys // 2 + 1, keys + 1, batch), integers(0, keys // 2 + 1, batch)]
        ),
        "keys": integers(0, 2, batch, keys) | (np.arange(keys) == 0),
        "pairs": integers(0, 2, batch, queries, keys) | (np.arange(keys) == 0),
    }
    return form and masks[form].astype(np.int32)


@pytest.mark.parametrize(
    ("form", "past", "attributes"),
    [
        (None, 0, {"qkv_hidden_sizes": [6, 6, 12]}),
        (None, 0, {"unidirectional": 1, "scale": 0.3}),
        ("ends", 0, {}),
        ("ends and starts", 0, {"mask_filter_value": -2.0}),
        ("keys", 3, {"unidirectional": 1}),
        ("pairs", 3, {}),
    ],
)
def test_attention(form, past, attributes):
    def make(b, n):
        rest = [mask(form, b, n, past + n), normal(2, b, 2, past, 4) if past else None]
        bias = None if past else normal(1, 2, n, n)
        return ms(
            "Attention",
            normal(b, n, 6),
            weight(6, 24),
            weight(24),
            *rest,
            bias,
            num_heads=2,
            outputs=1 + bool(past),
            **attributes,
        )

    check(make, [1, 2])


@pytest.mark.parametrize("form", [None, "ends", "keys", "pairs"])
@pytest.mark.parametrize(("past", "is_causal"), [(0, 0), (0, 1), (3, 0), (3, 1)])
def test_multi_head_attention(form, past, is_causal):
    def make(b, n):
        keys = n if is_causal or past else n + 2
        operands = [normal(b, n, 8), normal(b, keys, 8), normal(b, keys, 8), weight(24)]
        rest = [mask(form, b, n, past + keys), normal(b, 1, n, past + keys)]
        pasts = [normal(b, 2, past, 4) for _ in range(2 if past else 0)]
        return ms(
            "MultiHeadAttention",
            *operands,
            *rest,
            *pasts,
            num_heads=2,
            unidirectional=is_causal,
            outputs=3 if past else 1,
        )

    check(make, [3])
    agree(make(2, 1))


def test_multi_head_attention_takes_keys_that_are_split_and_gives_scores():
    check(
        lambda b, n: ms(
            "MultiHeadAttention", normal(b, n, 8), normal(b, 2, 6, 4), normal(b, 2, 6, 4), weight(24), num_heads=2
        ),
        [3],
    )
    case = ms(
        "MultiHeadAttention",
        *normal(3, 2, 5, 8),
        None,
        None,
        normal(2, 2, 5, 5),
        *normal(2, 2, 2, 0, 4),
        num_heads=2,
        outputs=4,
    )
    model = onnx.load_from_string(case.model)
    model.graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    case.model = model.SerializeToString()
    agree(case, compilations=None)


def test_multi_head_attention_takes_packed_inputs():
    packed, attend = normal(2, 5, 2, 3, 4), partial(ms, "MultiHeadAttention", num_heads=2)
    apart = attend(*(packed[:, :, :, at].reshape(2, 5, 8) for at in range(3)))
    expected = runtime(apart.model).run(None, apart.feed)
    assert_same(run(attend(packed)), expected)
    assert_same(run(attend(apart.feed["x0"], packed[:, :, :, 1:])), expected)


def rotary_tables(pairs):
    angles = np.outer(np.arange(24), 100.0 ** -np.linspace(0, 1, pairs))
    return [stored(function(angles), np.float32) for function in (np.cos, np.sin)]


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("is_offset", [False, True])
@pytest.mark.parametrize(("rank", "turned"), [(3, 0), (3, 4), (4, 0), (4, 4)])
def test_rotary_embedding(interleaved, is_offset, rank, turned):
    def make(b, n):
        x, positions = (
            normal(b, n, 24) if rank == 3 else normal(b, 3, n, 8),
            integers(0, 9, *([1] if is_offset else [b, n])),
        )
        attributes = {"rotary_embedding_dim": turned, "num_heads": 3} if turned else {}
        return ms(
            "RotaryEmbedding", x, positions, *rotary_tables((turned or 8) // 2), interleaved=interleaved, **attributes
        )

    check(make, [])


def grouped(batch, new, ends, room=None, packed=False, extra=None, **attributes):
    """A step that brings the rows' caches to `ends`. Without `room`, the cache grows."""
    total, widths = max(*ends, new), [64, 32, 32]
    operands = [normal(batch, new, 128), None, None] if packed else [normal(batch, new, n) for n in widths]
    pasts = normal(2, batch, 2, room or total - new, 16)
    pasts *= (np.arange(pasts.shape[3]) < np.array(ends)[:, None] - new)[:, None, :, None]
    extras = {
        None: [],
        "positions": [integers(0, 9, batch, new)],
        "bias": [None, normal(batch, 1, new, total)],
        "sink": [None, None, weight(4)],
    }
    tables = rotary_tables(8) if "do_rotary" in attributes else [None, None]
    lens = [np.int32(ends) - 1, np.int32(total)]
    return ms(
        "GroupQueryAttention",
        *operands,
        *pasts,
        *lens,
        *tables,
        *extras[extra],
        num_heads=4,
        kv_num_heads=2,
        outputs=3,
        **attributes,
    )


@pytest.mark.parametrize("room", [None, 16])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"packed": True, "do_rotary": 1},
        {"do_rotary": 1, "rotary_interleaved": 1},
        {"do_rotary": 1, "extra": "positions"},
        {"local_window_size": 3},
        {"softcap": 2.0, "scale": 0.5, "extra": "bias"},
        {"smooth_softmax": 1},
        {"extra": "sink"},
        {"causal": 0},
    ],
    ids=str,
)
def test_group_query_attention(room, options):
    make = partial(grouped, room=room, **options)
    agree(make(2, 2, [2, 2]), make(3, 5, [5] * 3), make(3, 1, [6, 9, 4]), make(1, 3, [8]), compilations=2)
    # This step fills the buffer, since the rows past its end are unspecified.
    check_gradients(make(1, 3, [room or 8]), [11] if options.get("extra") == "sink" else [])


@pytest.mark.parametrize("room", [4, 6, 16])
@pytest.mark.parametrize(("new", "ends"), [(3, [3]), (9, [9]), (1, [5, 7, 12]), (1, [10]), (3, [8]), (8, [13])])
def test_group_query_attention_with_a_sliding_cache(room, new, ends):
    case = grouped(len(ends), new, ends, room, local_window_size=4, sliding_window_cache=1, do_rotary=1)
    (found, *caches), (expected, *their_caches) = run(case), runtime(case.model).run(None, case.feed)
    assert_same([found], [expected])
    for row, end in enumerate(ends):
        held = end if end <= room else end + (room - 3) * ((room - end) // (room - 3))
        assert_same([y[row, :, :held] for y in caches], [y[row, :, :held] for y in their_caches])


def test_group_query_attention_with_a_padded_prompt_and_rubbish_in_its_buffer():
    case = grouped(2, 5, [5, 3], room=8, do_rotary=1)
    expected = runtime(case.model).run(None, case.feed)
    case.feed["x3"][:] = case.feed["x4"][:] = np.nan
    for row, end in enumerate([5, 3]):
        assert_same([y[row, ..., :end, :] for y in run(case)], [y[row, ..., :end, :] for y in expected])


@pytest.mark.parametrize("has_positions", [False, True])
def test_group_query_attention_with_a_padded_chunk(has_positions):
    """The total is then only a bound, which may equal the chunk's length by chance."""
    counts, ids = np.int32([2, 3]), integers(0, 9, 2, 4) if has_positions else None
    operands = [*(normal(2, 4, width) for width in (64, 32, 32)), *normal(2, 2, 2, 8, 16), np.int32([3, 2])]
    for total in (4, 8):
        inputs = [*operands, np.int32(total), *rotary_tables(8), ids, *[None] * 6, counts]
        case = ms("GroupQueryAttention", *inputs, num_heads=4, kv_num_heads=2, do_rotary=1, outputs=3)
        (ours, *_), (theirs, *_) = run(case), runtime(case.model).run(None, case.feed)
        for row, count in enumerate(counts):
            assert_same([ours[row, :count]], [theirs[row, :count]])


def test_group_query_attention_refuses_a_length_beyond_the_total():
    case = grouped(1, 1, [4])
    case.feed["x5"] += 3
    with pytest.raises(IndexError, match="GroupQueryAttention"):
        run(case)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zero", [None, "packed", "float"])
@pytest.mark.parametrize("depth", [64, 40])
def test_matmul_n_bits(bits, zero, depth):
    blocks = -(-depth // 16)
    packed, scales = codes(np.uint8, 6, blocks, 2 * bits), scale(6, blocks)
    zeros = {None: None, "packed": stored(codes(np.uint8, 6, -(-blocks * bits // 8))), "float": weight(6, blocks)}[zero]
    multiply = partial(ms, "MatMulNBits", K=depth, N=6, bits=bits, block_size=16)
    if (bits, zero) != (8, "float"):
        check(lambda *sizes: multiply(normal(*sizes, depth), stored(packed), scales, zeros, None, weight(6)), [5])
        return
    # ONNX Runtime lacks this one.
    x, matrix = normal(3, depth), (packed - zeros.array[..., None]) * scales.array[..., None]
    assert_same(run(multiply(x, stored(packed), scales, zeros)), [x @ matrix.reshape(6, -1)[:, :depth].T])


def test_matmul_n_bits_with_groups_in_any_order():
    packed, scales, groups, x = codes(np.uint8, 6, 4, 8), scale(6, 4), integers(0, 4, 64, dtype=np.int32), normal(3, 64)
    matrix = (np.stack([packed & 15, packed >> 4], -1).reshape(6, 64) - np.float32(8)) * scales.array[:, groups]
    case = ms("MatMulNBits", x, stored(packed), scales, None, stored(groups), K=64, N=6, block_size=16)
    assert_same(run(case), [x @ matrix.T])


@pytest.mark.parametrize("kind", [0, 1])
def test_matmul_bnb4(kind):
    weights = [stored(codes(np.uint8, 100)), scale(13)]
    check(lambda *sizes: ms("MatMulBnb4", normal(*sizes, 40), *weights, K=40, N=5, block_size=16, quant_type=kind), [])


@pytest.mark.parametrize("has_zero", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bits", "axis"),
    [(np.uint8, 2, 0), (np.uint8, 4, 0), (np.uint8, 8, 0), (ml_dtypes.int4, 4, 0), (ml_dtypes.uint4, 4, 1)],
)
def test_gather_block_quantized(dtype, bits, axis, has_zero):
    each, high = (8 // bits, 256) if dtype == np.uint8 else (1, 8)
    data, zero = (stored(integers(0, high, 10, -(-n // each)), dtype) for n in (48, 3))
    rest = [scale(10, 3), *[zero] * has_zero]
    limit = 48 if axis else 10
    check(
        lambda *sizes: ms(
            "GatherBlockQuantized",
            data,
            integers(-limit, limit + 2, *sizes),
            *rest,
            bits=bits,
            block_size=16,
            gather_axis=axis,
        )
    )


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("each", [(), (6,)])
def test_products_of_integers(dtype, each):
    matrix, scales, zero = stored(codes(dtype, 16, 6)), scale(*each), zero_point(dtype, *each)
    left_zero = zero_point(np.uint8)
    check(lambda *sizes: ms("DynamicQuantizeMatMul", normal(*sizes, 16), matrix, scales, zero, weight(6)))
    check(lambda *sizes: ms("DynamicQuantizeMatMul", normal(*sizes, 16), matrix, scales))
    check(
        lambda *sizes: ms(
            "MatMulIntegerToFloat", codes(np.uint8, *sizes, 16), matrix, scale(), scales, left_zero, zero, weight(6)
        )
    )
    check(
        lambda b, n: ms(
            "QAttention",
            codes(np.uint8, b, n, 16),
            matrix,
            weight(6),
            scale(),
            scales,
            mask("ends", b, n, n),
            left_zero,
            zero,
            num_heads=2,
        )
    )
    gemm = [scale(), left_zero, stored(matrix.array.T), scales, zero, stored(integers(-99, 99, 6), np.int32)]
    for output, tolerance in ([], None), ([stored(0.2, np.float32), left_zero], 1):
        agree(ms("QGemm", codes(np.uint8, 5, 16), *gemm, *output, transB=1, alpha=0.5), tolerance=tolerance)


@pytest.mark.parametrize("shapes", [((5,), ()), ((1, 5), (1,)), ((), (5, 1)), ((5, 1), (5,))], ids=str)
def test_either_scale_of_an_integer_product_may_go_by_column_or_by_row(shapes):
    agree(
        ms(
            "MatMulIntegerToFloat",
            codes(np.uint8, 5, 4),
            stored(codes(np.uint8, 4, 5)),
            *(scale(*each) for each in shapes),
        )
    )


@pytest.mark.parametrize("each", [(), (20,)])
@pytest.mark.parametrize(("direction", "count"), [("forward", 1), ("bidirectional", 2)])
def test_dynamic_quantize_lstm(each, direction, count):
    def make(b, n):
        weights = [stored(codes(np.int8, count, rows, 20)) for rows in (6, 5)]
        scaling = [stored(scale(count, *each).array / 4), stored(np.zeros((count, *each), np.int8))] * 2
        rest = [weight(count, 40), None, normal(count, b, 5), normal(count, b, 5), None]
        return ms(
            "DynamicQuantizeLSTM",
            normal(n, b, 6),
            *weights,
            *rest,
            *scaling,
            hidden_size=5,
            direction=direction,
            outputs=3,
        )

    check(make)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(
    ("op", "count", "attributes"),
    [
        ("Add", 2, {}),
        ("Mul", 2, {}),
        ("Sigmoid", 1, {}),
        ("LeakyRelu", 1, {"alpha": 0.2}),
        ("GlobalAveragePool", 1, {}),
        ("GlobalAveragePool", 1, {"channels_last": 1}),
        ("AveragePool", 1, {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": [2, 2]}),
        ("AveragePool", 1, {"kernel_shape": [2, 2], "channels_last": 1}),
        ("Concat", 3, {"axis": 1}),
        ("Where", 2, {}),
    ],
)
def test_operators_on_quantized_numbers(dtype, op, count, attributes):
    """A number that is half-way between two steps may round to either."""

    def make(b, n):
        inputs = [x for _ in range(count) for x in (codes(dtype, b, 4, n, 6), scale(), zero_point(dtype))]
        output, condition = [scale(), zero_point(dtype)], [normal(n, 1) > 0] * (op == "Where")
        return ms(f"QLinear{op}", *condition, *(output + inputs if op == "Concat" else inputs + output), **attributes)

    check(make, tolerance=1)


@pytest.mark.parametrize("opset", [11, 13])
def test_quantized_softmax(opset):
    case = ms(
        "QLinearSoftmax",
        codes(np.uint8, 2, 5, 3),
        scale(),
        zero_point(np.uint8),
        stored(1 / 256, np.float32),
        stored(0, np.uint8),
        axis=1,
    )
    model = onnx.load_from_string(case.model)
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("opset", opset))
    case.model = model.SerializeToString()
    agree(case, tolerance=1)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16])
def test_quantize_and_dequantize(dtype):
    scaling = [scale(4), stored(integers(0, 9, 4), dtype)]
    check(lambda b, n: ms("QuantizeLinear", normal(b, 4, n), *scaling, axis=1))
    check(lambda b, n: ms("DequantizeLinear", integers(0, 99, b, 4, n, dtype=dtype), *scaling, axis=1))


def test_what_is_not_supported_is_named_at_loading():
    x = normal(1, 2, 8)
    for case, reasons in [
        (ms("Attention", x, x, *[None] * 4, x, num_heads=2, do_rotary=1), ["do_rotary", "past_sequence_length"]),
        (ms("MultiHeadAttention", x, *[None] * 8, x, num_heads=2), ["cache_indirection"]),
        (
            grouped(1, 1, [2], k_quant_type="PER_TENSOR", sliding_window_cache=1),
            ["k_quant_type", "sliding_window_cache needs local_window_size"],
        ),
        (
            ms("MatMulNBits", x, x, x, K=8, N=8, block_size=16, bits=3, weight_prepacked=1),
            ["3 bits", "weight_prepacked"],
        ),
        (ms("FusedConv", x, x, activation="Unheard"), ["Unheard"]),
    ]:
        with pytest.raises(NotImplementedError) as caught:
            pt.onnx.InferenceSession(case.model)
        assert all(reason in str(caught.value) for reason in reasons)
