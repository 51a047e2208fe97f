"""The calls to MPI, all on one thread. MPI reads and fills the tensors' own memory.

Ranks that disagree on what comes next would wait for each other forever. So they compare a description before each
collective, and a rank that has waited a while for a message tells the sender, which can see if it is waiting too.
"""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NoReturn

from mpi4py import MPI

from pelton import _core
from pelton.errors import ExecutionError

_DESCRIPTION_BYTES = 256
_OTHER_PROGRAMS = " (if only their batch sizes differ, declare that size with jit's dynamic=)"
_HEADER, _DATA, _WAITING = range(3)
_EAGER_SECONDS, _NAP_SECONDS, _PATIENT_SECONDS = 1e-4, 2e-4, 0.5

_OPERATIONS = {"sum": MPI.SUM, "prod": MPI.PROD, "max": MPI.MAX, "min": MPI.MIN}
_DATATYPES = {"float32": MPI.FLOAT, "float64": MPI.DOUBLE} | {
    name: getattr(MPI, f"{name.upper()}_T") for name in _core.DTYPES if "int" in name
}


class Transport:
    def __init__(self, world: Any) -> None:
        self._world, self.rank, self.size = world.Dup(), world.rank, world.size
        self.bytes_given = 0
        self._agreements = 0
        self._sent, self._received = Counter[int](), Counter[int]()
        # Each request with the memory that it reads.
        self._sending: list[tuple[Any, object]] = []
        # For each rank that has waited for a message of ours: its agreements, and its messages from us and to us.
        self._waiters: dict[int, tuple[int, int, int]] = {}
        self._breach: str | None = None

    def agree(self, description: str) -> None:
        self._check()
        own = description.encode()[:_DESCRIPTION_BYTES].ljust(_DESCRIPTION_BYTES)
        everyone = bytearray(_DESCRIPTION_BYTES * self.size)
        request = self._world.Iallgather(own, everyone)
        self._sending.append((request, (own, everyone)))
        self._await(request.Test, description, None)
        self._agreements += 1
        if everyone != own * self.size:
            starts = range(0, len(everyone), _DESCRIPTION_BYTES)
            texts = [everyone[start : start + _DESCRIPTION_BYTES].decode(errors="replace").strip() for start in starts]
            first_of_each = sorted((texts.index(text), text) for text in set(texts))
            positions = "; ".join(f"rank {rank} is at {text}" for rank, text in first_of_each)
            self._break(positions + _OTHER_PROGRAMS * all("in the program" in text for text in texts))

    def exchange(self, kind: str, root: int, dtype: str, operand: tuple[int, int], result: tuple[int, int]) -> None:
        world, source, target = self._world, _buffer(operand, True), _buffer(result, False)
        self.bytes_given += operand[1]
        if not len(target):
            return
        if kind == "all_gather":
            world.Allgather(source, target)
        elif kind == "broadcast":
            if self.rank == root:
                target[:] = source
            world.Bcast(target, root)
        elif kind == "reduce_scatter":
            world.Reduce_scatter_block([source, _DATATYPES[dtype]], [target, _DATATYPES[dtype]])
        elif kind == "reduce":
            target[:] = 0
            world.Reduce([source, _DATATYPES[dtype]], [target, _DATATYPES[dtype]], root=root)
        else:
            world.Allreduce([source, _DATATYPES[dtype]], [target, _DATATYPES[dtype]], _OPERATIONS[kind])

    def send(self, memory: _core.Memory, header: tuple[tuple[int, ...], str], rank: int) -> None:
        self._check()
        self._sent[rank] += 1
        self.bytes_given += memory.span[1]
        shape, dtype = header
        self._post(" ".join([dtype, *map(str, shape)]).encode(), rank, _HEADER)
        self._sending.append((self._world.Isend(_buffer(memory.span, True), rank, _DATA), memory))
        self._forget_finished()

    def receive(self, rank: int) -> _core.Memory:
        self._check()
        self._await(lambda: self._world.Iprobe(rank, _HEADER), f"recv from rank {rank}", rank)
        dtype, *shape = self._fetch(rank, _HEADER).split()
        memory = _core.Memory.unwritten([*map(int, shape)], _core.DTYPES[dtype])
        self._world.Recv(_buffer(memory.span, False), rank, _DATA)
        self._received[rank] += 1
        return memory

    def _post(self, text: bytes, rank: int, tag: int) -> None:
        self._sending.append((self._world.Isend(text, rank, tag), text))

    def _fetch(self, rank: int, tag: int) -> str:
        text = bytearray(4096)
        self._world.Recv(text, rank, tag)
        return text.rstrip(b"\0").decode()

    def _forget_finished(self) -> None:
        self._sending = [(request, memory) for request, memory in self._sending if not request.Test()]

    def _await(self, is_done: Callable[[], bool], description: str, sender: int | None) -> None:
        """Naps, since MPI's own waits would spin on a core that the computation needs."""
        began, has_told = time.monotonic(), False
        while not is_done():
            waited = time.monotonic() - began
            if waited > _PATIENT_SECONDS:
                if sender is not None and not has_told:
                    state = self._agreements, self._received[sender], self._sent[sender]
                    self._post(" ".join(map(str, state)).encode(), sender, _WAITING)
                    has_told = True
                self._check_waiters(description, sender)
            if waited > _EAGER_SECONDS:
                time.sleep(min(waited / 8, 50 * _NAP_SECONDS))
        self._forget_finished()

    def _check_waiters(self, description: str, sender: int | None) -> None:
        status = MPI.Status()
        while self._world.Iprobe(MPI.ANY_SOURCE, _WAITING, status):
            agreements, received, sent = map(int, self._fetch(status.source, _WAITING).split())
            self._waiters[status.source] = agreements, received, sent
        for rank, (agreements, received, sent) in self._waiters.items():
            is_needed = (
                agreements == self._agreements if sender is None else (rank, sent) == (sender, self._received[rank])
            )
            if is_needed and received == self._sent[rank]:
                self._break(f"rank {self.rank} is at {description}; rank {rank} is at recv from rank {self.rank}")

    def _break(self, positions: str) -> NoReturn:
        self._breach = f"the ranks do not agree on what comes next: {positions}"
        raise ExecutionError(self._breach)

    def _check(self) -> None:
        if self._breach is not None:
            raise ExecutionError(f"the job cannot go on, since earlier {self._breach}")


def _buffer(span: tuple[int, int], is_read_only: bool) -> Any:
    return MPI.buffer.fromaddress(*span, readonly=is_read_only)
