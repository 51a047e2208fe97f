"""Files of a few bytes that ask for any amount of memory or of steps, through a broadcast or an empty tensor."""

import numpy as np
import pytest

import pelton as pt
from onnx_models import build, session

HUGE, WIDEST = 2**40, 2**31 - 1
SCAN_BODY = "body = b (float[0] a) => (float[0] c) { c = Identity(a) }"


def empty(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def strings(length):
    return np.array(["a" * length], object)


# The nodes, their opset, their initializers and the error.
REQUESTS = {
    "a shape": ("s = Expand(one, huge)  y = Reshape(x, s)", 23, {}, "1099511627776 dimensions"),
    "axes": ("s = Expand(one, huge)  y = Squeeze(x, s)", 23, {}, "too many for sizes or axes"),
    "zero points": (
        "z = Expand(i, huge)  y = MatMulInteger(w, w, z)",
        23,
        {"i": np.uint8(1), "w": empty(2, 2, dtype=np.uint8)},
        "does not suit its factor",
    ),
    "numbers as strings": ("s = Expand(x, huge)  y = Cast<to = 8>(s)", 23, {}, r"limit of \d+ bytes"),
    "copies of a string": ("y = Expand(t, n)", 23, {"t": strings(2**20), "n": [2**16]}, r"limit of \d+ bytes"),
    "joined strings": (
        "s = Expand(e, n)  y = StringConcat(s, t)",
        23,
        {"e": strings(0), "t": strings(2**20), "n": [2**16]},
        r"limit of \d+ bytes",
    ),
    "words": (
        "s = Expand(one, huge)  y = TfIdfVectorizer<min_gram_length = 1, max_gram_length = 1, max_skip_count = 0,"
        "ngram_counts = [0], ngram_indexes = [0], pool_int64s = [1]>(s)",
        23,
        {},
        r"limit of \d+ bytes",
    ),
    "taps of floats": (
        "k = Expand(w, n)  y = Conv<pads = [16777216, 16777216, 0, 0]>(w, k)",
        23,
        {"w": empty(1, 1, 1, 1), "n": [1, 1, 2**24, 2**24]},
        "cannot allocate",
    ),
    "groups": (
        "y = GroupedMatMul(a, w, i)",
        29,
        {"a": empty(1, 0), "w": empty(WIDEST, 0, 2), "i": [[0]]},
        "groups are over the limit",
    ),
    "channels": (f"y = LRN<size = {WIDEST}>(w)", 23, {"w": empty(0, HUGE, 1)}, "channels are over the limit"),
    "rows of a determinant": ("y = Det(w)", 23, {"w": empty(0, 2**20, 2**20)}, "rows are over the limit"),
    "slices": ("s = Expand(x, n)  y = Unique<axis = 0>(s)", 23, {"n": [1, HUGE]}, "each slice are over the limit"),
    "a sequence": ("y = SplitToSequence(w)", 23, {"w": empty(2**24, 0)}, "sequence are over the limit"),
    "steps": ("y = RNN(w, k, k)", 23, {"w": empty(HUGE, 0, 1), "k": empty(1, 1, 1)}, "too many for empty sequences"),
    "running totals": ("y = LogCumSumExp<axis = 1>(w)", 29, {"w": empty(2, WIDEST, 0)}, "too many for empty sequences"),
    "a batch of scans": (
        f'y = Scan<num_scan_inputs = 1, {SCAN_BODY}>("", w)',
        8,
        {"w": empty(HUGE, 1, 0)},
        "batch are over the limit",
    ),
}


@pytest.mark.parametrize("compiles", [True, False], ids=["compiled", "walked"])
@pytest.mark.parametrize("what", REQUESTS)
def test_it_is_refused_at_once(what, compiles):
    nodes, opset, initializers, cause = REQUESTS[what]
    model = build(f"() => (y) {{ {nodes} }}", opset, x=np.float32(1), one=1, huge=[HUGE], **initializers)
    with pytest.raises(pt.Error, match=cause):
        session(model, compiles).run(None, {})
