"""A model goes on with the weights that it was loaded with, and is saved without a second copy of them."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import onnx
import pelton as pt
from onnx_models import build, normal, stored
from pelton.onnx.training import api, artifacts

ROWS = np.array([0, 2000])


def write_lookup(path, seed, rows=2048, external=False):
    """Writes in place, as most programs do, and gives the answer for `ROWS`."""
    table, matrix = normal(rows, 256, seed=seed), normal(256, 512, seed=seed)
    text = "(int64[n] i) => (float[n, 512] y) { x = Gather(table, i)  y = MatMul(x, matrix) }"
    if external:
        path.with_name("weights").write_bytes(b"")
    onnx.save(build(text, table=table, matrix=matrix), path, save_as_external_data=external, location="weights")
    return table[ROWS % rows] @ matrix


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize("external", [False, True], ids=["inline", "external"])
@pytest.mark.parametrize("rows", [8, 2048, 3000], ids=["shorter", "same-size", "longer"])
def test_writing_over_a_model_changes_nothing(rows, external, tmp_path):
    expected = write_lookup(path := tmp_path / "m.onnx", 0, external=external)
    cold, warm, module = pt.onnx.InferenceSession(path), pt.onnx.InferenceSession(path), pt.onnx.load(path)
    warm.run(None, {"i": ROWS[:1]})
    write_lookup(path, 1, rows, external)
    module.save(tmp_path / "again.onnx")
    for session in (cold, warm, pickle.loads(pickle.dumps(cold)), pt.onnx.InferenceSession(tmp_path / "again.onnx")):
        assert_close(session.run(None, {"i": ROWS})[0], expected)
    for each in (module, pickle.loads(pickle.dumps(module))):
        assert_close(each(ROWS).detach().numpy(), expected)


def test_a_training_module_exports_the_external_data_that_it_was_made_with(tmp_path):
    x, frozen, trained = normal(1, 20), normal(20, 20), normal(20)
    text = "(float[1, 20] x) => (float[1, 20] y) { p = MatMul(x, frozen)  y = Add(p, trained) }"
    model, loss = build(text, frozen=frozen, trained=trained), artifacts.LossType.MSELoss
    artifacts.generate_artifacts(model, ["trained"], loss=loss, artifact_directory=tmp_path)
    onnx.save(onnx.load(path := tmp_path / "eval_model.onnx"), path, save_as_external_data=True, location="weights")
    state = api.CheckpointState.load_checkpoint(tmp_path / "checkpoint")
    module = api.Module(tmp_path / "training_model.onnx", state, path)
    (tmp_path / "weights").write_bytes(bytes(frozen.nbytes))
    module.export_model_for_inferencing(tmp_path / "m.onnx", ["y"])
    assert_close(pt.onnx.InferenceSession(tmp_path / "m.onnx").run(None, {"x": x})[0], x @ frozen + trained)


def test_the_private_copy_has_no_name_and_needs_no_temporary_folder(tmp_path, monkeypatch):
    expected = write_lookup(path := tmp_path / "m.onnx", 0)
    for folder in (tmp_path, tmp_path / "absent"):
        monkeypatch.setenv("TMPDIR", str(folder))
        session = pt.onnx.InferenceSession(path)
        assert os.listdir(tmp_path) == ["m.onnx"]
        assert_close(session.run(None, {"i": ROWS})[0], expected)


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
def test_without_room_on_any_disk_the_copy_is_in_memory(tmp_path):
    import resource

    expected = write_lookup(path := tmp_path / "m.onnx", 0)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        session = pt.onnx.InferenceSession(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    os.truncate(path, 0)
    assert_close(session.run(None, {"i": ROWS})[0], expected)


@pytest.mark.parametrize("external", [False, True])
def test_a_large_adapted_matrix_is_merged_block_by_block(external, tmp_path):
    matrix = normal(1500, 700)
    onnx.save(build("(float[n, 1500] x) => (float[n, 700] y) { y = MatMul(x, w) }", w=matrix), tmp_path / "m.onnx")
    module = pt.onnx.load(tmp_path / "m.onnx")
    module.add_lora(2, alpha=4)
    down, up = normal(2, 1500), normal(700, 2)
    module.load_state_dict({"w.lora_A": down, "w.lora_B": up}, strict=False)
    module.save(tmp_path / "merged.onnx", external_data=external)
    assert_close(stored(onnx.load(tmp_path / "merged.onnx"))["w"], matrix + 2 * (up @ down).T)


def test_external_data_by_a_path_that_comes_back_inside(tmp_path):
    expected = write_lookup(path := tmp_path / "m.onnx", 0, external=True)
    model = onnx.load(path, load_external_data=False)
    for location, is_inside in (("sub/../weights", True), (f"sub/../../{tmp_path.name}/weights", False)):
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        if is_inside:
            assert_close(pt.onnx.InferenceSession(path).run(None, {"i": ROWS})[0], expected)
        else:
            with pytest.raises(ValueError, match="outside the model's folder"):
                pt.onnx.InferenceSession(path)


SAVES = """
import re
import pelton as pt
from pelton.onnx.training import artifacts, api

def check(name, save):
    def kilobytes(field):
        return int(re.search(rf"{field}:\\s*(\\d+)", open("/proc/self/status").read())[1])

    pt.sync(), pt.empty_cache()
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    before = kilobytes("VmRSS")
    save()
    assert (grown := kilobytes("VmHWM") - before) < 24 << 10, f"{name} took {grown} kB for a model of 48 MB"

layer, x = pt.nn.Linear(4096, 3072, bias=False), pt.ones((1, 4096))
executable = pt.jit(layer).compile(x)
check("pt.save", lambda: pt.save(layer.state_dict(), "m.safetensors"))
check("Executable.save", lambda: executable.save("m.pelton"))
check("pt.load", lambda: pt.load("m.safetensors"))
check("load_executable", lambda: pt.load_executable("m.pelton"))
check("export", lambda: pt.onnx.export(layer, x, "m.onnx"))
contents = open("m.onnx", "rb").read()
check("loading bytes", lambda: pt.onnx.InferenceSession(contents))
module = pt.onnx.load("m.onnx")
check("pt.save of mapped weights", lambda: pt.save(module.state_dict(), "m.safetensors"))
check("save", lambda: module.save("n.onnx"))
module.add_lora(2)
check("save with LoRA and external data", lambda: module.save("n.onnx", external_data=True))
options = pt.onnx.SessionOptions(optimized_model_filepath="n.onnx")
check("optimized_model_filepath", lambda: pt.onnx.InferenceSession("m.onnx", options))

artifacts.generate_artifacts("m.onnx", ["weight"], loss=artifacts.LossType.MSELoss, optimizer=artifacts.OptimType.AdamW)
state = api.CheckpointState.load_checkpoint("checkpoint")
trained = api.Module("training_model.onnx", state, "eval_model.onnx")
api.Optimizer("optimizer_model.onnx", trained).step()
check("save_checkpoint", lambda: api.CheckpointState.save_checkpoint(state, "checkpoint", True))
check("export_model_for_inferencing", lambda: trained.export_model_for_inferencing("n.onnx", ["output"]))
"""


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux's record of the peak")
def test_no_save_or_load_holds_a_second_copy(tmp_path):
    done = subprocess.run([sys.executable, "-c", SAVES], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
