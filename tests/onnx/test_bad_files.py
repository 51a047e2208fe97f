"""Files that are cut, corrupt, of another kind, or that ask for too much."""

import contextlib
import gzip
import os

import numpy as np
import pytest

import onnx
import pelton as pt
from onnx import TensorProto, helper
from onnx_models import build, floats, module, normal, perceptron, run, session

LOADERS = [pt.onnx.InferenceSession, pt.onnx.load]


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html></html>", "HTML page"),
        ((2).to_bytes(8, "little") + b"{}", "safetensors"),
        (b"PK\x03\x04" + bytes(30), "zip archive"),
        (gzip.compress(b"x", mtime=0), "gzip"),
        (b"Entry not found", "not an ONNX model.*Entry not found"),
        (perceptron().SerializeToString()[:3000], "cut short"),
        (onnx.numpy_helper.from_array(np.zeros(3)).SerializeToString(), "not an ONNX model"),
    ],
)
def test_a_wrong_file_is_named_for_what_it_is(tmp_path, loader, contents, cause):
    (tmp_path / "m.onnx").write_bytes(contents)
    with pytest.raises(pt.errors.InvalidValueError, match=f"m.onnx.*{cause}"):
        loader(tmp_path / "m.onnx")


def test_what_is_no_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(ValueError, match="not a file"):
            pt.onnx.load(path)
    with pytest.raises(FileNotFoundError):
        pt.onnx.load(tmp_path / "missing.onnx")
    with pytest.raises(TypeError, match="SerializeToString"):
        pt.onnx.load(perceptron())


def test_every_cut_is_refused():
    data = build("(float[2] x) => (float[2] y) { y = Add(x, w) }", w=floats([1, 2]))
    del data.opset_import[1:]
    data = data.SerializeToString()
    for length in range(len(data)):
        with pytest.raises(pt.errors.InvalidValueError):
            pt.onnx.InferenceSession(data[:length])


def test_external_data_that_is_missing_or_short(tmp_path):
    path, data = tmp_path / "m.onnx", tmp_path / "weights.bin"
    onnx.save(perceptron(), path, save_as_external_data=True, location=data.name)
    with pytest.raises(ValueError, match=r"weights\.bin.*by its path"):
        pt.onnx.load(path.read_bytes())
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"w2.*weights\.bin.*cut short"):
        pt.onnx.load(path)
    data.unlink()
    with pytest.raises(ValueError, match=r"weights\.bin.* is missing"):
        pt.onnx.load(path)


@pytest.mark.parametrize("loader", LOADERS)
def test_one_message_lists_all_that_is_missing(loader):
    model = build("""(float[2] x, bool c) => (float[2] y) {
        [one] a = Frobnicate(x)
        [two] b = Relu<slope = 2>(a)
        [three] d = other.domain.Warp(b)
        [four] e = Gelu<approximate = "guess">(d)
        y = If<then_branch = t () => (float[2] p) { [five] p = Frobnicate(e) },
               else_branch = e () => (float[2] q) { q = Identity(x) }>(c)
    }""")
    with pytest.raises(NotImplementedError) as raised:
        loader(model.SerializeToString())
    for word in ("Frobnicate", "slope", "other.domain.Warp", "guess", "one", "two", "three", "four", "five"):
        assert word in str(raised.value)


def test_a_part_that_leaves_out_what_is_missing_loads():
    model = build("(float[2] x) => (float[2] y) { a = Neg(x)  y = Frobnicate(a) }")
    assert module(model, outputs=["a"])([1, 2]).tolist() == [-1, -2]
    with pytest.raises(ValueError, match="nowhere"):
        module(model, outputs=["nowhere"])


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("y = Add(x, ghost)", "ghost"),
        ("y = Add(x)", "Add cannot have 1 inputs"),
        ("y = Neg(x)  y = Abs(x)", "twice"),
        ("y = Concat(x, x)", '"axis" is missing'),
        ("y = Softmax<axis = 1.0>(x)", "must be an integer"),
        ("y = MaxPool<kernel_shape = [2], strides = [0]>(x)", '"strides" cannot be 0'),
    ],
)
def test_an_invalid_graph_is_refused_at_loading(nodes, cause):
    with pytest.raises(ValueError, match=cause):
        session(build(f"(float[2] x) => (float[2] y) {{ {nodes} }}"))


def test_an_opset_from_the_future_is_refused():
    with pytest.raises(NotImplementedError, match="opset 99"):
        session(build("(float[2] x) => (float[2] y) { y = Neg(x) }", opset=99))


@pytest.mark.parametrize(("dims", "cause"), [([2**40], "but it has 8"), ([2**40] * 2, "too large"), ([-2], "negative")])
def test_a_tensor_whose_shape_lies(dims, cause):
    model = build("() => (float[2] y) { y = Identity(w) }", w=floats([1, 2]))
    model.graph.initializer[0].dims[:] = dims
    with pytest.raises(ValueError, match=f'"w".*{cause}'):
        session(model)


