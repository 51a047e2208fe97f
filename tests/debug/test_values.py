"""Dumps, anomalies, the largest buffers, and logs."""

import logging
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors

import onnx
import pelton as pt
from debug.lines import here
from pelton import nn
from pelton.nn import functional as F
from twins import Learner, assert_same, batch

eager_and_compiled = pytest.mark.parametrize("wrap", [lambda fn: fn, pt.jit], ids=["eager", "compiled"])


def metadata(path):
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata()


@eager_and_compiled
def test_the_chosen_operations_at_the_chosen_steps(wrap, tmp_path):
    function, line = wrap(lambda x: pt.tanh(x * 2) + 1), here()
    function(pt.zeros(2))
    with pt.dump(tmp_path, "tan?", [1, 3]):
        for step in range(4):
            function(pt.asarray([0.1, step]))
            pt.sync()
    function(pt.zeros(2))
    paths = sorted(tmp_path.iterdir())
    assert [(metadata(path)["step"], metadata(path)["site"]) for path in paths] == [("1", line), ("3", line)]
    given = np.float32([0.2, 6])
    assert_same(pt.load(paths[1]), {"input.0": given, "output.0": np.tanh(given)})
    assert_same(pt.replay(paths[1]), [np.tanh(given)])


@eager_and_compiled
def test_every_operation_of_a_step_replays_and_the_step_is_unchanged(wrap, tmp_path):
    learner, twin = Learner(), Learner()
    with pt.dump(tmp_path):
        wrap(learner.step)(*batch())
    twin.step(*batch())
    assert_same(learner.state(), twin.state())
    paths = list(tmp_path.iterdir())
    assert any("adam" in path.name for path in paths)
    for path in paths:
        assert_same(pt.replay(path), [value for name, value in pt.load(path).items() if "output" in name])


@eager_and_compiled
def test_a_failing_operation_is_written_and_fails_again(wrap, tmp_path):
    with pytest.raises(IndexError), pt.dump(tmp_path, match=None):
        wrap(lambda table, index: (table * 2)[index + 1] + 1)(pt.arange(3.0), pt.asarray([0, 6]))
    (path,) = tmp_path.iterdir()
    assert "7" in metadata(path)["error"]
    with pytest.raises(IndexError, match="7"):
        pt.replay(path)


def test_the_steps_of_a_compiled_loop_and_dynamic_sizes(tmp_path):
    loop = pt.jit(lambda x: pt.while_loop(lambda x: x.sum() < 20, lambda x: x * 2, x.reshape(-1, 1)), {"x": {0: "n"}})
    with pt.dump(tmp_path):
        loop(pt.ones(3))
    replayed = [
        pt.replay(path)[0].sum().item() for path in sorted(tmp_path.iterdir()) if re.search("mul|reshape", path.name)
    ]
    assert replayed == [3, 6, 12, 24]


def test_an_onnx_node_is_chosen_by_its_name(tmp_path):
    pt.onnx.export(lambda x: pt.sin(pt.cos(x)), (pt.ones(2),), tmp_path / "model.onnx", input_names=["x"])
    model = onnx.load(tmp_path / "model.onnx")
    model.graph.node[0].name = "../../[first]"
    with pt.dump(tmp_path / "dumps", "../../[first]"):
        pt.onnx.InferenceSession(model.SerializeToString()).run(None, {"x": np.zeros(2, np.float32)})
    assert [path.name for path in (tmp_path / "dumps").iterdir()] == ["0000-000000-cos.safetensors"]


def test_the_first_version_of_the_format_replays():
    (product,) = pt.replay(Path(__file__).parents[1] / "data" / "dump-1.safetensors")
    assert product.tolist() == [[7, 10], [15, 22]]


def test_other_files_do_not_replay(tmp_path):
    pt.save({"input.0": pt.ones(1)}, tmp_path / "plain")
    with pytest.raises(ValueError, match="not written by dump"):
        pt.replay(tmp_path / "plain")


@eager_and_compiled
@pytest.mark.parametrize(("value", "finding"), [(0.5, "gave a NaN"), (1.0, "gave an infinity")])
def test_the_first_anomaly_names_its_line(wrap, value, finding):
    first, line = lambda x: pt.log(x - 1), here()
    with pytest.raises(FloatingPointError, match=f"log at {re.escape(line)} {finding}"), pt.detect_anomaly():
        wrap(lambda x: pt.sqrt(first(x * 1) * 2))(pt.asarray([2.0, value]))
    assert np.isnan(pt.log(pt.asarray(-1.0)).item())


