import json
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import onnx
import pelton as pt
from debug.lines import here
from pelton import _cli, nn
from pelton.parallel import Pipeline, cpu_devices, pmap
from twins import Learner, batch


def of(profile, category, name=None):
    return [event for event in profile.events if event["cat"] == category and name in (None, event["name"])]


@pytest.mark.parametrize("wrap", [lambda fn: fn, pt.jit], ids=["eager", "compiled"])
def test_a_kernel_has_its_line_its_work_and_its_step(wrap):
    a, b = pt.ones((300, 500)), pt.ones((500, 700))
    product, line = wrap(lambda a, b: a @ b), here()
    with pt.profile() as profile:
        for _ in range(3):
            product(a, b)
            pt.sync()
    product(a, b)
    found = [event["args"] for event in of(profile, "kernel", "matmul")]
    assert [(args["step"], args["site"]) for args in found] == [(step, line) for step in range(3)]
    assert {(args["flops"], args["bytes"]) for args in found} == {(2 * 300 * 500 * 700, 4 * (150 + 350 + 210) * 1000)}
    assert of(profile, "dispatch")


@pytest.mark.parametrize("wrap", [lambda fn: fn, pt.jit], ids=["eager", "compiled"])
def test_a_gradient_has_the_line_of_its_forward_operation(wrap):
    weight = pt.Tensor(pt.ones((8, 8)), True)

    def step(x):
        product, line = x @ weight, here()
        (product * product).sum().backward()
        return line

    with pt.profile() as profile:
        line = wrap(step)(pt.ones((4, 8)))
    assert [event["args"]["site"] for event in of(profile, "kernel") if "flops" in event["args"]] == [
        line,
        f"{line} (backward)",
    ]


def test_compilation_waits_copies_callbacks_and_collectives():
    with pt.profile() as profile:
        x = pt.asarray(np.ones((4, 3), np.float32))
        pt.jit(lambda x: pt.host_callback(lambda x: threading.Event().wait(0.05) or x, pt.Spec(x.shape, x.dtype), x))(
            x
        ).numpy()
        pmap(pt.distributed.all_reduce, cpu_devices(2))(x)
    assert [event["name"] for event in of(profile, "compile")] == ["trace", "passes", "bind sizes"]
    assert {event["args"]["row"] for event in of(profile, "collective", "all_reduce(sum)")} == {"shard 0", "shard 1"}
    assert [event["args"]["row"] for event in of(profile, "callback")] == ["cpu:0 stream"]
    assert of(profile, "copy", "from the host")[0]["args"]["bytes"] == 48
    assert of(profile, "queue")
    assert of(profile, "wait")


def test_the_table_adds_up_the_events():
    learner = Learner()
    with pt.profile() as profile:
        for seed in range(2):
            learner.step(*batch(seed, 512))
            pt.sync()
    events = of(profile, "kernel", "linear")
    row = next(line.split() for line in profile.table("operation", rows=None).splitlines() if line.endswith(" linear"))
    microseconds = sum(event["dur"] for event in events)
    whole = sum(event["dur"] for event in profile.events if event["cat"] in ("kernel", "copy"))
    rates = [sum(event["args"][key] for event in events) / microseconds / 1e3 for key in ("flops", "bytes")]
    expected = [4, microseconds / 1e3, 100 * microseconds / whole, *rates]
    assert [*map(float, row[:5])] == pytest.approx(expected, rel=0.01, abs=0.06)
    assert [line.split()[-1] for line in profile.table("step").splitlines()[2:]] == ["0", "1"]
    assert "twins.py:" in profile.table(step=1)
    with pytest.raises(ValueError, match="by must be"):
        profile.table("colour")


def test_the_trace_shows_stages_overlapping_on_rows_that_nest(tmp_path):
    meeting = threading.Barrier(2, timeout=60)

    def meet_on(wanted):
        return lambda x: (x.item() == wanted and meeting.wait(), x + 0)[1]

    with pt.profile() as profile:
        for _ in range(2):
            list(Pipeline([meet_on(1), meet_on(0)]).map(pt.asarray(n) for n in range(2)))
    profile.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    rows = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    assert sorted(name for name in rows.values() if "stage" in name) == ["stage 0", "stage 1"]
    spans = [event for event in events if event["ph"] == "X"]
    stages = {(event["name"], event["args"]["note"]): event for event in spans if event["cat"] == "stage"}
    first, second = stages["stage 0", "item 1"], stages["stage 1", "item 0"]
    assert max(first["ts"], second["ts"]) < min(first["ts"] + first["dur"], second["ts"] + second["dur"])
    for row in rows:
        ends = []
        for event in (event for event in spans if event["tid"] == row):
            ends = [end for end in ends if end > event["ts"] + 1e-4] + [event["ts"] + event["dur"]]
            assert all(outer > ends[-1] - 1e-3 for outer in ends)


def test_profiles_nest():
    with pt.profile() as outer:
        pt.sin(pt.ones(2))
        with pt.profile() as inner:
            pt.cos(pt.ones(2))
        pt.exp(pt.ones(2))
    assert [[e["name"] for e in of(each, "kernel") if e["name"] != "full"] for each in (outer, inner)] == [
        ["sin", "cos", "exp"],
        ["cos"],
    ]


def test_the_environment_profiles_a_process(tmp_path):
    environment = os.environ | {"PELTON_PROFILE": "trace.json"}
    code = "import os, pelton as pt; os.chdir('/'); pt.tanh(pt.ones(3))"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)
    assert "tanh" in [event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]]


HOSTILE = 'dense/"0"\n\x1b[2J'


@pytest.fixture
def model(tmp_path):
    path = tmp_path / "model.onnx"
    pt.onnx.export(nn.Sequential(nn.Linear(6, 64, bias=False), nn.ReLU()), batch()[:1], path)
    proto = onnx.load(path)
    next(node for node in proto.graph.node if node.op_type in ("MatMul", "Gemm")).name = HOSTILE
    onnx.save(proto, path)
    return path


def test_the_command_shows_nodes(model, tmp_path, capsys):
    assert _cli.main(["profile", str(model), "--runs", "3", "--json", "--trace", str(tmp_path / "trace.json")]) == 0
    (row,) = [row for row in json.loads(capsys.readouterr().out)["by_site"] if row["gflops"]]
    assert row["site"] == HOSTILE
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert _cli.main(["profile", str(model)]) == 0
    assert 'dense/"0"\\n\\x1b[2J' in capsys.readouterr().out


def test_a_session_profiles_as_onnx_runtimes_does(model, tmp_path):
    options = pt.onnx.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "runs")
    session = pt.onnx.InferenceSession(model, options)
    session.run(None, {session.get_inputs()[0].name: batch()[0].numpy()})
    with open(session.end_profiling()) as file:
        assert HOSTILE in [event.get("args", {}).get("site") for event in json.load(file)["traceEvents"]]
    assert session.end_profiling() == ""
