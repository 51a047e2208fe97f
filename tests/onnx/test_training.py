"""A loaded model as a module: what trains, how, and saving it."""

import copy
import os
import pickle
import shutil

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import onnx
import pelton as pt
from onnx_models import build, floats, module, normal, perceptron, perceptron_of, stored, with_initializers

MODES = pytest.mark.parametrize("wrap", [lambda f: f, pt.jit], ids=["eager", "jit"])
X = normal(5, 4)


@pytest.fixture(autouse=True)
def seeded():
    pt.manual_seed(0)


def trained(model):
    return [name for name, parameter in model.named_parameters() if parameter.requires_grad]


def fit(model, wrap=lambda f: f, steps=5, x=X):
    optimizer = pt.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1e-3)

    def step(x):
        optimizer.zero_grad()
        loss = (model(x) ** 2).mean()
        loss.backward()
        optimizer.step()
        return loss

    step = wrap(step)
    return [step(pt.asarray(x)).item() for _ in range(steps)]


@MODES
def test_training_follows_the_gradient_worked_out_by_hand(wrap):
    model, w = module(perceptron()), {name: array.astype(float) for name, array in stored(perceptron()).items()}
    fit(model, wrap, steps=3)
    for _ in range(3):
        hidden, dy = np.maximum(X @ w["w1"] + w["b1"], 0), 2 * perceptron_of(X, **w) / 15
        dh = dy @ w["w2"] * (hidden > 0)
        grads = {"w1": X.T @ dh, "b1": dh.sum(0), "w2": dy.T @ hidden, "b2": dy.sum(0)}
        w = {name: w[name] - 1e-3 * grads[name] for name in w}
    for name, parameter in model.named_parameters():
        np.testing.assert_allclose(parameter.numpy(), w[name], rtol=1e-4, atol=1e-6)


def sinusoids(length, width):
    angles = np.arange(length)[:, None] / 10000 ** (np.arange(0, width, 2) / width)
    return floats(np.stack([np.sin(angles), np.cos(angles)], -1).reshape(1, length, width))


def test_weights_are_told_from_the_rest():
    nodes = """
        centered = Sub(image, colour_mean)
        tokens = Gather(embedding, ids)
        rows = Slice(learned_positions, zero, eight, one)
        a = Add(tokens, rows)  b = Add(a, sinusoids)  c = LayerNormalization(b, fresh_scale, fresh_bias)
        angles = Mul(c, frequencies)  waves = Sin(angles)
        k = Transpose<perm = [0, 2, 1]>(waves)  s = MatMul(c, k)  t = Div(s, root)
        u = Add(t, causal)  v = Mul(u, triangle)  p = Softmax(v)
        product = MatMul(p, head)  y = Add(product, head_bias)
        big = Resize(centered, , scales)
    """
    parameters = {
        "embedding": normal(10, 8),
        "learned_positions": normal(1, 16, 8) / 50,
        "fresh_scale": np.ones(8, np.float32),
        "fresh_bias": np.zeros(8, np.float32),
        "head": normal(8, 1),
        "head_bias": floats([0.3]),
    }
    buffers = {
        "colour_mean": floats([0.485, 0.456, 0.406]).reshape(1, 3, 1, 1),
        "sinusoids": sinusoids(8, 8),
        "frequencies": floats(10000 ** -(np.arange(8) / 8)),
        "root": floats(8**0.5),
        "causal": np.triu(np.full((8, 8), -1e4, np.float32), 1),
        "triangle": np.tril(np.ones((8, 8), np.float32)),
        "scales": floats([1, 1, 2, 2]),
    }
    text = f"(int64[1, 8] ids, float[1, 3, h, w] image) => (float[1, 8, 1] y, float[1, 3, ?, ?] big) {{ {nodes} }}"
    model = module(build(text, **parameters, **buffers, zero=[0], one=[1], eight=[8]))
    assert trained(model) == list(parameters)
    assert [name for name, _ in model.named_buffers()] == list(buffers)
    assert model.unfreeze("*") == list(parameters)
    assert model.unfreeze("root") + model.unfreeze("sinus*") == ["root", "sinusoids"]
    model(np.arange(8)[None], normal(1, 3, 2, 2))[0].sum().backward()
    assert model.get_parameter("root").grad.item() != 0


