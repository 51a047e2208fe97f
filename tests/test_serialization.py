"""`save` and `load`, with the safetensors package as the reference for the format."""

import argparse
import gzip
import io
import json
import math
import os
import pickle
import random
import signal
import stat
import struct
import tracemalloc
import zipfile
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import pelton as pt
from pelton import _core, nn
from pelton._io import serialization

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions, links and limits")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def exactly(state):
    """A form that is equal only where types, order and bits are."""
    match state:
        case pt.Tensor():
            return "tensor", state.dtype.name, state.shape, _core.to_bytes(state).tobytes()
        case np.ndarray():
            return "array", state.dtype.name, state.shape, state.tolist()
        case dict():
            return "dict", [(exactly(key), exactly(value)) for key, value in state.items()]
        case list() | tuple():
            return type(state), [exactly(item) for item in state]
    return repr(state)


def file_of(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(dtype="U8", shape=(1,), offsets=(0, 1)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def nested_file(structure, version="1"):
    return file_of({"__metadata__": {"pelton.version": version, "pelton.structure": structure}, "x": entry()}, b"\1")


def checkpoint():
    """What version1.safetensors and version2.safetensors hold, in tests/data."""
    return {
        "model": {
            "layer.weight": pt.asarray([[1.0, -2.5], [0.125, 3.0]]),
            "größe": pt.asarray([1.5], dtype=pt.bfloat16),
        },
        "optimizer": {"state": {0: {"step": pt.asarray(3)}}, "param_groups": [{"betas": (0.9, 0.999), "fused": None}]},
        "mask": pt.asarray([True, False]),
        "history": np.array([1, 2], np.int16),
        "limits": [math.inf, -math.inf, math.nan, 2**70, True],
        "note": "first",
    }


CODES = ["BOOL", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64", "F16", "BF16", "F32", "F64"]


@pytest.mark.parametrize("code", CODES)
def test_every_bit_of_every_dtype_survives(code, path):
    name = "bool" if code == "BOOL" else {"I": "int", "U": "uint", "F": "float", "BF": "bfloat"}[code.rstrip("123468")]
    dtype = getattr(pt, name + code.lstrip("BFILOU"))
    # For floats these hold NaNs with payloads, and subnormals.
    data = b"\1\0\0\1" if code == "BOOL" else bytes(range(256)) + b"\xff" * 8 + b"\1\0\x80\x7f\1\x7c\xf0\x7f"
    shape = [2, len(data) // dtype.itemsize // 2]
    path.write_bytes(file_of({"x": entry(code, shape, (0, len(data)))}, data))
    state = pt.load(path)
    assert (state["x"].dtype, state["x"].shape) == (dtype, tuple(shape))
    pt.save(state, path)
    assert safetensors.deserialize(path.read_bytes()) == [("x", {"dtype": code, "shape": shape, "data": data})]


def test_flat_dicts_are_exchanged_with_the_safetensors_package(path):
    grid = np.arange(12, dtype=np.float32).reshape(3, 4)
    arrays = {"a.b": np.array([1, 2, 3], np.int8), "": np.array(2.5), "空": np.zeros((0, 3), np.int32), "grid": grid}
    safetensors.numpy.save_file(arrays, path, metadata={"format": "np"})
    assert exactly({name: pt.load(path)[name].numpy() for name in arrays}) == exactly(arrays)

    tensors = {name: pt.asarray(array) for name, array in arrays.items()}
    tensors["view"], arrays["view"] = tensors["grid"].T[::-2], grid.T[::-2]
    pt.save(tensors, path)
    assert exactly({name: safetensors.numpy.load_file(path)[name] for name in arrays}) == exactly(arrays)
    with safetensors.safe_open(path, "np") as file:
        assert file.metadata() is None


def test_tensors_are_aligned_in_the_file(path):
    pt.save({"odd": pt.asarray([7], dtype=pt.int8), "wide": pt.asarray([math.pi], dtype=pt.float64)}, path)
    assert path.read_bytes().index(struct.pack("<d", math.pi)) % 8 == 0


@pytest.mark.parametrize(
    "make",
    [
        checkpoint,
        lambda: pt.arange(3),
        lambda: None,
        lambda: [pt.zeros((0, 2**40)), pt.ones((1,) * 32)],
        dict,
        lambda: [(), [], {}, -0.0, 1e-320, 1.0, 1, "", '"\\[{'],
        lambda: {"z": pt.ones(1), "a": pt.zeros(2, dtype=pt.float64)},
        lambda: {"a.b": pt.ones(1), "a": {"b": pt.ones(2)}, "a.b#1": pt.ones(3), 0: pt.ones(4), "0": pt.ones(5)},
        lambda: {"__metadata__": pt.ones(1)},
        lambda: {"\ud800": pt.ones(1), "?": pt.ones(2), "\0\n🌊": pt.ones(3)},
        lambda: {"tensor": "x", "float": "inf", "dict": {"tuple": []}},
        lambda: {"big": np.arange(6, dtype=">i4").reshape(2, 3).T, "none": np.zeros((0, 2)), "flag": np.array(True)},
    ],
)
def test_state_comes_back_as_it_was(make, path):
    pt.save(make(), path)
    assert exactly(pt.load(str(path))) == exactly(make())
    safetensors.deserialize(path.read_bytes())


def test_settings_come_back_and_keep_their_stored_form(path):
    arguments = argparse.Namespace(out=Path("runs/a"), dtype=pt.bfloat16, device=pt.Device("cpu"))
    state = {0.5: {2, 1}, None: frozenset("a"), (1, "b"): b"\0\xff", "args": arguments}
    pt.save(state, path)
    assert exactly(pt.load(path)) == exactly(state)
    with safetensors.safe_open(path, "np") as file:
        stored = json.loads(file.metadata()["pelton.structure"])
    fields = [["out", {"path": "runs/a"}], ["dtype", {"dtype": "bfloat16"}], ["device", {"device": "cpu:0"}]]
    assert stored["dict"] == [
        [0.5, {"set": [1, 2]}],
        [None, {"frozenset": ["a"]}],
        [{"tuple": [1, "b"]}, {"bytes": "00ff"}],
        ["args", {"namespace": {"dict": fields}}],
    ]


def test_the_random_states_of_python_and_numpy_come_back(path):
    states = [random.getstate(), np.random.get_state(), np.random.default_rng(0).bit_generator.state]
    pt.save(states, path)
    assert exactly(pt.load(path)) == exactly(states)


@pytest.mark.parametrize("opener", [open, gzip.open])
def test_an_open_file_is_written_and_read_from_where_it_stands(opener, path):
    with opener(path, "ab") as file:
        file.write(b"title")
        pt.save(obj=checkpoint(), f=file, pickle_protocol=4)
    with opener(path, "rb") as file:
        assert file.read(5) == b"title"
        assert exactly(pt.load(f=file, weights_only=False, mmap=True)) == exactly(checkpoint())


def test_the_wrong_use_of_an_open_file_is_named():
    pt.save(1, file := io.BytesIO())
    with pytest.raises(ValueError, match=r"at its end; after writing it, call seek\(0\)"):
        pt.load(file)
    with pytest.raises(TypeError, match="binary mode"):
        pt.load(io.StringIO("text"))


def test_map_location_moves_every_tensor(path):
    pt.save({"a": [pt.ones(1)]}, path)
    _, second = pt.parallel.cpu_devices(2)
    for map_location in ("cpu:1", second, {"cpu": "cpu:1"}, lambda x, location: x.to_device(f"{location}:1")):
        assert pt.load(path, map_location)["a"][0].device == second
    with pytest.raises(TypeError, match="map_location must be a device"):
        pt.load(path, 1)


def test_numpy_numbers_become_python_numbers(path):
    pt.save({np.int64(1): [np.float32(0.5), np.float64("inf"), np.uint8(3), np.bool_(True)]}, path)
    assert exactly(pt.load(path)) == exactly({1: [0.5, math.inf, 3, True]})


@pytest.mark.parametrize("version", [1, 2])
def test_a_file_of_each_version_loads(version):
    assert exactly(pt.load(Path(__file__).parent / "data" / f"version{version}.safetensors")) == exactly(checkpoint())


@pytest.mark.parametrize("state", [{"w": np.ones(2, "f")}, {"w": np.ones(0, "f"), "v": np.int8(3)}], ids=str)
@pytest.mark.parametrize("is_nested", [False, True])
def test_no_flipped_bit_goes_unnoticed(state, is_nested, path):
    tensors = {name: pt.asarray(value) for name, value in state.items()}
    pt.save({"model": tensors, "epoch": 3} if is_nested else tensors, path)
    whole = path.read_bytes()
    pt.load(path)
    for bit in range(8 * len(whole)):
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        path.unlink()  # Some file systems flush a file that is overwritten.
        path.write_bytes(damaged)
        with pytest.raises(pt.errors.InvalidValueError):
            pt.load(path)


def test_the_checksum_is_the_one_that_the_manual_describes(path):
    pt.save({"w": pt.asarray([[1, 2]], dtype=pt.uint8)}, path)
    fields = json.loads(path.read_bytes()[8:-2])["w"]
    assert int(fields["pelton.crc32"], 16) == zlib.crc32(b'["w","U8",[1,2]]' + bytes([1, 2]))
    path.write_bytes(path.read_bytes()[:-1] + bytes([3]))
    with pytest.raises(ValueError, match="checksum of the tensor 'w' does not match"):
        pt.load(path)


def test_the_checksum_spells_a_name_in_ascii(path):
    pt.save({(name := 'größe\x7f\x1f\n"🌊'): pt.asarray([7], dtype=pt.uint8)}, path)
    description = json.dumps([name, "U8", [1]], separators=(",", ":")).encode()
    assert int(json.loads(path.read_bytes()[8:-1])[name]["pelton.crc32"], 16) == zlib.crc32(description + b"\7")


def test_what_is_saved_has_the_bytes_of_the_stored_version_2(path):
    pt.save(checkpoint(), path)
    assert path.read_bytes() == (Path(__file__).parent / "data" / "version2.safetensors").read_bytes()


@pytest.mark.parametrize("padding", [0, 1], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("size", [0, 3_000_000], ids=["emptied", "overwritten"])
def test_mapped_tensors_outlive_their_file_and_can_be_changed(size, padding, path):
    grid = np.arange(2**19, dtype=np.float32).reshape(512, -1) % 7
    header = json.dumps({"w": entry("F32", grid.shape, (0, grid.nbytes))}).encode().ljust(128 + padding)
    path.write_bytes(file_of(header, grid.tobytes()))
    weight = pt.load(path)["w"]
    path.write_bytes(bytes(size))
    np.testing.assert_array_equal((pt.ones((3, 512)) @ weight).numpy(), np.ones((3, 512)) @ grid)
    weight += 1
    np.testing.assert_array_equal((pt.ones((3, 512)) @ weight).numpy(), np.ones((3, 512)) @ (grid + 1))


def test_a_backward_pass_keeps_no_copy_of_a_loaded_weight(path):
    pt.save({"w": pt.ones((2048, 1024))}, path)
    weight, x = pt.load(path)["w"], pt.ones((16, 2048), requires_grad=True)
    before = pt.memory_stats()["live_bytes"]
    (x @ weight).sum().backward()
    assert x.grad[0, 0].item() == 1024
    assert pt.memory_stats()["live_bytes"] - before < 1 << 20


def test_damage_deep_in_a_mapped_file_is_noticed(path):
    pt.save({"w": pt.ones(2**20), "history": np.arange(2**18)}, path)
    np.testing.assert_array_equal(pt.load(path)["history"], np.arange(2**18), strict=True)
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    with pytest.raises(ValueError, match="checksum of the tensor 'w' does not match"):
        pt.load(path)


def test_a_file_that_another_tool_has_edited_has_no_stale_checksum(path):
    pt.save({"model": {"w": pt.ones(2)}, "epoch": 3}, path)
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata() | {"format": "pt"}
    safetensors.numpy.save_file({"model.w": np.zeros(2, "f")}, path, metadata)
    assert exactly(pt.load(path)) == exactly({"model": {"w": pt.zeros(2)}, "epoch": 3})


def test_a_file_that_changes_while_it_is_read_is_refused(path, monkeypatch):
    safetensors.numpy.save_file({"a": np.zeros(5000), "b": np.zeros(5000)}, path)
    newer, unflatten = safetensors.numpy.save({"a": np.ones(5000), "b": np.ones(5000)}), serialization.unflatten
    os.utime(path, (0, 0))
    monkeypatch.setattr(serialization, "unflatten", lambda *args: path.write_bytes(newer) and unflatten(*args))
    with pytest.raises(ValueError, match="written to while it was being read"):
        pt.load(path)


@pytest.mark.parametrize("convert", [pt.asarray, np.asarray])
def test_a_large_tensor_is_written_in_pieces_whatever_its_strides(convert, path):
    grid = np.arange(3 * 2**20, dtype=np.int32).reshape(2, 2**19, 3)
    for axes in ((0, 1, 2), (0, 2, 1)):
        x = convert(grid)
        x = x if axes == (0, 1, 2) else x.mT if isinstance(x, pt.Tensor) else x.transpose(axes)
        tracemalloc.start()
        try:
            pt.save({"x": x}, path)
            assert tracemalloc.get_traced_memory()[1] < grid.nbytes / 4
        finally:
            tracemalloc.stop()
        assert np.array_equal(safetensors.numpy.load_file(path)["x"], grid.transpose(axes))


def test_a_parameter_under_two_names_saves_and_loads(path):
    def tied():
        model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
        model[1].weight = model[0].weight
        return model

    source, target = tied(), tied()
    pt.save(source.state_dict(), path)
    assert set(safetensors.numpy.load_file(path)) == {"0.weight", "1.weight"}
    target.load_state_dict(pt.load(path))
    assert target[0].weight is target[1].weight
    assert target[1].weight.tolist() == source[0].weight.tolist()


def test_one_tensor_is_in_transit_at_a_time(path):
    state = {str(number): pt.zeros(250_000) for number in range(16)}
    tracemalloc.start()
    try:
        pt.save(state, path)
        pt.load(path)
        assert tracemalloc.get_traced_memory()[1] < 3_000_000
    finally:
        tracemalloc.stop()


def test_what_cannot_be_saved_is_named(path):
    loop = []
    loop.append(loop)
    for state, error, message in [
        ({"net": [nn.ReLU()]}, TypeError, r"state\['net'\]\[0\], of type ReLU; save its state_dict"),
        ({"seen": range(3)}, TypeError, "of type range"),
        ([np.array(["text"])], TypeError, "ndarray of <U4"),
        ([np.ma.masked_array([1, 2], [0, 1])], TypeError, "MaskedArray"),
        ({pt.ones(1): 0}, TypeError, "a key of state is a tensor"),
        (loop, ValueError, "contains itself"),
    ]:
        with pytest.raises(error, match=message):
            pt.save(state, path)
    with pytest.raises(TypeError, match=r"save\(state, path\)"):
        pt.save(path, {})
    assert not any(path.parent.iterdir())


def test_the_deepest_state_that_saves_also_loads(path):
    state = pt.ones(1)
    for _ in range(64):
        state = {"inner": state}
    pt.save(state, path)
    assert exactly(pt.load(path)) == exactly(state)
    with pytest.raises(ValueError, match="more than 64 deep"):
        pt.save([state], path)


@pytest.fixture
def kept(path):
    """A file that must be whole, and alone in its folder, after the test."""
    pt.save("earlier", path)
    yield path
    assert pt.load(path) == "earlier"
    assert list(path.parent.iterdir()) == [path]


def test_a_failed_tensor_keeps_the_earlier_file(kept):
    failed = pt.ones(3)[pt.asarray([7])]
    with pytest.raises(IndexError):
        pt.save({"good": pt.ones(100_000), "failed": failed}, kept)


def test_an_interrupt_keeps_the_earlier_file(kept, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "fsync", lambda descriptor: signal.raise_signal(signal.SIGINT))
        pt.save(pt.ones(3), kept)


@posix_only
def test_running_out_of_room_keeps_the_earlier_file(kept):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(OSError, match=kept.name):
            pt.save(pt.ones(100_000), kept)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@posix_only
def test_permissions_and_links_are_respected(path):
    link = path.with_name("latest")
    link.symlink_to(path.name)
    umask = os.umask(0o027)
    try:
        pt.save(1, link)
        assert stat.S_IMODE(path.stat().st_mode) == 0o640
        path.chmod(0o606)
        pt.save(2, link)
    finally:
        os.umask(umask)
    assert (link.is_symlink(), stat.S_IMODE(path.stat().st_mode), pt.load(path)) == (True, 0o606, 2)


@posix_only
def test_a_pipe_is_written_to_and_not_replaced(path):
    os.mkfifo(path)
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        pt.save({"x": pt.ones(2)}, path)
        contents = pipe.read()
    assert safetensors.numpy.load(contents)["x"].tolist() == [1, 1]
    pt.save({"x": pt.ones(2)}, ordinary := path.with_name("ordinary"))
    assert contents == ordinary.read_bytes()
    with pytest.raises(ValueError, match="a pipe or a device"):
        pt.load(path)


def test_bad_paths_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent.state"):
        pt.save(1, tmp_path / "absent" / "state")
    with pytest.raises(FileNotFoundError, match="absent"):
        pt.load(tmp_path / "absent")
    with pytest.raises(OSError, match=tmp_path.name):
        pt.save(1, tmp_path)
    pt.save(1, tmp_path / ("n" * 255))


def zipped():
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as file:
        file.writestr("x.npy", pickle.dumps({}))
    return archive.getvalue()


BAD_FILES = {
    "empty": b"",
    "only 3 bytes": b"\1\0\0",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n",
    "HTML": b"\n<!DOCTYPE html><html><title>404</title></html>",
    "ZIP archive that torch.save has not written": zipped(),
    "a pickle": pickle.dumps({"weight": [1.0]}, protocol=2),
    "JSON text": b'{\n  "weight_map": {}\n}',
    "it begins with": b"Entry not found",
    "limit is 100,000,000": struct.pack("<Q", 2**63) + b"{}",
    "its header claims 1,000": struct.pack("<Q", 1000) + b"{}",
    "not UTF-8": file_of(b'{"\xff":1}'),
    "not valid JSON": file_of(b'{"x":'),
    "NaN is not a number": file_of(b'{"x":NaN}'),
    "'x' appears twice": file_of(b'{"x":1,"x":2}'),
    "nested more than 256": file_of(b'{"x":' + b"[" * 100_000),
    "strings to strings": file_of({"__metadata__": {"epoch": 1}}),
    "needs a dtype, a shape and two data_offsets": file_of({"x": entry(offsets=[0])}),
    "unknown dtype 'F33'": file_of({"x": entry("F33")}, b"\0"),
    "33 axes": file_of({"x": entry(shape=[1] * 33)}, b"\0"),
    r"impossible shape \[-1, -1\]": file_of({"x": entry(shape=[-1, -1])}, b"\0"),
    r"impossible shape \[True\]": file_of({"x": entry(shape=[True])}, b"\0"),
    r"impossible shape \[0, 4": file_of({"x": entry(shape=[0, 2**62, 4], offsets=[0, 0])}),
    "needs 4 bytes": file_of({"x": entry("F32")}, b"\0"),
    "'x' and 'y' overlap": file_of({"x": entry(), "y": entry()}, b"\0"),
    "gap of 1 bytes before 'x'": file_of({"x": entry(offsets=[1, 2])}, b"\0\0"),
    "cut short: it has 1 of its 1,000,000,000,000,000": file_of({"x": entry("U8", [10**15], [0, 10**15])}, b"\0"),
    "1 stray bytes": file_of({"x": entry()}, b"\0\0"),
    "other than 0 and 1": file_of({"x": entry("BOOL")}, b"\2"),
    "version 3.*upgrade Pelton": nested_file("in some new form", version="3"),
    "checksum of pelton.structure": nested_file('{"tensor": "x"}', version="2"),
    "middle of a byte": file_of({"x": entry("F4", [3], [0, 2])}, b"\0\0"),
    "version is 'one'": nested_file("null", version="one"),
    "structure is nested": nested_file("[" * 100_000),
    "corrupt at {'queue'": nested_file('{"queue": []}'),
    "corrupt at {'set'": nested_file('{"set": [{"tuple": [[]]}]}'),
    "corrupt at {'bytes'": nested_file('{"bytes": "abc"}'),
    "corrupt at {'dict'": nested_file('{"dict": [[1, 2], [1, 3]]}'),
    "needs the tensor 'y'": nested_file('{"tensor": "y"}'),
    "needs the tensor 'x'": nested_file('[{"tensor": "x"}, {"tensor": "x"}]'),
    "no place for the tensors": nested_file("null"),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_with_its_cause(cause, path):
    path.write_bytes(BAD_FILES[cause])
    with pytest.raises(pt.errors.InvalidValueError, match=f"{path.name}': .*{cause}"):
        pt.load(path)


NARROW_FLOATS = {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F4": "float4_e2m1fn",
}


@pytest.mark.parametrize("code", NARROW_FLOATS)
def test_every_value_of_a_narrow_float_loads_exactly(code, path):
    bits = int(code[1])
    codes = np.arange(2**bits, dtype=np.uint8).reshape(2, -1)
    data = sum(number << bits * number for number in range(2**bits)).to_bytes(2**bits * bits // 8, "little")
    path.write_bytes(file_of({"x": entry(code, codes.shape, (0, len(data)))}, data))
    safetensors.deserialize(path.read_bytes())
    expected = codes.view(getattr(ml_dtypes, NARROW_FLOATS[code])).astype(np.float32)
    np.testing.assert_array_equal(pt.load(path)["x"].numpy(), expected, strict=True)


def test_complex_numbers_load_as_an_array_and_save_again(path):
    z = np.array([[1 + 2j, -3.5j]], np.complex64)
    safetensors.numpy.save_file({"z": z}, path)
    pt.save(pt.load(path), path)
    for found in (pt.load(path), safetensors.numpy.load_file(path)):
        np.testing.assert_array_equal(found["z"], z, strict=True)


def test_a_foreign_file_may_be_unaligned_and_have_notes_of_its_own(path):
    header = {
        "__metadata__": {"format": "mlx", "checksum": "none", "": "\0"},
        'wide/\n"x"': entry("F64", [], (1, 9)) | {"note": {"by": [1]}},
        "empty": entry("F8_E4M3", [0, 2], (1, 1)),
        "": entry(),
    }
    path.write_bytes(file_of(header, b"\7" + struct.pack("<d", 0.1)))
    assert {name: x.tolist() for name, x in pt.load(path).items()} == {'wide/\n"x"': 0.1, "empty": [], "": [7]}


@pytest.mark.parametrize("opening", [b"\x80\x02", b"<a", b'{"', b"\x1f\x8b"])
def test_a_header_whose_size_looks_like_another_format_loads(opening, path):
    path.write_bytes(file_of(b"{}".ljust(int.from_bytes(opening, "little"))))
    assert pt.load(path) == {}


def test_a_file_cut_anywhere_is_refused(path):
    pt.save(checkpoint(), path)
    for size in reversed(range(1, path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(ValueError, match="cut short"):
            pt.load(path)


def test_mutated_files_are_refused_or_valid(path):
    pt.save(checkpoint(), path)
    original, rng = path.read_bytes(), random.Random(0)
    end = 8 + struct.unpack_from("<Q", original)[0]
    words = [
        b"",
        b"-1",
        b"0",
        b"1e9",
        b"9" * 20,
        b"null",
        b"true",
        b"[",
        b"]",
        b"[]",
        b"{}",
        b'"',
        b"\\",
        b",",
        b"\xff",
    ]
    loaded = 0
    for _ in range(3000):
        header = bytearray(original[8:end])
        for _ in range(rng.randint(1, 2)):
            at, elsewhere = rng.randrange(len(header)), rng.randrange(len(header))
            insert = rng.choice([*words, rng.randbytes(1), header[elsewhere : elsewhere + 12]])
            header[at : at + rng.choice([0, 1, 1, 3])] = insert
        mutant = bytearray(file_of(bytes(header), original[end:]))
        if rng.random() < 0.2:
            mutant[rng.choice([rng.randrange(8), -rng.randrange(1, 30)])] ^= 1 << rng.randrange(8)
        path.unlink()  # Some file systems flush a file that is overwritten.
        path.write_bytes(mutant)
        try:
            pt.load(path)
        except pt.errors.InvalidValueError:
            continue
        safetensors.deserialize(bytes(mutant))
        loaded += 1
    assert 0 < loaded < 1500
