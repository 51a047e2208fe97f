"""`load` on the files of `torch.save`, with `torch.load` as the reference."""

import argparse
import io
from collections import Counter, OrderedDict

import numpy as np
import pytest
import torch

import pelton as pt
from pelton import _core

FORMATS = {
    "zip": {},
    "legacy": {"_use_new_zipfile_serialization": False},
    "zip, protocol 5": {"pickle_protocol": 5},
    "legacy, protocol 4": {"_use_new_zipfile_serialization": False, "pickle_protocol": 4},
}


@pytest.fixture(params=FORMATS)
def reloaded(request, tmp_path):
    def save_and_load(state):
        torch.save(state, path := tmp_path / "state.pt", **FORMATS[request.param])
        return pt.load(path)

    return save_and_load


def described(value):
    match value:
        case torch.Tensor() | pt.Tensor():
            return type(value).__name__, described(value.dtype), tuple(value.shape), value.requires_grad, value.tolist()
        case torch.dtype() | pt.DType():
            return getattr(value, "name", str(value).removeprefix("torch."))
        case np.ndarray():
            return value.dtype.name, value.shape, value.tolist()
        case np.generic():
            return described(value.item())
        case dict():
            return type(value), [(key, described(item)) for key, item in value.items()], getattr(value, "_metadata", 0)
        case list() | tuple():
            return isinstance(value, list), list(map(described, value))
    return type(value), value


def test_every_dtype(reloaded):
    state = {name: (torch.arange(6) * 21).to(getattr(torch, name)).reshape(2, 3).T for name in _core.DTYPES}
    assert described(reloaded(state)) == described(state)


def test_views_have_their_values(reloaded):
    x, rng = torch.arange(120.0).reshape(4, 5, 6), np.random.default_rng(0)
    views = [x[1], x, x[:, 1], x[..., ::2], x[:, ::2], x.permute(2, 0, 1), x[1, 2, 3], x[:0], x[2:, 1:, 4:], x[:, None]]
    views += [x[0, 0].expand(3, 6), x[0, 0, 0].expand(2, 2), x.unfold(2, 3, 1), x.diagonal(0, 1, 2), x._neg_view()]
    for _ in range(300):
        shape, strides = rng.integers(1, 4, (2, rng.integers(4))) * [[1], [rng.integers(1, 6)]] - [[0], [1]]
        views.append(
            x.as_strided(shape.tolist(), strides.tolist(), int(rng.choice([0, 7, 119 - (shape - 1) @ strides])))
        )
    assert described(reloaded(views)) == described(views)
    for view in views[:15]:
        assert described(reloaded(view)) == described(view)


def test_tensors_share_what_they_shared(reloaded):
    def change(whole, column, turned, same, apart):
        column += 1
        turned[2] *= 5
        return whole, column, turned, same is whole, apart

    x = torch.arange(12.0).reshape(3, 4)
    state = [x, x[:, 2], x.T, x, x.clone()]
    assert described(change(*reloaded(state))) == described(change(*state))


def test_plain_data(reloaded):
    marked, frozen = torch.ones(1), torch.nn.Parameter(torch.ones(2), False)
    marked.note = frozen.note = "dropped"
    state = {
        "tensors": [torch.nn.Parameter(torch.ones(2)), frozen, marked, torch.ones(1, requires_grad=True)],
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.long],
        "python": [None, True, -(2**70), 0.1, "größe", b"\xff", b"", bytearray(b"a"), 1j, {1}, frozenset("a"), ()],
        "numpy": [np.float32(0.5), np.int64(3), np.bool_(1), np.arange(6).reshape(2, 3).T, np.ones((0, 2), ">f4")],
        (1, "a"): OrderedDict([(0.5, Counter("aab")), (None, np.random.get_state()[1])]),
    }
    assert described(reloaded(state)) == described(state)
    assert reloaded([torch.device("cpu"), torch.device("cuda", 99)]) == [pt.Device("cpu"), "cuda:99"]


def test_training_goes_on_from_a_checkpoint_of_pytorch(reloaded):
    def build(xp):
        model = xp.nn.Sequential(xp.nn.Linear(3, 4, bias=False), xp.nn.BatchNorm1d(4))
        optimizer = xp.optim.AdamW(model.parameters(), 0.1)
        return model, optimizer, xp.optim.lr_scheduler.MultiStepLR(optimizer, [3])

    def train(xp, model, optimizer, schedule):
        for _ in range(2):
            optimizer.zero_grad()
            (model(xp.asarray(x)) ** 3).mean().backward()
            optimizer.step()
            schedule.step()
        return model[0].weight.tolist()

    torch.manual_seed(0)
    x, theirs, ours = np.random.default_rng(0).random((5, 3), np.float32), build(torch), build(pt)
    train(torch, *theirs)
    states = reloaded(saved := [part.state_dict() for part in theirs])
    assert described(states) == described(saved)
    for part, state in zip(ours, states, strict=True):
        part.load_state_dict(state)
    np.testing.assert_allclose(train(pt, *ours), train(torch, *theirs), atol=1e-5)


def test_a_file_from_a_gpu_that_this_machine_lacks_loads_on_the_cpu(reloaded, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:99")
    assert reloaded(torch.ones(2)).device == pt.Device("cpu")


def test_a_file_without_checksums_loads():
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(torch.arange(3), file := io.BytesIO())
    finally:
        torch.serialization.set_crc32_options(True)
    assert pt.load(io.BytesIO(file.getvalue())).tolist() == [0, 1, 2]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: torch.nn.Linear(1, 1), "torch.nn.modules.linear.Linear"),
        (argparse.Namespace, "argparse.Namespace"),
        (lambda: torch.eye(2).to_sparse(), "_rebuild_sparse_tensor"),
        (lambda: torch.ones(1, dtype=torch.complex64), "ComplexFloatStorage"),
        (lambda: torch.ones(1).to(torch.float8_e5m2), "float8_e5m2"),
        (lambda: torch.ones(1).untyped_storage(), "torch.Storage"),
        (lambda: np.array([print]), "NumPy data of type 'O8'"),
    ],
)
def test_anything_else_is_refused_by_name(make, name, reloaded):
    with pytest.raises(pt.errors.InvalidValueError, match=name):
        reloaded({"x": make()})
