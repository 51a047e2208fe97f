"""ONNX Runtime's checkpoints: theirs and ours go on training, and damaged ones get an error."""

import os
import shutil
import struct
import zlib

import flatbuffers
import numpy as np
import pytest

import pelton as pt
from ort_artifacts import DATA, PERCEPTRON, assert_close, expected, opened, train
from pelton.onnx.training import _checkpoint
from pelton.onnx.training.api import CheckpointState

THEIRS, OURS = DATA / "perceptron/after-five-steps", DATA / "pelton-1/checkpoint"
load, save = CheckpointState.load_checkpoint, CheckpointState.save_checkpoint


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"


@pytest.mark.parametrize("prefix", [PERCEPTRON, f"{DATA}/pelton-1/"], ids=["their-models", "our-models"])
@pytest.mark.parametrize("checkpoint", [THEIRS, OURS], ids=["theirs", "ours"])
def test_training_goes_on_from_a_stored_checkpoint(prefix, checkpoint):
    state, module, optimizer = opened(prefix, checkpoint)
    assert list(state.properties) == [("best", float(np.float32(0.1))), ("epoch", -(2**40)), ("note", "naïve")]
    assert_close(train(module, optimizer, expected(), range(5, 10)), expected()["losses"][5:])


def test_we_write_the_very_bytes_that_onnx_runtime_went_on_from(path):
    save(load(OURS), path, include_optimizer_state=True)
    flatbuffer = OURS.read_bytes()
    assert path.read_bytes() == flatbuffer + b"pelton.crc32" + struct.pack("<II", zlib.crc32(flatbuffer), 0)
    assert_close(np.load(DATA / "pelton-1/losses.npy"), expected()["losses"][5:])


def test_without_its_state_the_optimizer_starts_afresh(path):
    save(load(THEIRS), path)
    state, module, optimizer = opened(checkpoint=path)
    before = state.parameters["b2"].data.copy()
    assert_close(train(module, optimizer, expected(), [5]), expected()["losses"][5:6])
    # Adam's first step is as long as its rate.
    np.testing.assert_allclose(abs(state.parameters["b2"].data - before), 0.05, rtol=1e-2)


def test_parameters_by_name():
    parameters = load(THEIRS).parameters
    assert [(name, each.name, each.requires_grad) for name, each in parameters][:2] == [
        ("b1", "b1", False),
        ("b2", "b2", True),
    ]
    assert len(parameters) == 4 and "w1" in parameters and "gain" not in parameters
    assert repr(parameters["b1"]) == "Parameter(name=b1, requires_grad=False)"
    with pytest.raises(KeyError, match="no parameter 'gain'"):
        parameters["gain"] = np.ones(5)
    with pytest.raises(RuntimeError, match=r"has the shape \(1,\), not \(5,\)"):
        parameters["b1"] = np.ones(1)


def test_properties_are_saved_as_they_read(path):
    state = load(THEIRS)
    given = {"epoch": "now text", "": "", "flag": True, "loss": np.array(0.25), "count": np.int8(3), "nul": b"a\0b"}
    for name, value in given.items():
        state.properties[name] = value
    save(state, path)
    found = dict(iter(load(path).properties))
    assert found == dict(iter(state.properties)) and len(state.properties) == 8 and "loss" in state.properties
    assert [found[name] for name in given] == ["now text", "", 1, 0.25, 3, "a\0b"]
    for value, error in (([1], TypeError), (2**63, OverflowError), ("\ud800", ValueError)):
        with pytest.raises(error):
            state.properties["bad"] = value
    with pytest.raises(KeyError, match="no property 'bad'"):
        state.properties["bad"]


@pytest.mark.parametrize("most_inline", [0, 400])
def test_a_large_checkpoint_has_a_second_file(most_inline, path, monkeypatch):
    monkeypatch.setattr(_checkpoint, "_MOST_INLINE_BYTES", most_inline)
    save(load(THEIRS), path, include_optimizer_state=True)
    assert_close(train(*opened(checkpoint=path)[1:], expected(), range(5, 8)), expected()["losses"][5:8])
    os.truncate(f"{path}.data", 50)
    with pytest.raises(ValueError, match="bytes of external data"):
        load(path)
    os.unlink(f"{path}.data")
    with pytest.raises(FileNotFoundError, match=r"checkpoint\.data"):
        load(path)


def test_the_second_file_of_another_checkpoint_is_refused(path, monkeypatch):
    monkeypatch.setattr(_checkpoint, "_MOST_INLINE_BYTES", 0)
    save(state := load(THEIRS), path)
    earlier = path.read_bytes()
    state.parameters["b2"].data[0] += 1
    save(state, path)
    path.write_bytes(earlier)
    with pytest.raises(ValueError, match="belongs to another checkpoint"):
        load(path)


