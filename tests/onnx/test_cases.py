"""Cases that other runtimes got wrong."""

import numpy as np
import pytest

import onnx
import pelton as pt
from onnx_models import build, floats, module, normal, perceptron, perceptron_of, run, session, stored


def test_a_newer_ir_version_that_uses_nothing_new_runs():
    model = build("(float[2] x) => (float[2] y) { y = Neg(x) }", ir=onnx.IR_VERSION + 1)
    assert run(model, x=floats([1, -2])).tolist() == [-1, 2]


def test_a_hub_cache_links_the_model_and_its_data_to_blobs(tmp_path):
    blobs, snapshot, x = tmp_path / "blobs", tmp_path / "snapshots" / "main" / "onnx", normal(2, 4)
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    onnx.save(perceptron(), blobs / "model.onnx", save_as_external_data=True, location="model.onnx_data")
    for name, blob in {"model.onnx": "1f0a", "model.onnx_data": "77c2"}.items():
        (blobs / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    (y,) = pt.onnx.InferenceSession(snapshot / "model.onnx").run(None, {"x": x})
    np.testing.assert_allclose(y, perceptron_of(x, **stored(perceptron())), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("location", ["../secret", "inner/../../secret", "{root}/secret", "link"])
def test_external_data_outside_the_folder_is_refused(tmp_path, location):
    (tmp_path / "model" / "inner").mkdir(parents=True)
    (tmp_path / "secret").write_bytes(bytes(8))
    (tmp_path / "model" / "link").symlink_to("../secret")
    model = build("() => (float[2] y) { y = Identity(w) }", w=floats([1, 2]))
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location.format(root=tmp_path))
    model.graph.initializer[0].ClearField("raw_data")
    (tmp_path / "model" / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match="outside the model's folder"):
        pt.onnx.InferenceSession(tmp_path / "model" / "m.onnx")


def test_careless_sizes_are_independent_and_output_shapes_are_hints():
    model = build("(float[1, 3, 1, 1] x) => (float[7, 7] y) { y = Relu(x) }")
    dims = model.graph.input[0].type.tensor_type.shape.dim
    dims[0].dim_value, dims[2].dim_param, dims[3].dim_param = -1, "?", "?"
    prepared = session(model)
    for shape in [(1, 3, 8, 8), (2, 3, 48, 192)]:
        np.testing.assert_array_equal(prepared.run(None, {"x": normal(*shape)})[0], np.maximum(normal(*shape), 0))
    assert prepared.compilations == 1


def test_weights_in_constant_nodes_train_but_running_statistics_do_not():
    model = module(
        build("""(float[n, 2] x) => (float[n, 2] y) {
            w = Constant<value = float[2, 2] {1, 2, 3, 5}>()
            scale = Constant<value_floats = [1.5, 0.5]>()
            bias = Constant<value = float[2] {0.1, 0.2}>()
            mean = Constant<value = float[2] {0.3, 0.4}>()
            variance = Constant<value = float[2] {2, 3}>()
            product = MatMul(x, w)
            y = BatchNormalization(product, scale, bias, mean, variance)
        }""")
    )
    assert [name for name, _ in model.named_parameters()] == ["w", "scale", "bias"]
    assert [name for name, _ in model.named_buffers()] == ["mean", "variance"]
    model(normal(3, 2)).sum().backward()
    expected = normal(3, 2).sum(0)[:, None] * [1.5, 0.5] / np.sqrt(np.array([2, 3]) + 1e-5)
    np.testing.assert_allclose(model.get_parameter("w").grad.numpy(), expected, rtol=1e-5)


def test_nodes_out_of_order_are_sorted_and_a_cycle_is_refused():
    late_capture = """(float[2] x, bool c) => (float[2] y) {
        y = If<then_branch = t () => (float[2] a) { a = Neg(doubled) },
               else_branch = e () => (float[2] b) { b = Identity(x) }>(c)
        doubled = Add(x, x)
    }"""
    assert run(build(late_capture), x=floats([1, 2]), c=np.array(True)).tolist() == [-2, -4]
    with pytest.raises(ValueError, match=r"cycle: the (Add|Neg) node"):
        session(build("(float[2] x) => (float[2] y) { y = Abs(a)  a = Add(x, b)  b = Neg(a) }"))


def test_inputs_are_converted_where_only_float_precision_is_lost():
    model = build("(int64[2] i, float[2] f) => (int64[2] j, float[2] g) { j = Neg(i)  g = Neg(f) }")
    for i, f in [(np.array([1, 2], np.int32), np.array([0.1, 0.2])), ([1, 2], [0.1, 0.2])]:
        for j, g in (run(model, i=i, f=f), [output.numpy() for output in module(model)(i, f)]):
            np.testing.assert_array_equal(j, np.array([-1, -2]), strict=True)
            np.testing.assert_array_equal(g, floats([-0.1, -0.2]), strict=True)
    good = {"i": [1, 2], "f": [1, 2]}
    for name, bad in [("i", [1.5, 2]), ("i", np.full(2, 2**63, np.uint64)), ("f", [1e300, 0]), ("f", ["a", "b"])]:
        with pytest.raises(TypeError, match=f"the input '{name}'"):
            run(model, **good | {name: bad})
    with pytest.raises(ValueError, match="the input 'i'"):
        module(model)(pt.asarray([1.5, 2.0]), pt.zeros(2))[0].numpy()


@pytest.mark.parametrize(("opset", "share"), [(11, 1 / 12), (13, 1 / 4)])
def test_softmax_follows_its_opset(opset, share):
    model = build("(float[2, 3, 4] x) => (float[2, 3, 4] y) { y = Softmax(x) }", opset)
    np.testing.assert_allclose(run(model, x=np.zeros((2, 3, 4))), np.full((2, 3, 4), share), rtol=1e-6)


@pytest.mark.parametrize(("mapping", "expected"), [("pytorch_half_pixel", 0), ("half_pixel", 4.5)])
def test_resize_to_one_pixel(mapping, expected):
    node = f'y = Resize<mode = "linear", coordinate_transformation_mode = "{mapping}">(x, , , sizes)'
    assert run(build(f"(float[n] x) => (float[1] y) {{ {node} }}", sizes=[1]), x=np.arange(10)).tolist() == [expected]


@pytest.mark.parametrize(("op", "expected"), [("MaxPool", [1, 3, 5]), ("AveragePool", [1, 2.5, 4.5])])
def test_no_window_starts_in_the_trailing_padding(op, expected):
    node = f"y = {op}<kernel_shape = [2], strides = [2], pads = [1, 1], ceil_mode = 1>(x)"
    model = build(f"(float[1, 1, n] x) => (float[1, 1, m] y) {{ {node} }}")
    assert run(model, x=[[[1, 2, 3, 4, 5]]]).tolist() == [[expected]]


def test_reflection_wider_than_the_row():
    model = build('(float[n] x) => (float[m] y) { y = Pad<mode = "reflect">(x, pads) }', pads=[2, 0])
    assert run(model, x=[7, 9]).tolist() == [7, 9, 7, 9]


def test_an_lstm_with_the_batch_first():
    def lstm(layout, x, h):
        node = f'y, yh, yc = LSTM<hidden_size = 5, direction = "bidirectional", layout = {layout}>(x, w, r, b, , h, h)'
        outputs = "float[?, ?, ?, ?] y, float[?, ?, ?] yh, float[?, ?, ?] yc"
        weights = {"w": normal(2, 20, 4), "r": normal(2, 20, 5), "b": normal(2, 40)}
        return run(build(f"(float[?, ?, 4] x, float[?, ?, 5] h) => ({outputs}) {{ {node} }}", **weights), x=x, h=h)

    x, h = normal(6, 3, 4), normal(2, 3, 5)
    orders = [(2, 0, 1, 3), (1, 0, 2), (1, 0, 2)]
    for time_first, batch_first, order in zip(
        lstm(0, x, h), lstm(1, x.swapaxes(0, 1), h.swapaxes(0, 1)), orders, strict=True
    ):
        np.testing.assert_allclose(batch_first, time_first.transpose(order), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("op", "gates", "more"), [("LSTM", 4, ", , , peepholes"), ("GRU", 3, "")])
def test_gradients_of_a_recurrence_that_is_compiled_as_a_loop(op, gates, more):
    """An eager run differentiates each operation of each step, where the loop has a backward pass of its own."""
    node = f'y, last = {op}<hidden_size = 3, direction = "bidirectional">(x, w, r, b, lens{more})'
    text = f"(float[40, 3, 2] x) => (float[?, ?, ?, ?] y, float[?, ?, ?] last) {{ {node} }}"
    weights = {"w": normal(2, 3 * gates, 2), "r": normal(2, 3 * gates, 3) / 2, "b": normal(2, 6 * gates)}
    model = module(build(text, lens=np.array([40, 7, 0], np.int32), peepholes=normal(2, 9) / 2, **weights))

    def gradients(x):
        loss = sum((y * y).sum() for y in model(x))
        return pt.autograd.grad(loss, [x, *(p for name, p in model.named_parameters() if name in node)])

    x, compiled = pt.asarray(normal(40, 3, 2)).requires_grad_(), pt.jit(gradients)
    assert "loop" in compiled.compile(x).text()
    for found, expected in zip(compiled(x), gradients(x), strict=True):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["int8", "int16", "int32", "int64", "uint8", "uint64", "float16", "float", "double"])
