"""`pelton inspect`, `run` and `bench`."""

import io
import json
import pickle
import random
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pelton as pt
from onnx_models import build, floats, normal, perceptron, perceptron_of, stored
from pelton._cli import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(perceptron())


def save(model):
    Path("model.onnx").write_bytes(model.SerializeToString())


@pytest.fixture
def command(capsys):
    def run(name, *arguments):
        """What it prints, and with --json, what that means."""
        assert main([name, "model.onnx", *arguments]) == 0
        text, complaints = capsys.readouterr()
        assert not complaints
        return json.loads(text, parse_constant=pytest.fail) if "--json" in arguments else text

    return run


def by_name(rows, *keys):
    return {row["name"]: tuple(row[key] for key in keys) for row in rows}


def test_inspect_gives_types_and_shapes(command):
    report = command("inspect", "--json")
    assert by_name(report["inputs"], "type", "shape") == {"x": ("float32", ["batch", 4])}
    assert by_name(report["values"], "operator", "shape")["hidden"] == ("Relu", ["batch", 300])
    assert (report["can_run"], report["parameters"], report["unsupported"]) == (True, 2403, [])
    assert command("inspect", "--size", "batch=7", "--json")["outputs"][0]["shape"] == [7, 3]
    lines = [" ".join(line.split()) for line in command("inspect").splitlines()]
    assert {"hidden float32 (batch, 300) Relu", "w1 float32 (4, 300) yes", "would train 4 2,403"} <= set(lines)
    assert "hidden" not in command("inspect", "--brief")


def test_inspect_says_why_a_tensor_would_not_train(command):
    text = """(float[n, 3, 2] x) => (float[n, 3, 2] y, int64[n, 3, 1] best) {
        normalized = BatchNormalization(x, gamma, beta, mean, variance)
        matrix = DequantizeLinear(codes, scale)
        y = MatMul(normalized, matrix)
        scores = MatMul(x, chooser)
        best = ArgMax<axis = 2>(scores)
    }"""
    statistics = {name: abs(normal(3)) for name in ("gamma", "beta", "mean", "variance")}
    save(build(text, **statistics, codes=np.ones((2, 2), np.int8), scale=floats(0.5), chooser=normal(2, 5)))
    assert by_name(command("inspect", "--json")["weights"], "trains", "reason") == {
        "gamma": (True, None),
        "beta": (True, None),
        "mean": (False, "running statistic"),
        "variance": (False, "running statistic"),
        "scale": (False, "scalar"),
        "codes": (False, "quantized or integer"),
        "chooser": (False, "no gradient reaches it"),
    }


def test_inspect_works_on_a_model_that_cannot_run(command):
    text = """(float[n, ?] x, string[2] words) => (float[n, 9] y) {
        [odd] unknown = Frobnicate(x)
        y = Mul(unknown, w)
        where = NonZero(x)
        flat = Flatten<axis = 0>(x)
        same = Identity(words)
    }"""
    save(build(text, w=normal(9)))
    report = command("inspect", "--json")
    assert not report["can_run"] and "odd" in report["unsupported"][0]["node"]
    shapes = {name: shape for name, (shape,) in by_name(report["values"], "shape").items()}
    assert shapes == {"unknown": None, "y": None, "where": [2, None], "flat": [1, "n*x[1]"], "same": None}
    assert report["outputs"] == [{"name": "y", "type": "float32", "shape": ["n", 9]}]
    assert report["parameters"] == 9
    assert "Frobnicate" in command("inspect").partition("Unsupported")[2]


@pytest.mark.parametrize("given", ["x.npy", "x=x.npy", "x.npz", "x=other.npz"])
def test_run_reads_and_writes_numpy_files(command, given):
    x = normal(5, 4)
    np.save("x.npy", np.asfortranarray(x).astype(">f8"))
    np.savez_compressed("x.npz", x=x)
    np.savez("other.npz", x)
    expected = perceptron_of(x, **stored(perceptron()))
    (summary,) = command("run", given, "--output", "y.npz", "--json")["outputs"]
    assert summary["shape"] == [5, 3] and summary["mean"] == pytest.approx(expected.mean(), rel=1e-4)
    assert_allclose(np.load("y.npz")["y"], expected, rtol=1e-4, atol=1e-5)
    assert "(5, 3)" in command("run", "-o", "y.npy", given)
    assert_allclose(np.load("y.npy"), expected, rtol=1e-4, atol=1e-5)


def test_random_inputs_follow_the_options_and_the_files(command):
    save(build("(float[n, m] a, int64[n, ?] b, bool[1] c) => (float[n, m] y) { y = Identity(a) }"))

    def shapes(*arguments):
        return [row["shape"] for row in command("run", *arguments, "--json")["inputs"]]

    assert shapes() == [[1, 64], [1, 64], [1]]
    assert shapes("--size", "m=0", "--shape", "b=3x5") == [[3, 0], [3, 5], [1]]
    np.save("a.npy", normal(6, 2))
    assert shapes("a.npy") == [[6, 2], [6, 64], [1]]
    assert command("run") == command("run") != command("run", "--seed", "1")


def test_outputs_of_every_kind(command):
    text = """(float[3] x) => (float[3] file, seq(float[3]) items, string[3] words, bfloat16[3] half) {
        file = Div(x, zeros)
        items = SequenceConstruct(x, x)
        words = Cast<to = 8>(x)
        half = Cast<to = 16>(x)
    }"""
    save(build(text, zeros=np.zeros(3, np.float32)))
    np.save("x.npy", floats([1, -2, 0]))
    outputs = command("run", "x.npy", "-o", "all.npz", "--json")["outputs"]
    assert (outputs[0]["first_values"], outputs[0]["mean"]) == (["Infinity", "-Infinity", "NaN"], "NaN")
    written = np.load("all.npz")
    assert list(written) == ["file", "items[0]", "items[1]", "words", "half"]
    assert written["half"].tolist() == written["words"].astype(float).tolist() == [1, -2, 0]
    assert "inf -inf nan" in command("run", "x.npy")


