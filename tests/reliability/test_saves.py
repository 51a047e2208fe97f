"""A save that does not finish leaves the earlier file whole, and a checkpoint continues to the bit."""

import errno
import os
import resource
import signal
from pathlib import Path

import pytest

import pelton as pt
from pelton import nn
from pelton.optim import lr_scheduler
from reliability.processes import fork, in_child, mount_empty, needs_namespaces, status_of
from reliability.workloads import bits, exported, network

ROOM = 50_000


def savers(width):
    """Each writes more than `ROOM` bytes at a width of 256, and much less at 2."""
    model, x = network(width), pt.ones((2, width))
    module = pt.onnx.load(exported(model, width))
    return {
        "state.safetensors": lambda path: pt.save(model.state_dict(), path),
        "executable.pelton": pt.jit(model).compile(x).save,
        "exported.onnx": lambda path: pt.onnx.export(model, (x,), path),
        "saved.onnx": module.save,
        "external.onnx": lambda path: module.save(path, external_data=True),
    }


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def with_earlier_files(folder):
    for name, save in savers(2).items():
        save(folder / name)
    return contents(folder)


def has_unnamed_files(folder):
    try:
        os.close(os.open(folder, os.O_TMPFILE | os.O_WRONLY))
    except OSError:
        return False
    return True


def test_a_process_is_killed_in_the_middle():
    def save_until_killed(save, path):
        signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        resource.setrlimit(resource.RLIMIT_FSIZE, (ROOM, ROOM))
        save(path)

    (folder := Path("saves")).mkdir()
    earlier = with_earlier_files(folder)
    for name, save in savers(256).items():
        assert status_of(fork(lambda name=name, save=save: save_until_killed(save, folder / name))) == -signal.SIGKILL
    left = contents(folder)
    assert earlier.items() <= left.items()
    assert left.keys() == earlier.keys() or not has_unnamed_files(folder)


def test_a_save_needs_no_hard_links():
    def refuse(*_, **__):
        raise PermissionError(errno.EPERM, "no links here")

    pt.save(1, path := Path("state"))
    path.chmod(0o640)
    os.link = refuse
    pt.save(2, path)
    assert (pt.load(path), path.stat().st_mode & 0o777, sorted(os.listdir())) == (2, 0o640, ["output", "state"])


@needs_namespaces
def test_the_disk_is_full():
    (folder := Path("saves").absolute()).mkdir()
    mount_empty(folder, options=f"size={ROOM}")
    earlier = with_earlier_files(folder)
    for name, save in savers(256).items():
        with pytest.raises(OSError, match=name) as caught:
            save(folder / name)
        assert caught.value.errno == errno.ENOSPC
    assert contents(folder) == earlier


def test_a_model_in_use_outlives_a_save_over_its_file():
    x, path = pt.ones((2, 256)), exported(network())
    pt.onnx.load(path).save(path, external_data=True)
    session, module = pt.onnx.InferenceSession(path), pt.onnx.load(path)
    before = bits(*session.run(None, {"input": x.numpy()}), module(x))
    pt.onnx.load(exported(network(2), 2)).save(path, external_data=True)
    assert bits(*session.run(None, {"input": x.numpy()}), module(x)) == before


class Training:
    def __init__(self, way, seed):
        pt.manual_seed(seed)
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 8))
        if way == "onnx":
            model = pt.onnx.load(exported(model, 8)).train()
        self.way, self.model = way, model
        self.optimizer = pt.optim.AdamW(model.parameters())
        self.schedule = lr_scheduler.OneCycleLR(self.optimizer, 0.1, total_steps=8)
        self.parts = {"model": model, "optimizer": self.optimizer, "schedule": self.schedule}

    def step(self):
        x, y, loss = pt.randn(6, 8), pt.randn(6, 8), nn.functional.mse_loss
        self.optimizer.zero_grad()
        if self.way == "pipeline":
            pt.parallel.Pipeline([self.model[:3], self.model[3:]]).train_step(x, y, loss, 2)
        elif self.way == "shards":
            loss(pt.parallel.DataParallel(self.model, pt.parallel.cpu_devices(2))(x), y).backward()
        else:
            loss(self.model(x), y).backward()
        self.optimizer.step()

    def run(self, steps):
        step = pt.jit(self.step) if self.way in ("jit", "onnx") else self.step
        for _ in range(steps):
            step()
            self.schedule.step()
        return bits(*self.model.state_dict().values())


@pytest.mark.parametrize("way", ["eager", "jit", "onnx", "pipeline", "shards"])
def test_another_process_resumes_training_to_the_bit(way):
    def begin():
        (training := Training(way, seed=0)).run(3)
        state = {name: part.state_dict() for name, part in training.parts.items()}
        pt.save(state | {"rng": pt.get_rng_state()}, "checkpoint")

    in_child(begin)
    resumed, checkpoint = Training(way, seed=1), pt.load("checkpoint")
    for name, part in resumed.parts.items():
        part.load_state_dict(checkpoint[name])
    pt.set_rng_state(checkpoint["rng"])
    assert resumed.run(4) == Training(way, seed=0).run(7)
