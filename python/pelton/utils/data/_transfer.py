"""Handing batches from a worker to its loader, through one file in memory that both have mapped.

The file has no name, so it goes with the last process that has it, however that ends. Its pages are used again and
again, and the loader copies each batch out of them, so a batch that the program keeps holds no file descriptor.
"""

import copyreg
import io
import math
import mmap
import os
import pickle
import tempfile
from multiprocessing.reduction import DupFd
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from pelton import _core
from pelton._core import DTYPES, Tensor

_ALIGNMENT = 64


class Receipt(NamedTuple):
    """Where a message lies: its pickle, and the start, shape and dtype of each tensor that was taken out of that."""

    start: int
    size: int
    tensors: list[tuple[int, tuple[int, ...], str]]
    file_size: int


class Mailbox:
    """It holds `depth` messages, so each must be taken before `depth` more are put."""

    def __init__(self, depth: int, inherited: Any = None) -> None:
        self._depth, self._file = depth, open(inherited.detach(), "r+b", 0) if inherited else _unnamed_file()  # noqa: SIM115
        self._bytes: NDArray[np.uint8] = np.empty(0, np.uint8)
        # The writer's own: the start and the size of each slot, and how many messages it has put.
        self._slots: dict[int, tuple[int, int]] = {}
        self._count = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Mailbox, (self._depth, DupFd(self._file.fileno()))

    def close(self) -> None:
        self._file.close()
        self._bytes = np.empty(0, np.uint8)

    def put(self, message: Any) -> Receipt:
        pickled, tensors = _pickled(message)
        sizes = [_aligned(math.prod(x.shape) * x.dtype.itemsize) for x in tensors]
        at = self._slot(sum(sizes) + len(pickled))
        places = []
        for x, size in zip(tensors, sizes, strict=True):
            places.append((at, x.shape, x.dtype.name))
            _core.read_into(x, self._elements(*places[-1]).reshape(-1))
            at += size
        self._bytes[at : at + len(pickled)] = np.frombuffer(pickled, np.uint8)
        self._count += 1
        return Receipt(at, len(pickled), places, len(self._bytes))

    def take(self, receipt: Receipt) -> Any:
        self._map(receipt.file_size)
        tensors = [_core.from_numpy(self._elements(*place), DTYPES[place[2]], False) for place in receipt.tensors]
        return _Unpickler(self._bytes[receipt.start : receipt.start + receipt.size].tobytes(), tensors).load()

    def _slot(self, size: int) -> int:
        """A slot that is too small moves to the end. Its room doubles, but only pages that are written cost memory."""
        number = self._count % self._depth
        if size > self._slots.get(number, (0, 0))[1]:
            start, room = self._slots[number] = len(self._bytes), _aligned(2 * size)
            self._file.truncate(start + room)
            self._map(start + room)
        return self._slots[number][0]

    def _map(self, size: int) -> None:
        if size > len(self._bytes):
            self._bytes = np.frombuffer(mmap.mmap(self._file.fileno(), size), np.uint8)

    def _elements(self, start: int, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
        return np.ndarray(shape, f"u{DTYPES[dtype].itemsize}", self._bytes, start)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _unnamed_file() -> Any:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("pelton-batches"), "r+b", 0)
    return tempfile.TemporaryFile(buffering=0)


def _nth_tensor(number: int) -> NoReturn:
    """A pickle names this for a tensor that was taken out of it. `_Unpickler` calls something else."""
    raise NotImplementedError


def _pickled(message: Any) -> tuple[memoryview, list[Tensor]]:
    tensors: list[Tensor] = []

    def take_out(x: Tensor) -> Any:
        if x.requires_grad or x.device.type != "cpu":
            return x.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        tensors.append(x)
        return _nth_tensor, (len(tensors) - 1,)

    pickler = pickle.Pickler(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = copyreg.dispatch_table | {Tensor: take_out}
    pickler.dump(message)
    return stream.getbuffer(), tensors


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, tensors: list[Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._tensors = tensors

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._tensors.__getitem__ if found is _nth_tensor else found