def test_bench(command):
    report = command("bench", "--runs", "5", "--threads", "1", "--size", "batch=2", "--json")
    assert (report["runs"], report["threads"], report["execution"]) == (5, 1, "it ran compiled")
    assert 0 < report["min_ms"] <= report["median_ms"] <= report["p90_ms"] <= report["max_ms"]
    assert "median" in command("bench", "--seconds", "0.01")


@pytest.mark.parametrize("arguments", [["inspect"], ["run"], ["bench", "--runs", "1"], ["run", "--size", "q=1"]])
@pytest.mark.parametrize("style", [[], ["--json"]])
def test_names_stay_text(arguments, style, capsys):
    name = "a\x1b[2J\x9b\x7f\u202e\r\nb"
    model = build("(float[n] x) => (float[n] y) { y = Relu(x) }")
    graph = model.graph
    graph.input[0].name = graph.node[0].input[0] = model.producer_name = name
    graph.output[0].name = graph.node[0].output[0] = graph.node[0].name = f"{name}2"
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    model.metadata_props.add(key=name, value=name)
    save(model)
    main([arguments[0], "model.onnx", *arguments[1:], *style])
    shown = "".join(capsys.readouterr())
    assert "[2J" in shown and shown.replace("\n", "").isprintable() and "\nb" not in shown


class Trap:
    def __reduce__(self):
        return open, ("unpickled", "w")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("inspect missing.onnx", "missing.onnx: No such file"),
        ("inspect page.onnx", "HTML"),
        ("inspect . --file other.onnx", "has no single file"),
        ("run broken.onnx", "cannot run: .*Frobnicate"),
        ("run model.onnx missing.npy", "missing.npy: No such file"),
        ("run model.onnx page.onnx", "not a .npy or .npz file"),
        ("run model.onnx pickle.npy", "not a .npy or .npz file"),
        ("run model.onnx objects.npy", "pickled objects"),
        ("run model.onnx objects.npz", "pickled objects"),
        ("run model.onnx cut.npy", "cut short"),
        ("run model.onnx notes.npz", "other things than arrays"),
        ("run model.onnx wide.npy", r"has shape \(2, 5\), but the model needs \(batch, 4\)"),
        ("run model.onnx z=x.npy", "no input 'z'"),
        ("run model.onnx x.npy x.npy", "one input too many"),
        ("run model.onnx x=x.npy x=x.npy", "in both"),
        ("run model.onnx --size rows=2", r"only \['batch'\]"),
        ("run model.onnx --size batch=-1", "as in NAME=8"),
        ("run model.onnx --size batch=99999999999999999", "does not fit in memory"),
        ("bench model.onnx --shape x=2x3x4", r"has shape \(2, 3, 4\)"),
        ("run model.onnx -o y.txt", "must end in .npz"),
        ("run model.onnx -o nowhere/y.npz", "nowhere/y.npz: No such file"),
    ],
)
def test_bad_input_gives_one_line(arguments, message, capsys):
    Path("page.onnx").write_text("<!DOCTYPE html><html></html>")
    Path("broken.onnx").write_bytes(build("(float x) => (float y) { y = Frobnicate(x) }").SerializeToString())
    Path("pickle.npy").write_bytes(pickle.dumps(Trap()))
    np.save("objects.npy", np.array([Trap()]))
    np.savez("objects.npz", x=np.array([Trap()]))
    np.save("x.npy", normal(2, 4))
    np.save("wide.npy", normal(2, 5))
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-3])
    with zipfile.ZipFile("notes.npz", "w") as archive:
        archive.writestr("x", "some notes")
    assert main(arguments.split()) == 1
    printed, complaint = capsys.readouterr()
    assert re.fullmatch(rf"pelton \w+: .*{message}.*\n", complaint) and not printed
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("write", [np.save, lambda file, x: np.savez_compressed(file, x=x)], ids=["npy", "npz"])
def test_damaged_inputs_never_give_a_traceback(write, capsys):
    write(whole := io.BytesIO(), normal(2, 4))
    rng = random.Random(0)
    for _ in range(200):
        data = bytearray(whole.getvalue())
        data[rng.randrange(len(data))] = rng.randrange(256)
        Path("x.data").write_bytes(data)
        assert main(["run", "model.onnx", "x.data"]) == capsys.readouterr().err.count("\n")


def test_the_exit_status_reaches_the_shell():
    done = subprocess.run([sys.executable, "-m", "pelton", "run", "missing.onnx"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)


@pytest.mark.parametrize("options", [("--bits", "8"), ("--calibration", "feed.npz")])
def test_quantize_reports_the_sizes_and_how_far_the_outputs_moved(options, command):
    x, weight = normal(40, 64), normal(64, 300)
    save(build("(float[n,64] x) => (float[n,300] y) { y = MatMul(x, w) }", w=weight))
    np.savez("feed.npz", x=x)
    report = command("quantize", "feed.npz", "-o", "small.onnx", "--json", *options)
    assert report["bytes_after"] == Path("small.onnx").stat().st_size < report["bytes_before"] / 3
    change = pt.onnx.InferenceSession("small.onnx").run(None, {"x": x})[0] - x @ weight
    assert_allclose(report["outputs"][0]["relative_error"], np.linalg.norm(change) / np.linalg.norm(x @ weight), 1e-3)
    text = command("quantize", "-o", "small.onnx", *options)
    assert "100%" in text
    assert "How far the outputs moved" in text
