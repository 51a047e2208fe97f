import hashlib
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest

import pelton as pt
from pelton import nn
from twins import Learner, assert_same, batch

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "program.pelton"


def test_a_saved_step_goes_on_as_the_original(path):
    learner = Learner(dropout=0.5)
    exe = pt.jit(learner.step, dynamic={"x": {0: "n"}, "y": {0: "n"}}).compile(*batch())
    exe(*batch())
    exe.save(path)
    loaded = pt.load_executable(path)
    assert loaded.fingerprint == exe.fingerprint
    for rows in (5, 9, 4):
        assert_same(loaded(*batch(rows, rows)), exe(*batch(rows, rows)), 0)
    assert_same(loaded.state, exe.state, 0)


def test_it_runs_in_a_process_without_the_source(path):
    layer, x = nn.Linear(3, 1), pt.ones((1, 3))
    pt.jit(layer).compile(x).save(path)
    code = "import sys, pelton as pt; print(pt.load_executable(sys.argv[1])(pt.ones((1, 3))).item())"
    output = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True, check=True).stdout
    assert float(output) == pytest.approx(layer(x).item())


Pair = namedtuple("Pair", "left right")


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.history = nn.Parameter(pt.arange(3.0)), [pt.zeros(3), "label"]

    @pt.jit(dynamic={"count": "c"})
    def forward(self, pair, count, *, dtype):
        self.history = [self.history[0] + pair.left * self.weight, "label"]
        doubled = pt.while_loop(lambda x: x.sum() < 10, lambda x: x * 2, pair.right)
        return Pair(self.history[0][:count].astype(dtype), {"doubled": doubled, "count": count + 1, "name": "x"})


def check_decoder(loaded):
    for calls in (1, 2):
        history, rest = loaded(Pair(pt.ones(3), pt.ones(2)), calls + 1, dtype=pt.float64)
        assert (history.dtype, history.tolist()) == (pt.float64, [0, calls, 2 * calls][: calls + 1])
        assert (rest["doubled"].tolist(), rest["count"], rest["name"]) == ([8, 8], calls + 2, "x")


def test_nestings_constants_loops_and_attributes_survive(path):
    Decoder().forward.compile(Pair(pt.ones(3), pt.ones(2)), 1, dtype=pt.float64).save(path)
    check_decoder(pt.load_executable(path))


def test_version_1_still_loads():
    check_decoder(pt.load_executable(DATA / "version1.pelton"))


def test_gradients_that_it_adds_to_are_saved(path):
    weight = pt.ones(2, requires_grad=True)
    weight.grad = pt.ones(2)

    def accumulate(x):
        (weight * x).sum().backward()
        return weight.grad

    pt.jit(accumulate).compile(pt.ones(2)).save(path)
    loaded = pt.load_executable(path)
    assert [loaded(pt.ones(2)).tolist() for _ in range(2)] == [[2, 2], [3, 3]]


def test_what_a_file_cannot_hold_is_refused_and_the_old_file_stays(path):
    path.write_text("old")
    with pytest.raises(NotImplementedError, match="host callback"):
        pt.jit(lambda: pt.host_callback(print, None)).compile().save(path)
    with pytest.raises(TypeError, match="the argument layer is a ReLU"):
        pt.jit(lambda layer, x: layer(x)).compile(nn.ReLU(), pt.ones(1)).save(path)
    assert path.read_text() == "old"


def test_every_cut_and_every_changed_byte_is_noticed(path):
    whole = (DATA / "version1.pelton").read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match="load_executable: cannot read"):
                pt.load_executable(path)


def test_damage_under_a_right_checksum_gives_errors_and_no_crash(path):
    body, rng, refused = (DATA / "version1.pelton").read_bytes()[:-32], np.random.default_rng(0), 0
    for _ in range(2000):
        damaged = bytearray(body)
        damaged[rng.integers(16, len(body))] ^= 1 << rng.integers(8)
        path.write_bytes(damaged + hashlib.sha256(damaged).digest())
        try:
            pt.load_executable(path)
        except pt.Error:
            refused += 1
    assert refused > 1000


def test_other_files_and_versions_are_named(path):
    pt.save({"x": pt.ones(1)}, path)
    with pytest.raises(ValueError, match=r"not written by Executable\.save"):
        pt.load_executable(path)
    whole = (DATA / "version1.pelton").read_bytes()
    path.write_bytes(whole[:12] + b"\x09" + whole[13:])
    with pytest.raises(ValueError, match=r"version 9.*upgrade"):
        pt.load_executable(path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda contents: contents["results"]["leaves"].__setitem__(0, np.arange(2)),
        lambda contents: contents["arguments"]["leaves"][0].update(position=np.arange(2)),
        lambda contents: contents["arguments"]["leaves"][0].update(position=0.0),
    ],
    ids=["an array for a result", "an array for a position", "a float for a position"],
)
def test_a_description_with_other_types_is_refused(damage, path):
    pt.jit(pt.sin).compile(pt.ones(2)).save(path)
    whole = path.read_bytes()
    path.write_bytes(whole[16:-32])
    damage(contents := pt.load(path))
    pt.save(contents, path)
    body = whole[:16] + path.read_bytes()
    path.write_bytes(body + hashlib.sha256(body).digest())
    with pytest.raises(pt.errors.InvalidValueError, match="its description of the call"):
        pt.load_executable(path)