def test_unique_keeps_its_dtype(name):
    dtype = {"float": "float32"}.get(name, name)
    y = run(build(f"({name}[4] x) => ({name}[n] y) {{ y = Unique(x) }}"), x=np.array([2, 1, 1, 3], dtype))
    np.testing.assert_array_equal(y, np.array([1, 2, 3], dtype), strict=True)


SQUARE = '<domain: "local", opset_import: ["": 18]> Square (a) => (b) { b = Mul(a, a) }'
BRANCHES = "then_branch = t () => (float[3] a) { a = Sin(x) }, else_branch = e () => (float[3] b) { b = Neg(x) }"
X = floats([0.3, -1.2, 2.1])


def standardized_gradient(x, weights):
    y = (x - x.mean()) / (deviation := np.sqrt(x.var() + 1e-5))
    return (weights - weights.mean() - y * (weights * y).mean()) / deviation


@pytest.mark.parametrize("wrap", [lambda f: f, pt.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("y = Atan(x)", 1 / (1 + X**2)),
        ("y = ReduceMin(x)", [0, 1, 0]),
        ("y = Round(x)", [0, 0, 0]),
        (f"s = ReduceSum(x)  z = Sub(s, s)  c = Greater(s, z)  y = If<{BRANCHES}>(c)", np.cos(X)),
        ("y = local.Square(x)", 2 * X),
        ("y = LayerNormalization(x, w)", standardized_gradient(X.astype(float), np.array([1.0, 2, 4]))),
    ],
)
def test_gradients_exist(nodes, expected, wrap):
    model = module(build(f"(float[3] x) => (float[n] y) {{ {nodes} }}", functions=SQUARE, w=floats([1, 2, 4])))
    gradient = wrap(pt.grad(lambda x: model(x).sum()))(pt.asarray(X))
    np.testing.assert_allclose(gradient.numpy(), expected, rtol=1e-4, atol=1e-6)