GRID = np.stack(np.meshgrid(np.arange(8), np.arange(8))).reshape(2, 64) + 0.5


@pytest.mark.parametrize(
    ("nodes", "name", "value", "trains"),
    [
        ("s = Add(x, {c})  y = Softmax(s)", "windows", -100.0 * (normal(2, 64) > 0), False),
        ("s = Add(x, {c})  y = Softmax(s)", "relative_bias", np.zeros((2, 64)), True),
        ("s = Add(x, {c})  y = Softmax(s)", "val_7", np.zeros((2, 64)), False),
        ("y = Add(x, {c})", "anchors", GRID, False),
        ("y = Mul(x, {c})", "window", np.hanning(65)[:-1], False),
        ("y = Mul(x, {c})", "gain", np.linspace(-1, 1, 16).reshape(8, 2), True),
        ("y = MatMul(x, {c})", "mel", np.maximum(1 - abs(np.arange(64)[:, None] - 2 * np.arange(32)) / 3, 0), False),
        ("y = MatMul(x, {c})", "w", np.arange(128).reshape(64, 2), True),
        ("y = RNN<hidden_size = 2>(x, x, x, , , {c})", "val_3", np.zeros((1, 1, 2)), False),
        ("y = RNN<hidden_size = 2>(x, x, x, , , {c})", "h0", normal(1, 1, 2), True),
        ("q, s, z = DynamicQuantizeLinear(x)  y = Mul(s, {c})", "w_scale", abs(normal(64)), False),
    ],
)
def test_what_looks_like_a_weight(nodes, name, value, trains):
    text = f"(float[?, ?] x) => (float[?, ?] y) {{ {nodes.format(c=name)} }}"
    assert trained(module(build(text, **{name: floats(value)}))) == [name] * trains


def test_a_compiled_step_sees_a_scalar_change():
    model = module(build("(float[2] x) => (float[2] y) { y = Pow(x, power) }", power=floats(2)))
    compiled, x = pt.jit(model), pt.asarray([2.0, 3.0])
    assert compiled(x).tolist() == [4, 9]
    assert "pow" not in compiled.compile(x).text()
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    assert (compiled(x).tolist(), compiled.traces) == ([4, 9], 1)
    model.load_state_dict({"power": floats(3)})
    assert compiled(x).tolist() == [8, 27]


@MODES
def test_dropout_follows_the_mode(wrap):
    model = module(build("(float[n] x) => (float[n] y) { y = Dropout(x, ratio) }", ratio=floats(0.25)))
    call, ones = wrap(model), pt.ones(4000)
    assert not model.training and call(ones).numpy().min() == 1
    model.train()
    first, second = call(ones).numpy(), call(ones).numpy()
    np.testing.assert_allclose(np.unique(first), [0, 4 / 3], rtol=1e-6)
    assert abs((first == 0).mean() - 0.25) < 0.04 and not np.array_equal(first, second)


@MODES
def test_batch_normalization_follows_the_mode(wrap):
    weights = {
        "scale": normal(4),
        "bias": normal(4, seed=1),
        "mean": normal(4, seed=2),
        "variance": floats([1, 2, 3, 4]),
    }
    nodes = "y = BatchNormalization<momentum = 0.75>(x, scale, bias, mean, variance)"
    model = module(build(f"(float[n, 4] x) => (float[n, 4] y) {{ {nodes} }}", **weights))
    call = wrap(model)

    def check(mean, variance):
        expected = (X - mean) / np.sqrt(variance + 1e-5) * weights["scale"] + weights["bias"]
        np.testing.assert_allclose(call(pt.asarray(X)).numpy(), expected, rtol=1e-4, atol=1e-5)

    check(weights["mean"], weights["variance"])
    model.train()
    check(X.mean(0), X.var(0))
    model.eval()
    check(0.75 * weights["mean"] + 0.25 * X.mean(0), 0.75 * weights["variance"] + 0.25 * X.var(0))