def sparse_model(indices, dims):
    model = build("() => (float[2, 3] y) { y = Identity(w) }")
    values, indices = onnx.numpy_helper.from_array(floats([5, 7]), "w"), onnx.numpy_helper.from_array(np.array(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, dims))
    return model


def test_sparse_initializers():
    for indices in ([1, 5], [[0, 1], [1, 2]]):
        assert run(sparse_model(indices, [2, 3])).tolist() == [[0, 5, 0], [0, 0, 7]]
    with pytest.raises(IndexError, match='"w"'):
        session(sparse_model([1, 6], [2, 3]))
    with pytest.raises(ValueError, match="sparse tensors would take over"):
        session(sparse_model([1, 5], [2**20, 2**20]))


def field(tag, contents):
    length, encoded = len(contents), b""
    while length > 127:
        length, encoded = length >> 7, encoded + bytes([length & 127 | 128])
    return bytes([tag << 3 | 2]) + encoded + bytes([length]) + contents


def test_nesting_and_counts_have_limits():
    graph = b""
    for _ in range(2000):
        graph = field(1, field(5, field(6, graph)))
    with pytest.raises(ValueError, match="nested more than 96 deep"):
        pt.onnx.load(b"\x08\x09" + field(7, graph))
    with pytest.raises(ValueError, match="more than 5000000"):
        pt.onnx.load(b"\x08\x09" + field(7, field(1, b"") * 5_000_001))


def test_functions_that_recur_or_explode():
    def function(number, body):
        return f'<domain: "local", opset_import: ["": 18, "local": 1]> F{number} (a) => (b) {{ {body} }}'

    main = "(float[2] x) => (float[2] y) { y = local.F0(x) }"
    with pytest.raises(ValueError, match="recursive"):
        session(build(main, functions=function(0, "b = local.F0(a)")))
    doubling = [function(number, f"c = local.F{number + 1}(a)  b = local.F{number + 1}(c)") for number in range(40)]
    with pytest.raises(ValueError, match="inlined"):
        session(build(main, functions=" ".join([*doubling, function(40, "b = Neg(a)")])))


def test_a_huge_constant_is_not_folded():
    text = """(float[1] x) => (float[1] y) {
        big = ConstantOfShape(dims)  n = Size(big)  f = Cast<to = 1>(n)  y = Add(x, f)
    }"""
    assert session(build(text, dims=[2**20, 2**20])).run(None, {"x": [0]})[0].tolist() == [2**40]


def varied_model():
    branches = "then_branch = t () => (float[n] p) { p = Neg(f) }, else_branch = e () => (float[n] q) { q = Abs(f) }"
    model = build(
        f"""(float[1, 2, 4, 4] x) => (float[n] y) {{
            c = Conv<pads = [1, 1, 1, 1], strides = [1, 1]>(x, k)
            m = MaxPool<kernel_shape = [2, 2]>(c)
            r = Reshape(m, shape)
            g = Gather<axis = 1>(r, picks)
            s = local.Scale<by = 2.0>(g)
            u, f0 = Split<axis = 1, num_outputs = 2>(s)
            f = Softmax(f0)
            yes = Constant<value = bool {{1}}>()
            y = If<{branches}>(yes)
        }}""",
        functions='<domain: "local", opset_import: ["": 18]> Scale <by> (a) => (b) '
        "{ c = Constant<value_float: float = @by>()  b = Mul(a, c) }",
        k=normal(1, 2, 3, 3),
        shape=[1, -1],
        picks=[0, 3, -1, 2],
    )
    model.graph.initializer.append(helper.make_tensor("unused", TensorProto.INT4, [3], [1, 2, 3]))
    return model


@pytest.mark.parametrize("seed", range(8))
def test_a_mutated_file_loads_and_runs_or_gets_our_error(seed, capfd):
    original, rng, loaded = varied_model().SerializeToString(), np.random.default_rng(seed), 0
    for _ in range(500):
        data = bytearray(original)
        for at in rng.integers(len(data), size=rng.integers(1, 4)):
            change = [[rng.integers(256)], [data[at % len(data)] ^ 1 << rng.integers(8)], [rng.integers(8)], []]
            data[at : at + 1] = change[rng.choice(4, p=[0.3, 0.35, 0.3, 0.05])]
        with contextlib.suppress(pt.Error):
            pt.onnx.load(bytes(data))
            loaded += 1
            pt.onnx.InferenceSession(bytes(data)).run(None, {"x": normal(1, 2, 4, 4)})
    assert 0 < loaded < 500
    assert "panicked" not in capfd.readouterr().err
