"""`pt.onnx.training` trains as onnxruntime.training 1.19.2 does, which computed the expected values."""

import subprocess
import sys

import numpy as np
import pytest

import onnx
import pelton as pt
from onnx_models import build, floats, normal
from ort_artifacts import DATA, PERCEPTRON, RATE, assert_close, expected, opened, train
from pelton.onnx.training import api
from pelton.onnx.training.artifacts import LossType, OptimType, generate_artifacts

CASES = [("perceptron", f"{loss.name}-{kind.name}-", loss, kind) for loss in LossType for kind in OptimType]
CASES += [(name, "", LossType.CrossEntropyLoss, OptimType.AdamW) for name in ("convolution", "sequence", "quantized")]
# Their losses and optimizers are ONNX Runtime's own blocks, with other settings.
CUSTOM = [("perceptron", "decayed-"), ("perceptron", "uncorrected-")]
X, LABELS = expected()["x"][0], expected()["target"][0]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check_ten_steps(prefix, data):
    _, module, optimizer = opened(prefix)
    assert_close(train(module, optimizer, data, range(10)), data["losses"])
    assert_close(module.get_contiguous_parameters().numpy(), data["parameters"])
    loss, y = module.eval()(data["x"][0], data["target"][0])
    assert_close(loss, data["eval_loss"])
    assert_close(y, data["y"])

    module.export_model_for_inferencing("inference.onnx", ["y"])
    onnx.checker.check_model("inference.onnx", full_check=True)
    session = pt.onnx.InferenceSession("inference.onnx")
    assert [port.name for port in session.get_inputs()] == ["x"]
    assert_close(session.run(None, {"x": data["x"][0]})[0], data["y"])


@pytest.mark.parametrize(("folder", "prefix"), [case[:2] for case in CASES] + CUSTOM)
def test_onnx_runtimes_artifacts_give_its_results(folder, prefix):
    check_ten_steps(f"{DATA}/{folder}/{prefix}", expected(f"{DATA}/{folder}/{prefix}"))


@pytest.mark.parametrize(("folder", "prefix", "loss", "kind"), CASES)
def test_generated_artifacts_give_onnx_runtimes_results(folder, prefix, loss, kind):
    data = expected(f"{DATA}/{folder}/{prefix}")
    names = data["trained"].tolist(), data["frozen"].tolist()
    generate_artifacts(DATA / folder / "model.onnx", *names, loss, kind, ".", prefix, additional_output_names=["y"])
    check_ten_steps(prefix, data)
    onnx.checker.check_model(f"{prefix}eval_model.onnx", full_check=True)
    ours, theirs = (onnx.load(f"{place}{prefix}optimizer_model.onnx").graph for place in ("", f"{DATA}/{folder}/"))
    assert ours.input == theirs.input and ours.node[0].input == theirs.node[0].input
    assert sorted(map(str, ours.node[0].attribute)) == sorted(map(str, theirs.node[0].attribute))


