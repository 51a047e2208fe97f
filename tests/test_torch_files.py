"""`load` on stored, damaged and hostile files of `torch.save`. tests/interop has the comparison with PyTorch."""

import io
import pickle
import random
import struct
import zipfile
from pathlib import Path

import pytest

import pelton as pt

# PyTorch 2.16 wrote {"x": x, "column": x[:, 1], "epoch": 3} for x = arange(6.0).reshape(2, 3), as if on cuda:99.
STORED = {kind: (Path(__file__).parent / "data" / f"torch-{kind}.pt").read_bytes() for kind in ("zip", "legacy")}


def load(contents, **options):
    return pt.load(io.BytesIO(contents), **options)


def archive(program, compression=zipfile.ZIP_STORED, **members):
    with zipfile.ZipFile(contents := io.BytesIO(), "w", compression) as file:
        for name, data in ({"data.pkl": b"\x80\2" + program + b".", "data/0": bytes([0, 1] * 4)} | members).items():
            file.writestr(f"archive/{name}", data)
    return contents.getvalue()


def literal(value):
    return pickle.dumps(value, 2)[2:-1]


def tensor(shape, strides, offset=0, count=4, key="0"):
    storage = b"(" + literal("storage") + b"ctorch\nShortStorage\n" + literal(key) + literal("cpu") + literal(count)
    layout = literal(offset) + literal(shape) + literal(strides)
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + b"tQ" + layout + b"\x89}tR"


@pytest.mark.parametrize("kind", STORED)
def test_a_stored_file_loads_where_it_is_told_to(kind):
    state = load(STORED[kind], weights_only=True, mmap=True)
    assert (state["x"].tolist(), state["column"].tolist(), state["epoch"]) == ([[0, 1, 2], [3, 4, 5]], [1, 4], 3)
    first, second = pt.parallel.cpu_devices(2)
    for map_location, expected in [
        (None, first),
        ("cpu:1", second),
        ({"cuda:99": "cpu:1"}, second),
        ({"cuda:0": "cpu:1"}, first),
        (lambda storage, location: storage.to_device(second) if location == "cuda:99" else None, second),
        (lambda storage, location: None, first),
    ]:
        assert load(STORED[kind], map_location=map_location)["column"].device == expected
    with pytest.raises(KeyError, match="cuda:99"):
        load(STORED[kind], map_location=lambda storage, location: {}[location])


def test_the_byte_order_of_a_file_counts():
    assert load(archive(tensor((2,), (1,)))).tolist() == [256, 256]
    assert load(archive(tensor((2,), (1,)), byteorder=b"big")).tolist() == [1, 1]


def test_a_state_dict_from_python_2_loads():
    assert load(archive(b"ccollections\nOrderedDict\n](](U\2\xc3\xa4K\1ee\x85R")) == {"ä": 1}


def test_what_a_file_repeats_is_not_copied():
    doubling = b"]q\0" + b"h\0\x86q\0" * 60
    assert (pair := load(archive(doubling)))[0] is pair[1]
    assert load(archive(tensor((2**40, 4), (0, 1))))[-1].tolist() == [256] * 4


def test_no_code_runs(tmp_path):
    marker = tmp_path / "made"
    with pytest.raises(ValueError, match=r"it holds 'os\.mkdir'"):
        load(archive(b"cos\nmkdir\n" + literal((str(marker),)) + b"R"))
    assert not marker.exists()


BAD_FILES = {
    "reaches beyond the 4 elements": archive(tensor((2, 2), (3, 1))),
    "offset 4 reaches beyond": archive(tensor((), (), offset=4)),
    "impossible layout": archive(tensor((2,), (-1,), offset=3)),
    "storage '0' is missing, or has another size": archive(tensor((1,), (1,), count=2**50)),
    "storage '1' is missing": archive(tensor((1,), (1,), key="1")),
    "far more than its own size": archive(tensor((4000,) * 3, (1,) * 3, count=12_000), **{"data/0": bytes(24_000)}),
    "would unpack": archive(b"c__builtin__\nset\nq\1(" + b"K\1" * 9999 + b"t\x85q\2" + b"h\1h\2R" * 9999),
    "is compressed": archive(b"N" * 10**6, zipfile.ZIP_DEFLATED),
    "checksum of 'archive/data/0'": archive(tensor((4,), (1,))).replace(bytes([0, 1] * 4), bytes(8)),
    "nested more than 64 deep": archive(b")" + b"\x85" * 100_000),
    "contains itself": archive(b"]q\0h\0a"),
    "key of type tuple": archive(b"})" + b"\x85" * 100_000 + b"Ns"),
    "key of type int": archive(literal({2**64: 0})),
    "sets attributes of a function": archive(b"ctorch\nSize\n" + literal({"__defaults__": 1}) + b"b"),
    "sets attributes of a OrderedDict": archive(b"ccollections\nOrderedDict\n)R" + literal({"items": 1}) + b"b"),
    "a class or a function": archive(b"ctorch\nSize\n"),
    "instruction EXT1": archive(b"\x82\1"),
    "TorchScript": archive(b"N", **{"constants.pkl": b""}),
    "cut short or corrupt": STORED["legacy"][:15] + b"\x8e" + struct.pack("<Q", 2**60),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_with_its_cause(cause):
    with pytest.raises(pt.errors.InvalidValueError, match=f"cannot read the BytesIO: .*{cause}"):
        load(BAD_FILES[cause])


@pytest.mark.parametrize("kind", STORED)
def test_a_file_cut_anywhere_is_refused(kind):
    for size in range(1, len(STORED[kind]), 3):
        with pytest.raises(pt.errors.InvalidValueError, match=r"cut short|a pickle|ZIP"):
            load(STORED[kind][:size])


@pytest.mark.parametrize("kind", STORED)
def test_mutated_files_load_or_are_refused(kind):
    rng, refused = random.Random(0), 0
    for _ in range(300):
        mutant = bytearray(STORED[kind])
        for _ in range(rng.randint(1, 3)):
            mutant[rng.randrange(len(mutant))] = rng.choice([rng.randrange(256), rng.choice(mutant)])
        try:
            load(mutant)
        except pt.errors.InvalidValueError:
            refused += 1
    assert 100 < refused < 300