@eager_and_compiled
def test_an_anomaly_in_backward_names_the_forward_line_and_spares_the_weights(wrap, tmp_path):
    weight = pt.Tensor(pt.zeros(2), True)
    optimizer, (root, line) = pt.optim.SGD([weight], lr=1), (lambda x: pt.sqrt(x), here())

    def step():
        (root(weight) + weight).sum().backward()
        optimizer.step()

    with pytest.raises(pt.Error, match=re.escape(f"{line} (backward)")), pt.detect_anomaly(), pt.dump(tmp_path, None):
        wrap(step)()
    assert weight.tolist() == [0, 0]
    (path,) = tmp_path.iterdir()
    assert not pt.isfinite(pt.replay(path)[0]).all()


@eager_and_compiled
def test_sound_training_with_masks_has_no_anomaly(wrap):
    layer, learner, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), Learner(dropout=0.5), pt.randn(2, 4, 8)
    mask = pt.triu(pt.full((4, 4), -pt.inf), 1)

    def step(x):
        scores = (x @ x.mT).masked_fill(mask < 0, -pt.inf)
        loss = layer(x, mask).square().mean() + F.softmax(scores, -1).sum() + pt.logsumexp(scores, -1).sum()
        loss.backward()
        return loss + learner.step(*batch())

    with pt.detect_anomaly():
        assert np.isfinite(wrap(step)(x).item())


def test_the_largest_buffers_have_their_lines():
    size = 50 << 20
    made, first = pt.ones(size // 4)[:], here()
    uploaded, second = pt.asarray(np.ones(size + 8, np.uint8), copy=True), here()
    compiled, third = pt.jit(lambda x: pt.concat([x, x]))(made), here()
    pt.sync()
    expected = [(2 * size, third), (size + 8, second), (size, first)]
    listed = [(entry["bytes"], entry["site"]) for entry in pt.memory_stats()["largest"]]
    assert [(size, site) for size, site in listed if site in (first, second, third)] == expected
    del made, uploaded, compiled
    assert not {first, second, third} & {entry["site"] for entry in pt.memory_stats()["largest"]}


def test_a_new_trace_is_logged_with_its_reason(caplog):
    function = pt.jit(pt.sin)
    with caplog.at_level(logging.INFO, "pelton"):
        function(pt.ones(1)), function(pt.ones(1)), function(pt.ones(2))
    assert [record.name for record in caplog.records] == ["pelton.jit"] * 2
    assert "(2,)" in caplog.messages[1]


@eager_and_compiled
@pytest.mark.parametrize(
    "formula",
    [
        lambda x: F.binary_cross_entropy(x, pt.asarray([0.0, 1])),
        lambda x: x[:, None] ** pt.arange(3.0),
        lambda x: pt.asarray([0.0, 2]) ** (x + 1),
        lambda x: pt.atan2(x, x),
    ],
)
def test_a_finite_gradient_at_an_edge_has_no_anomaly_on_its_way(wrap, formula):
    with pt.detect_anomaly():
        assert pt.isfinite(wrap(pt.grad(lambda x: formula(x).sum()))(pt.asarray([0.0, 1]))).all()


def test_a_mask_hides_no_overflow_beside_it():
    scores = pt.asarray([-pt.inf, 100.0])
    with pytest.raises(FloatingPointError, match=r"exp .* gave an infinity"), pt.detect_anomaly():
        pt.exp(scores)


def test_an_anomaly_in_a_stage_names_the_pipelines_call():
    with pt.detect_anomaly():
        results, line = pt.parallel.Pipeline([pt.negative, pt.sqrt]).map([pt.ones(1)]), here()
        with pytest.raises(FloatingPointError, match=re.escape(f"sqrt at {line} (stage 1)")):
            next(results)


@pytest.mark.parametrize("steps", [-1, "", [0.5]])
def test_bad_steps_are_refused(steps, tmp_path):
    with pytest.raises(pt.Error, match="step"), pt.dump(tmp_path, steps=steps):
        pass


def test_a_block_inside_a_compiled_function_is_refused():
    with pytest.raises(NotImplementedError, match="around its call"):
        pt.jit(lambda: pt.detect_anomaly().__enter__())()