def test_a_program_for_onnx_runtime_needs_no_other_package():
    program = f"""if True:
        import sys
        sys.modules["onnx"] = sys.modules["torch"] = None
        import pelton as pt
        pt.onnx.install_as_onnxruntime()
        import onnxruntime.training.api as training
        from onnxruntime.training import artifacts
        from onnxruntime.training.artifacts import LossType
        artifacts.generate_artifacts({str(DATA / "perceptron" / "model.onnx")!r}, ["w1"], loss=LossType.L1Loss)
        module = training.Module("training_model.onnx", training.CheckpointState.load_checkpoint("checkpoint"))
        print(module.input_names(), training is pt.onnx.training.api)
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "['x', 'target'] True\n", done.stderr


# Modules.


def test_gradients_accumulate_until_the_step_after_a_reset():
    state = api.CheckpointState.load_checkpoint(f"{PERCEPTRON}checkpoint")
    assert state.parameters["b2"].grad is None
    module = api.Module(f"{PERCEPTRON}training_model.onnx", state, f"{PERCEPTRON}eval_model.onnx")
    grad = state.parameters["b2"].grad
    assert grad.tolist() == [0, 0, 0] and state.parameters["b1"].grad is None

    scores = np.exp(module(X, LABELS)[1])
    once = (scores / scores.sum(1, keepdims=True) - np.eye(3, dtype=np.float32)[LABELS]).mean(0)
    assert_close(grad, once)
    module(X, LABELS)
    module.lazy_reset_grad()
    module.eval()(X, LABELS)
    assert_close(grad, 2 * once)
    with pt.no_grad():
        module.train()(X, LABELS)
    assert_close(grad, once)


def test_writing_to_data_and_grad_counts():
    state, module, optimizer = opened(f"{DATA}/perceptron/CrossEntropyLoss-SGD-")
    matrix, bias = state.parameters["w2"].data, state.parameters["b2"].data
    for mode in (True, False):
        # A weight that has stayed the same for a while must not be taken for a constant.
        before = [module.train(mode)(X, LABELS)[1] for _ in range(4)][-1]
        matrix *= 2
        state.parameters["b2"] = bias * 2
        assert_close(module(X, LABELS)[1], before * 2)
    state.parameters["b2"].data = [1, 2, 3]
    state.parameters["b2"].grad[:] = 20
    optimizer.step()
    assert_close(bias, floats([0, 1, 2]))


def test_ort_values_in_give_ort_values_out():
    module, wrap = opened()[1], pt.onnx.OrtValue.ortvalue_from_numpy
    for mode in (True, False):
        assert_close(module.train(mode)(wrap(X), wrap(LABELS))[0].numpy(), expected()["losses"][0])
        assert_close(module(wrap(X), LABELS)[0], expected()["losses"][0])
        assert (module.training, module.input_names(), module.output_names()[1:]) == (mode, ["x", "labels"], ["y"])


def test_contiguous_parameters_go_from_one_module_to_another():
    (state, module, _), (other_state, other, _) = opened(), opened()
    assert (module.get_parameters_size(), module.get_parameters_size(False)) == (38, 43)
    assert_close(module.get_contiguous_parameters(True).numpy()[:15], state.parameters["w2"].data.ravel())
    other.copy_buffer_to_parameters(pt.onnx.OrtValue.ortvalue_from_numpy(np.arange(38, dtype=np.float32)))
    assert other_state.parameters["b2"].data.tolist() == [35, 36, 37]
    assert_close(other_state.parameters["b1"].data, state.parameters["b1"].data)
    with pytest.raises(RuntimeError, match="has 43 numbers, but needs 38"):
        other.copy_buffer_to_parameters(module.get_contiguous_parameters())


@pytest.mark.parametrize("prefix", [PERCEPTRON, "own-"], ids=["theirs", "ours"])
def test_a_nominal_checkpoint_trains_once_it_is_filled(prefix):
    arguments = ["w1", "w2", "b2"], ["b1"], LossType.CrossEntropyLoss, OptimType.AdamW, None, "own-"
    generate_artifacts(
        DATA / "perceptron/model.onnx", *arguments, additional_output_names=["y"], nominal_checkpoint=True
    )
    state, module, optimizer = opened(prefix, f"{prefix}nominal_checkpoint")
    assert len(state.parameters) == 4 and module.get_parameters_size() == 38
    for use in (
        lambda: module(X, LABELS),
        lambda: state.parameters["w1"],
        lambda: module.copy_buffer_to_parameters(np.zeros(38)),
        lambda: module.export_model_for_inferencing("inference.onnx", ["y"]),
        module.get_contiguous_parameters,
        optimizer.step,
    ):
        with pytest.raises(RuntimeError, match="nominal"):
            use()
    module.copy_buffer_to_parameters(opened()[1].get_contiguous_parameters(), trainable_only=False)
    assert_close(train(module, optimizer, expected(), range(10)), expected()["losses"])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((X,), r"takes the inputs \['x', 'labels'\], but was given 1"),
        ((X[:, :3], LABELS), '"x" has shape'),
        ((X, LABELS[:, None]), '"labels" has shape'),
        ((X, LABELS + 0.5), "'labels'"),
        ((X, LABELS + 3), "out of"),
    ],
)
def test_a_step_that_fails_changes_nothing(inputs, message):
    _, module, optimizer = opened()
    train(module, optimizer, expected(), range(1))
    with pytest.raises(pt.Error, match=message):
        module(*inputs)
    assert_close(train(module, optimizer, expected(), range(1, 4)), expected()["losses"][1:4])
    pt.sync()


def test_files_that_do_not_belong_together_are_refused():
    state, module, _ = opened()
    other = api.CheckpointState.load_checkpoint(DATA / "quantized/checkpoint")
    with pytest.raises(ValueError, match=r"lacks the parameters \['filters'"):
        api.Module(DATA / "convolution/training_model.onnx", state)
    with pytest.raises(ValueError, match=r"'w2' is float32\(5, 3\) in the checkpoint"):
        api.Module(DATA / "pelton-1/training_model.onnx", other)
    with pytest.raises(ValueError, match="not inputs of the training model"):
        api.Module(DATA / "quantized/training_model.onnx", state)
    with pytest.raises(ValueError, match="must be the training_model"):
        api.Module(f"{PERCEPTRON}eval_model.onnx", state)
    with pytest.raises(ValueError, match="must be the training_model"):
        api.Module(DATA / "perceptron/model.onnx", state)
    with pytest.raises(ValueError, match="not an optimizer_model"):
        api.Optimizer(f"{PERCEPTRON}eval_model.onnx", module)
    with pytest.raises(ValueError, match="cannot load"):
        api.Module(f"{PERCEPTRON}checkpoint", state)
    with pytest.raises(RuntimeError, match="no device cuda:0"):
        api.Module(f"{PERCEPTRON}training_model.onnx", state, device="cuda")
    with pytest.raises(RuntimeError, match="needs the eval model"):
        api.Module(f"{PERCEPTRON}training_model.onnx", state).eval()(X, LABELS)
    with pytest.raises(ValueError, match="no momentum1"):
        api.Optimizer(f"{PERCEPTRON}optimizer_model.onnx", opened(f"{DATA}/perceptron/L1Loss-SGD-")[1])


def test_an_inner_value_is_exported_with_what_it_needs():
    state, module, _ = opened()
    module.export_model_for_inferencing("inner.onnx", ["product"])
    graph = onnx.load("inner.onnx").graph
    assert ([node.op_type for node in graph.node], [each.name for each in graph.initializer]) == (["MatMul"], ["w1"])
    assert_close(pt.onnx.InferenceSession("inner.onnx").run(None, {"x": X})[0], X @ state.parameters["w1"].data)
    for names, message in (([], "at least one"), ("y", "a list"), (["z"], "no value 'z'")):
        with pytest.raises(RuntimeError, match=message):
            module.export_model_for_inferencing("inner.onnx", names)


# Schedules.


def test_the_scheduler_takes_its_counts_as_documented():
    state, module, optimizer = opened()
    scheduler, rates = api.LinearLRScheduler(optimizer, warmup_step_count=3, total_step_count=8, initial_lr=RATE), []
    for step in range(10):
        if step == 4:
            api.CheckpointState.save_checkpoint(state, "saved", include_optimizer_state=True)
            _, module, optimizer = opened(checkpoint="saved")
            scheduler = api.LinearLRScheduler(optimizer, 3, 8, RATE)
        rates.append(optimizer.get_learning_rate())
        train(module, optimizer, expected(), [step])
        scheduler.step()
    assert_close(rates, RATE * np.array([0, 1 / 3, 2 / 3, 1, 0.8, 0.6, 0.4, 0.2, 0, 0]))
    # ONNX Runtime gave these for (8, 3).
    assert_close(rates, np.load(DATA / "perceptron/rates.npy"))
    with pytest.warns(UserWarning, match="swap them back"):
        api.LinearLRScheduler(optimizer, 8, 3, RATE)


def test_rates():
    optimizer = api.Optimizer(f"{PERCEPTRON}optimizer_model.onnx", opened(checkpoint=DATA / "pelton-1/checkpoint")[1])
    with pytest.raises(ValueError, match="finite"):
        optimizer.set_learning_rate(float("nan"))
    with pytest.raises(ValueError, match="whole number"):
        api.LinearLRScheduler(optimizer, -1, 5, 0.1)
    state = api.CheckpointState.load_checkpoint(DATA / "perceptron/after-five-steps")
    fresh = api.Optimizer(f"{PERCEPTRON}optimizer_model.onnx", api.Module(f"{PERCEPTRON}training_model.onnx", state))
    assert fresh.get_learning_rate() == float(np.float32(0.001))


# Generating.


def generated(model, trained=("w",), frozen=None, **options):
    generate_artifacts(model, trained, frozen, optimizer=OptimType.SGD, **options)
    return opened("")[:2]


def scaled(outputs="float[n, 2] y", rest="", **options):
    return build(f"(float[n, 2] x) => ({outputs}) {{ y = Mul(x, w) {rest} }}", w=floats([1, 2]), **options)


def test_dropout_follows_its_own_switch_in_training_and_is_off_in_evaluation():
    nodes = "on = Dropout(y, half, yes) off = Dropout(y, half, no) plain, mask = Dropout(y, half)"
    model = scaled(rest=nodes, half=floats(0.5), yes=True, no=False)
    state, module = generated(model, loss_input_names=["on"], additional_output_names=["off", "plain", "mask"])
    x = np.ones((200, 2), np.float32)
    on, off, plain, mask = module(x)
    assert set(on[:, 1]) == {0, 4} and (off == [1, 2]).all() and (plain == [1, 2]).all() and mask.all()
    assert_close(state.parameters["w"].grad, on.sum(0) / floats([1, 2]))
    assert (module.eval()(x)[0] == [1, 2]).all()
    module.export_model_for_inferencing("inference.onnx", ["on"])
    assert (pt.onnx.InferenceSession("inference.onnx").run(None, {"x": x})[0] == [1, 2]).all()


def test_batch_normalization_that_was_exported_for_training():
    text = """(float[n, 2] x) => (float[n, 2] y) {
        variance = Identity(w)
        y, new_mean, new_variance = BatchNormalization<training_mode = 1, epsilon = 0.0>(x, w, b, mean, variance)
    }"""
    model = build(text, w=floats([1, 1]), b=floats([0, 0]), mean=floats([1, 1]))
    state, module = generated(model, frozen=["mean", "variance"])
    x = floats([[0, 0], [4, 8]])
    assert_close(module(x), floats([[-1, -1], [1, 1]]))
    assert_close(state.parameters["mean"].data, floats([1.1, 1.3]))
    assert state.parameters["w"].data.tolist() == [1, 1]
    assert_close(module.eval()(x), x - floats([1.1, 1.3]))


def test_of_two_normalizations_that_share_a_statistic_the_later_one_updates_it():
    text = """(float[n, 2] x) => (float[n, 2] y) {
        p = BatchNormalization(x, w, b, mean, variance)
        y = BatchNormalization(p, w, b, mean, variance)
    }"""
    model = build(text, w=floats([1, 1]), b=floats([3, 5]), mean=floats([0, 0]), variance=floats([1, 1]))
    state, module = generated(model, frozen=["mean", "variance"])
    module(floats([[0, 0], [4, 16]]))
    # The mean of the first node's output is its bias.
    assert_close(state.parameters["mean"].data, floats([0.3, 0.5]))


def test_parameters_that_only_a_subgraph_reads_or_that_nothing_does():
    text = """(float[2] x, bool flag) => (float[2] y) {
        y = If(flag) <then_branch = a () => (float[2] p) { q = Mul(x, w) p = Dropout(q) },
                      else_branch = b () => (float[2] p) { p = Neg(x) }>
    }"""
    state, module = generated(build(text, w=floats([1, 2]), unused=floats([5])), ["w", "unused"])
    for flag, grad in ((True, [3, 4]), (False, [0, 0])):
        module.lazy_reset_grad()
        module(floats([3, 4]), np.array(flag))
        assert (state.parameters["w"].grad.tolist(), state.parameters["unused"].grad.tolist()) == (grad, [0])
    module.export_model_for_inferencing("inference.onnx", ["y"])
    assert [each.name for each in onnx.load("inference.onnx").graph.initializer] == ["w"]


def test_one_program_serves_all_batch_sizes():
    state, module = generated(scaled(), loss=LossType.L1Loss)
    for rows in (3, 1, 7):
        module.lazy_reset_grad()
        x = abs(normal(rows, 2))
        assert_close(module(x, -x), np.asarray((x * floats([2, 3])).mean()))
        assert_close(state.parameters["w"].grad, x.mean(0) / 2)
    assert module._gradients._compiled.traces == 1
    assert module(floats([[1, 1], [3, 3]]), floats([[0, 0]])) == 3


@pytest.mark.parametrize(
    ("port", "nodes", "given", "grad"),
    [
        ("int64[n] a", "y = ReduceSum(w, a)", np.array([0]), [1, 1]),
        ("seq(float[1]) a", "c = ConcatFromSequence<axis = 0>(a) y = Mul(c, w)", [floats([3]), floats([4])], [3, 4]),
        ("string[2] a", "c = Cast<to = 1>(a) y = Mul(c, w)", np.array(["3", "4"]), [3, 4]),
    ],
    ids=["axes-from-data", "sequence", "strings"],
)
def test_a_graph_that_cannot_be_compiled_trains_too(port, nodes, given, grad):
    state, module = generated(build(f"({port}) => (float[k] y) {{ {nodes} }}", w=floats([1, 2])))
    for count in (1, 2):
        assert module(given).sum() == np.dot(grad, [1, 2])
        assert state.parameters["w"].grad.tolist() == [count * each for each in grad]


def test_loss_input_names_choose_the_prediction_and_the_target():
    model, x = (
        scaled("float[n, 2] y, float[n, 2] z, float[n, 2] v", "z = Neg(y) i = Abs(z) v = Abs(i)"),
        floats([[1, 1]]),
    )
    with pytest.raises(RuntimeError, match="choose one with loss_input_names"):
        generated(model, loss=LossType.L1Loss)
    assert generated(model, loss=LossType.L1Loss, loss_input_names=["z", "x"])[1](x) == 2.5
    module = generated(model, loss=LossType.L1Loss, loss_input_names=["i", "wanted"])[1]
    assert module.input_names() == ["x", "wanted"] and module(x, x) == 0.5
    assert pt.onnx.InferenceSession("eval_model.onnx").get_inputs()[1].shape == ["n", 2]


def test_cross_entropy_has_its_classes_on_the_second_axis():
    model = build("(float[n, 3, 2] x) => (float[n, 3, 2] y) { y = Mul(x, w) }", w=floats(1))
    loss = generated(model, loss=LossType.CrossEntropyLoss)[1](np.zeros((4, 3, 2)), np.full((4, 2), 2))
    assert_close(loss, np.log(floats(3)))


def test_binary_cross_entropy_stays_finite():
    state, module = generated(scaled(), loss=LossType.BCEWithLogitsLoss)
    assert module(floats([[200, -100]]), floats([[0, 1]])) == 200
    assert state.parameters["w"].grad.tolist() == [100, 50]


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_other_precisions_train(dtype):
    name = {np.float16: "float16", np.float64: "double"}[dtype]
    model = build(f"({name}[n] x) => ({name}[n] y) {{ y = Mul(x, w) }}", w=np.ones((), dtype))
    generate_artifacts(model, ["w"], loss=LossType.MSELoss, optimizer=OptimType.AdamW)
    state, module, optimizer = opened("")
    assert module(np.ones(2, dtype), np.zeros(2, dtype)).dtype == dtype
    optimizer.step()
    assert state.parameters["w"].data.dtype == dtype and state.parameters["w"].data == pytest.approx(1 - RATE, 1e-3)


def test_an_old_model_that_lists_its_initializers_as_inputs():
    text = "(float[n, 2] x, float[2] w, float[2] c) => (float[n, 2] y) { p = Mul(x, w) d = Dropout(p) y = Add(d, c) }"
    module = generated(build(text, opset=8, ir=3, w=floats([1, 2]), c=floats([1, 1])), loss=LossType.MSELoss)[1]
    assert module(floats([[1, 1]]), floats([[0, 0]])) == 6.5
    module.export_model_for_inferencing("inference.onnx", ["y"])
    onnx.checker.check_model("inference.onnx", full_check=True)


def test_external_data_is_not_needed_afterwards(tmp_path):
    (tmp_path / "base").mkdir()
    model = scaled(rest="z = Add(y, c)", c=floats([10, 20]))
    onnx.save(model, "base/model.onnx", save_as_external_data=True, size_threshold=0, location="weights")
    generate_artifacts("base/model.onnx", ["w"], optimizer=OptimType.SGD, loss_input_names=["z"])
    (tmp_path / "base/weights").unlink()
    assert opened("")[1](floats([[1, 1]])).tolist() == [[11, 22]]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"requires_grad": ["v"]}, RuntimeError, r"\['v'\], which are not initializers"),
        ({"requires_grad": "w"}, RuntimeError, "must be a list of names"),
        ({"requires_grad": ["count"]}, RuntimeError, "'count' is int64"),
        ({"requires_grad": []}, RuntimeError, "needs parameters"),
        ({"frozen_params": ["w"]}, RuntimeError, "in both"),
        ({"loss": "mse"}, RuntimeError, "must be a LossType"),
        ({"optimizer": "sgd"}, TypeError, "must be an OptimType"),
        ({"additional_output_names": ["z"]}, RuntimeError, "no value 'z'"),
        ({"ort_format": True}, NotImplementedError, "ort_format"),
        ({"custom_op_library": "ops.so"}, NotImplementedError, "custom operators"),
        ({"artifact_directory": "absent"}, FileNotFoundError, "absent"),
        ({"model": 3}, TypeError, "path or bytes"),
        ({"model": b"\x0a\xff"}, ValueError, "cannot load"),
        ({"model": scaled("float z", "z = local.Mystery(y)")}, NotImplementedError, "Mystery"),
    ],
)
def test_bad_arguments_leave_no_files(options, error, message, tmp_path):
    good = {"model": scaled(count=3), "requires_grad": ["w"], "loss": LossType.L1Loss, "optimizer": OptimType.SGD}
    with pytest.raises(error, match=message):
        generate_artifacts(**good | options)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("training", [True, False])
def test_the_label_minus_one_is_ignored(training):
    (_, module, _), data = opened(), expected()
    labels = np.array([-1, *data["target"][0][1:]])
    # From ONNX Runtime 1.19.2.
    assert_close(module.train(training)(data["x"][0], labels)[0], np.float32(1.5024929))