@pytest.mark.parametrize("variance", ["ones", "alias"])
def test_statistics_that_an_exporter_merged_with_the_weights_train_apart(tmp_path, variance):
    nodes = f"alias = Identity(ones)  y = BatchNormalization<momentum = 0.5>(x, ones, zeros, zeros, {variance})"
    weights = {"ones": np.ones(4, np.float32), "zeros": np.zeros(4, np.float32)}
    model = module(build(f"(float[n, 4] x) => (float[n, 4] y) {{ {nodes} }}", **weights)).train()
    model(X)
    assert trained(model) == ["ones", "zeros"]
    model.save(tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    expected = (X - X.mean(0) / 2) / np.sqrt((1 + X.var(0)) / 2 + 1e-5)
    np.testing.assert_allclose(pt.onnx.load(tmp_path / "m.onnx")(X).numpy(), expected, rtol=1e-4)


def test_a_model_with_scalars_composes_with_checkpoint_dynamic_sizes_and_a_parent():
    text = "(float[n, 4] x) => (float[n, 3] y) { p = MatMul(x, w)  y = Mul(p, half) }"
    model = module(build(text, w=normal(4, 3), half=floats(0.5)))
    gradient = pt.jit(pt.grad(lambda x: pt.checkpoint(model, x).sum()))(pt.asarray(X))
    np.testing.assert_allclose(gradient.numpy(), np.tile(normal(4, 3).sum(1) / 2, (5, 1)), rtol=1e-5)
    compiled = pt.jit(model, dynamic={"x": {0: "n"}})
    assert [compiled(pt.ones((rows, 4))).shape for rows in (2, 7)] == [(2, 3), (7, 3)] and compiled.traces == 1
    model.add_lora(2)
    assert pt.nn.Sequential(model).get_parameter("0.w.lora_A").shape == (2, 4)


def test_a_weight_that_outgrows_the_files_dtype_is_not_saved(tmp_path):
    model = module(build("(float16[2] x) => (float16[2] y) { y = Mul(x, w) }", w=np.float16([0.3, 4e4]))).float()
    model.get_parameter("w").data.mul_(2)
    with pytest.raises(OverflowError, match=r'"w".*float16'):
        model.save(tmp_path / "m.onnx")


def test_freezing_matches_weights_and_their_nodes():
    model = module(perceptron())
    assert model.freeze("second") == ["w2", "b2"] and model.freeze("b*") == ["b1", "b2"]
    fit(model)
    unchanged = [name for name, array in stored(perceptron()).items() if (getattr(model, name).numpy() == array).all()]
    assert unchanged == ["b1", "w2", "b2"]
    assert model.unfreeze("sec*") == ["w2", "b2"]
    for refused in (model.freeze, model.unfreeze, lambda pattern: model.add_lora(2, match=pattern)):
        with pytest.raises(ValueError, match="matches 'nothing'"):
            refused("nothing")
    assert trained(model) == ["w1", "w2", "b2"]


@MODES
def test_lora_trains_alone_and_is_merged_in_the_file_only(tmp_path, wrap):
    model, original = module(perceptron()), stored(perceptron())
    assert model.add_lora(2, alpha=8) == ["w1", "w2"]
    assert trained(model) == ["w1.lora_A", "w1.lora_B", "w2.lora_A", "w2.lora_B"]
    np.testing.assert_allclose(model(X).numpy(), perceptron_of(X, **original), rtol=1e-4, atol=1e-5)
    losses = fit(model, wrap)
    assert losses[-1] < losses[0] and model.get_parameter("w2.lora_B").abs().max() > 1e-4
    model.save(tmp_path / "m.onnx")
    saved, state = onnx.load(tmp_path / "m.onnx"), {key: value.numpy() for key, value in model.state_dict().items()}
    assert saved.graph.node == perceptron().graph.node
    np.testing.assert_array_equal(state["w2"], original["w2"])
    np.testing.assert_allclose(
        stored(saved)["w2"], original["w2"] + 4 * state["w2.lora_B"] @ state["w2.lora_A"], atol=1e-6
    )
    np.testing.assert_allclose(perceptron_of(X, **stored(saved)), model(X).numpy(), rtol=1e-4, atol=1e-5)


def test_lora_on_filters_and_on_a_tied_table(tmp_path):
    nodes = "e = Gather(table, ids)  c = Conv(e, filters)  t = Transpose(table)  y = MatMul(c, t)"
    text = f"(int64[1, 2] ids) => (float[1, 3, 7] y) {{ {nodes} }}"
    model, ids = module(build(text, table=normal(7, 4), filters=normal(3, 2, 1))), np.array([[1, 5]])
    assert model.add_lora(1) == ["table", "filters"]
    losses = fit(model, x=ids)
    model.save(tmp_path / "m.onnx")
    (y,) = ReferenceEvaluator(str(tmp_path / "m.onnx")).run(None, {"ids": ids})
    np.testing.assert_allclose(y, model(ids).numpy(), rtol=1e-4, atol=1e-5)
    assert losses[-1] < losses[0]


def test_inner_values_make_a_smaller_module_that_saves_whole(tmp_path):
    model = module(perceptron(), outputs=["hidden", "product"])
    hidden, product = model(x=X)
    np.testing.assert_allclose(product.numpy(), X @ stored(perceptron())["w1"], rtol=1e-5, atol=1e-6)
    assert (trained(model), hidden.shape) == (["w1", "b1"], (5, 300))
    model.save(tmp_path / "m.onnx")
    assert onnx.load(tmp_path / "m.onnx") == perceptron()


def test_saving_reaches_every_place_where_a_weight_can_be(tmp_path):
    branches = """then_branch = t () => (float[n, 4] p) <float[4] inner = {1, -2, 3, 5}> { p = Mul(b, inner) },
                  else_branch = e () => (float[n, 4] q) { q = Identity(b) }"""
    original = build(
        f"""(float[n, 4] x) => (float[n, 4] y) {{
            w = Constant<value = float16[4] {{15360, 16384, 48128, 17000}}>()
            wide = Cast<to = 1>(w)  yes = Constant<value = bool {{1}}>()
            a = Mul(x, wide)  s = Add(a, sparse)  c = local.Shift(s)  b = local.Shift(c)  y = If<{branches}>(yes)
        }}""",
        functions='<domain: "local", opset_import: ["": 18]> Shift (a) => (b) '
        "{ c = Constant<value_floats = [0.5, -1.0, 2.0, 0.1]>()  b = Add(a, c) }",
    )
    values, indices = onnx.numpy_helper.from_array(floats([3]), "sparse"), onnx.numpy_helper.from_array(np.array([2]))
    original.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [4]))
    onnx.helper.set_model_props(original, {"labels": "a,b"})
    model = module(original)
    before = model(X).numpy()
    assert len(trained(model)) == 4
    fit(model)
    model.save(tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx")
    assert onnx.load(tmp_path / "m.onnx").metadata_props == original.metadata_props
    assert not np.allclose(model(X).numpy(), before, rtol=1e-2)
    np.testing.assert_array_equal(pt.onnx.load(tmp_path / "m.onnx")(X).numpy(), model(X).numpy())


def test_external_data_is_replaced_whole(tmp_path):
    model, path = module(perceptron()), tmp_path / "m.onnx"
    for _ in range(2):
        fit(model)
        model.save(path, external_data=True)
        onnx.checker.check_model(path, full_check=True)
        assert len(list(tmp_path.iterdir())) == 2 and path.stat().st_size < 1000
        np.testing.assert_array_equal(stored(onnx.load(path))["w1"], model.get_parameter("w1").numpy())
    pt.onnx.load(path).save(path)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("keep", [os.rename, shutil.copy])
def test_saving_again_spares_the_data_of_a_kept_model(tmp_path, keep):
    model, path = module(perceptron()), tmp_path / "m.onnx"
    model.save(path, external_data=True)
    keep(path, tmp_path / "best.onnx")
    fit(model)
    model.save(path, external_data=True)
    np.testing.assert_array_equal(stored(onnx.load(tmp_path / "best.onnx"))["w1"], stored(perceptron())["w1"])


def test_saving_through_a_link_leaves_both_paths_usable(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link.onnx").symlink_to("real/m.onnx")
    module(perceptron()).save(tmp_path / "link.onnx", external_data=True)
    for path in ("link.onnx", "real/m.onnx"):
        np.testing.assert_array_equal(pt.onnx.load(tmp_path / path).w1.numpy(), stored(perceptron())["w1"])


def test_a_save_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    model, path = module(perceptron()), tmp_path / "m.onnx"
    model.save(path, external_data=True)
    before, replace = {file: file.read_bytes() for file in tmp_path.iterdir()}, os.replace

    def full_disk(source, target):
        if target.endswith(".onnx"):
            raise OSError(28, "No space left on device")
        replace(source, target)

    fit(model)
    monkeypatch.setattr("os.replace", full_disk)
    with pytest.raises(OSError, match="No space"):
        model.save(path, external_data=True)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_mapped_model_can_be_saved_over_its_own_file(tmp_path):
    path, weight = tmp_path / "m.onnx", normal(4, 600_000) / 100
    onnx.save(build("(float[n, 4] x) => (float[n, m] y) { y = MatMul(x, w) }", w=weight), path)
    model, prepared = pt.onnx.load(path), pt.onnx.InferenceSession(path)
    with pt.no_grad():
        model.get_parameter("w").mul_(2)
    model.save(path)
    for expected, runner in ((X @ weight, prepared), (2 * X @ weight, pt.onnx.InferenceSession(path))):
        np.testing.assert_allclose(runner.run(None, {"x": X})[0], expected, atol=1e-6)


def test_names_from_the_file_cannot_break_the_module():
    names = ["training", "forward", "_roles", "__class__", "a.b/c::0", "[x]"]
    model = build("(float[4] x) => (float[4] y) { y = Sum(x) }")
    model.graph.node[0].input.extend(names)
    model = module(with_initializers(model, {name: normal(4, seed=seed) for seed, name in enumerate(names)}))
    expected = sum(normal(4, seed=seed) for seed in range(len(names)))
    np.testing.assert_allclose(pt.jit(model.train())(pt.zeros(4)).numpy(), expected, rtol=1e-5)
    assert model.freeze("[x]") == ["[x]"] and len(model.freeze("training")) == 1
    assert model.get_parameter("a.b/c::0").shape == (4,)


def test_copies_are_independent_and_precision_can_change(tmp_path):
    model = module(perceptron())
    model.add_lora(2)
    fit(model)
    expected = model(X).numpy()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(twin(X).numpy(), expected)
        fit(twin)
    assert model.double()(X).dtype == pt.float64
    model.save(tmp_path / "m.onnx")
    np.testing.assert_allclose(pt.onnx.load(tmp_path / "m.onnx")(X).numpy(), expected, rtol=1e-4, atol=1e-5)


def test_a_loop_that_collects_has_its_gradient_for_any_length():
    text = """(float[3] h0, float[t, 3] x) => (float[3] h, float[t, 3] y) {
        h, y = Scan<num_scan_inputs = 1, body = b (float[3] old, float[3] row) => (float[3] next, float[3] out) {
            m = Mul(old, w)  next = Add(m, row)  out = Sin(next)
        }>(h0, x)
    }"""
    model = module(build(text, w=floats([0.5, -0.8, 0.3])))

    def loss(x):
        h, y = model(pt.ones(3), x)
        return h.sum() + y.sum()

    compiled = pt.jit(pt.grad(loss), dynamic={"x": {0: "t"}})
    for length in (4, 1, 50, 0):
        x, w = normal(length, 3).astype(float), np.array([0.5, -0.8, 0.3])
        states, expected, carried = [np.ones(3)], np.zeros((length, 3)), np.ones(3)
        for row in x:
            states.append(states[-1] * w + row)
        for step in reversed(range(length)):
            expected[step] = carried + np.cos(states[step + 1])
            carried = expected[step] * w
        np.testing.assert_allclose(compiled(pt.asarray(x, dtype=pt.float32)).numpy(), expected, rtol=1e-4, atol=1e-5)
    assert compiled.traces == 1