STEPS = [
    "{y} = Add({a}, {b})",
    "{y} = Mul({a}, {b})",
    "{y} = Max({a}, {b})",
    "{y} = Tanh({a})",
    "{y} = Softmax<axis = 1>({a})",
    "{y} = MatMul({a}, w)",
    "{y} = LayerNormalization({a}, v, v)",
    "{y}m = ReduceMean({a}, one)  {y} = Sub({b}, {y}m)",
    "{y}t = Transpose<perm = [0, 2, 1]>({a})  {y}s = MatMul({b}, {y}t)  {y}p = Softmax({y}s)  {y} = MatMul({y}p, {a})",
    "{y}s = Shape({a})  {y}f = Flatten<axis = 2>({b})  {y} = Reshape({y}f, {y}s)",
    "{y}c = Concat<axis = 1>({a}, {b})  {y}s = Shape<start = 1, end = 2>({a})  {y}e = Add({y}s, one)"
    "  {y} = Slice({y}c, one, {y}e, one)",
    "{y}l = Less({a}, {b})  {y} = Where({y}l, {a}, v)",
    "{y}t = Transpose<perm = [0, 2, 1]>({a})  {y}c = Conv<pads = [1, 1]>({y}t, k, v)"
    "  {y} = Transpose<perm = [0, 2, 1]>({y}c)",
]


@pytest.mark.parametrize("seed", range(40))
def test_a_random_graph_is_the_same_optimized(seed):
    rng, names, nodes = np.random.default_rng(seed), ["x"], []
    for number in range(10):
        nodes.append(STEPS[rng.integers(len(STEPS))].format(y=f"y{number}", a=names[-1], b=rng.choice(names)))
        names.append(f"y{number}")
    text = f"(float[b, t, 6] x) => (float[b, t, 6] y9) {{ {'  '.join(nodes)} }}"
    model = build(text, w=normal(6, 6) / 3, v=normal(6), k=normal(6, 6, 3) / 5, one=[1])
    compiled, walked = session(model), session(model, compiles=False)
    for shape in [(2, 5, 6), (1, 1, 6), (3, 17, 6)]:
        expected = walked.run(None, {"x": normal(*shape)})[0]
        error = compiled.run(None, {"x": normal(*shape)})[0] - expected
        assert np.abs(error).max() <= 1e-4 * max(1, np.abs(expected).max())
    assert (compiled.compilations, compiled.explain()) == (1, "it ran compiled")