def test_a_flipped_bit_is_found(path):
    save(load(THEIRS), path)
    whole = path.read_bytes()
    for at in range(8, len(whole) - 20, 11):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with pytest.raises(ValueError, match="checksum does not match"):
            load(path)


@pytest.mark.parametrize("renames", [1, 2, 3])
def test_a_kill_after_any_rename_leaves_a_whole_checkpoint(renames, path, tmp_path_factory, monkeypatch):
    def replace_and_copy(source, target, replace=os.replace):
        replace(source, target)
        copies.append(shutil.copytree(path.parent, tmp_path_factory.mktemp("killed") / "copy") / path.name)

    monkeypatch.setattr(_checkpoint, "_MOST_INLINE_BYTES", 0)
    state, copies = load(THEIRS), []
    state.parameters["b2"].data[0] = 1
    save(state, path)
    state.parameters["b2"].data[0] = 2
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_and_copy)
        save(state, path)
    killed = copies[renames - 1]
    assert load(killed).parameters["b2"].data[0] == min(renames, 2)
    state.parameters["b2"].data[0] = 3
    save(state, killed)
    assert load(killed).parameters["b2"].data[0] == 3
    assert sorted(os.listdir(killed.parent)) == ["checkpoint", "checkpoint.data"]


@pytest.mark.parametrize("most_inline", [0, 2**30])
def test_a_failed_save_leaves_the_old_files(most_inline, path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(_checkpoint, "_MOST_INLINE_BYTES", most_inline)
    save(load(f"{PERCEPTRON}checkpoint"), path)
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        save(load(THEIRS), path, include_optimizer_state=True)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


def test_damage_anywhere_gives_an_error_of_ours_or_a_checkpoint(path):
    whole, refused = THEIRS.read_bytes(), 0
    for at in range(0, len(whole), 4):
        for word in (0x7FFFFFF0, 0xFFFFFFFC, 1):
            path.write_bytes(whole[:at] + struct.pack("<I", word) + whole[at + 4 :])
            try:
                load(path)
            except pt.Error as error:
                refused += 1
                assert str(path) in str(error)
    assert refused > len(whole) // 4
    # The last few bytes only end a string.
    for size in range(0, len(whole) - 4, 7):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"cut short|not a checkpoint"):
            load(path)


def tensor(name="w", dims=(1,), element=1, raw=bytes(4)):
    return {0: name, 2: np.array(dims, "<i8"), 3: np.int32(element), 4: np.frombuffer(raw, np.uint8)}


def encoded(*tensors, version=2):
    """A checkpoint from the reference builder. A dict is a table by slot. An array is stored only once."""

    def built(value):
        if isinstance(value, str):
            return builder.CreateString(value)
        if isinstance(value, np.ndarray):
            if id(value) not in vectors:
                vectors[id(value)] = builder.CreateNumpyVector(value)
            return vectors[id(value)]
        if isinstance(value, list):
            offsets = [built(table) for table in value]
            builder.StartVector(4, len(offsets), 4)
            for offset in reversed(offsets):
                builder.PrependUOffsetTRelative(offset)
            return builder.EndVector()
        fields = {slot: field if isinstance(field, np.integer) else built(field) for slot, field in value.items()}
        builder.StartObject(max(fields) + 1)
        scalars = {np.int32: builder.PrependInt32Slot, np.int64: builder.PrependInt64Slot}
        for slot, field in fields.items():
            scalars.get(type(field), builder.PrependUOffsetTRelativeSlot)(slot, int(field), -1)
        return builder.EndObject()

    builder, vectors = flatbuffers.Builder(), {}
    builder.Finish(built({0: np.int32(version), 1: {0: list(tensors)}}), b"ODTC")
    return bytes(builder.Output())


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (encoded(tensor(), version=3), "version 3"),
        (encoded(tensor(), tensor()), "'w' twice"),
        (encoded(tensor(dims=[2**40])), "needs 4398046511104 bytes, but has 4"),
        (encoded(tensor(dims=[0, 2**62, 2**62], raw=b"")), "has the shape"),
        (encoded(tensor(dims=[-1, -1])), "has the shape"),
        (encoded(tensor(dims=[1] * 100)), "has the shape"),
        (encoded(tensor(element=8)), "element type 8"),
        (encoded(tensor() | {6: np.int64(0)}), "external data"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_wrong_is_named(contents, message, path):
    path.write_bytes(contents)
    with pytest.raises(pt.Error, match=message):
        load(path)


def test_version_1_opens(path):
    path.write_bytes(encoded(tensor(raw=struct.pack("<f", 1.5)), version=1))
    assert load(path).parameters["w"].data.tolist() == [1.5]


def test_a_small_file_cannot_claim_its_bytes_many_times(path):
    shared = tensor(dims=[1000], raw=bytes(4000))
    path.write_bytes(encoded(*(shared | {0: f"w{count}"} for count in range(10))))
    with pytest.raises(ValueError, match="again and again"):
        load(path)
