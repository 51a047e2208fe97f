"""The calls to MPI, all on one thread. MPI reads and fills the tensors' own memory.

Ranks that disagree on what comes next would wait for each other forever. So they compare a description before each
collective, and a rank that has waited a while for a message tells the sender, which can see if it is waiting too.
It also names the ranks that wait behind it, so that a ring of waits comes to light.

A tensor on a linked device goes straight to the other rank's device. Such a transfer holds up both ends until both have
started it. So the sender only offers the tensor, the receiver asks for it, and the sender then says that it has begun.
"""

import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from mpi4py import MPI

from pelton import _core
from pelton._core import Device, Tensor
from pelton.errors import ExecutionError

_DESCRIPTION_BYTES = 256
_OTHER_PROGRAMS = " (if only their batch sizes differ, declare that size with jit's dynamic=)"
_HEADER, _DATA, _WAITING, _ASKING, _BEGUN = range(5)
_EAGER_SECONDS, _NAP_SECONDS, _PATIENT_SECONDS = 1e-4, 2e-4, 0.5
# MPI before version 4, and so Open MPI, counts in C ints. Larger tensors are exchanged in pieces of this size.
_PIECE_BYTES = 1 << 30

_OPERATIONS = {"sum": MPI.SUM, "prod": MPI.PROD, "max": MPI.MAX, "min": MPI.MIN}
_DATATYPES = {"float32": MPI.FLOAT, "float64": MPI.DOUBLE} | {
    name: getattr(MPI, f"{name.upper()}_T") for name in _core.DTYPES if "int" in name
}


class _Waiter(NamedTuple):
    """Where a rank stood when it told us that it waits for our message."""

    agreements: int
    received_from_us: int
    # A bit for itself, and for each rank that cannot go on before it does.
    stuck: int


class Transport:
    def __init__(self, world: Any, linked: Device | None) -> None:
        self._world, self.rank, self.size = world.Dup(), world.rank, world.size
        self.linked, self.bytes_given = linked, 0
        self._offers: dict[int, deque[Tensor]] = {}
        self._is_asking = False
        self._agreements = 0
        self._sent, self._received = Counter[int](), Counter[int]()
        # Each request with the memory that it reads.
        self._sending: list[tuple[Any, object]] = []
        self._waiters: dict[int, _Waiter] = {}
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

    def abandon(self, reason: object) -> None:
        self._breach = f"a transfer that another rank had begun failed on rank {self.rank}: {reason}"

    def exchange(self, kind: str, root: int, dtype: str, operand: tuple[int, int], result: tuple[int, int]) -> None:
        source, target = _buffer(operand, True), _buffer(result, False)
        self.bytes_given += operand[1]
        if kind == "all_gather":
            self._all_gather(source, target)
        elif kind == "broadcast":
            self._broadcast(source, target, root)
        elif kind == "reduce_scatter":
            self._reduce_scatter(source, target, _DATATYPES[dtype])
        elif kind == "reduce":
            target[:] = 0
            self._reduce(source, target, _DATATYPES[dtype], root)
        else:
            for given, total in zip(_pieces(source), _pieces(target), strict=True):
                self._world.Allreduce([given, _DATATYPES[dtype]], [total, _DATATYPES[dtype]], _OPERATIONS[kind])

    def _broadcast(self, source: Any, target: Any, root: int) -> None:
        if self.rank == root:
            target[:] = source
        for piece in _pieces(target):
            self._world.Bcast(piece, root)

    def _reduce(self, source: Any, target: Any, datatype: Any, root: int) -> None:
        for given, total in zip(_pieces(source), _pieces(target), strict=True):
            self._world.Reduce([given, datatype], [total, datatype], root=root)

    def _all_gather(self, source: Any, target: Any) -> None:
        if len(target) > _PIECE_BYTES:
            for rank in range(self.size):
                self._broadcast(source, target[rank * len(source) : (rank + 1) * len(source)], rank)
        elif len(target):
            self._world.Allgather(source, target)

    def _reduce_scatter(self, source: Any, target: Any, datatype: Any) -> None:
        if len(source) > _PIECE_BYTES:
            for rank in range(self.size):
                self._reduce(source[rank * len(target) : (rank + 1) * len(target)], target, datatype, rank)
        elif len(target):
            self._world.Reduce_scatter_block([source, datatype], [target, datatype])

    def send(self, memory: _core.Memory, header: tuple[tuple[int, ...], str], rank: int) -> None:
        self._check()
        self.bytes_given += memory.span[1]
        self._announce("host", header, rank)
        for piece in _pieces(_buffer(memory.span, True)):
            self._sending.append((self._world.Isend(piece, rank, _DATA), memory))
        self._forget_finished()

    def offer(self, x: Tensor, rank: int) -> bool:
        """Tells whether earlier offers are still open."""
        self._check()
        were_others = self.has_offers
        self._announce("device", (x.shape, x.dtype.name), rank)
        self._offers.setdefault(rank, deque()).append(x)
        return were_others

    @property
    def has_offers(self) -> bool:
        return bool(self._offers)

    def serve_offers(self) -> None:
        """A rank that is itself asking serves only lower ones, so that no ring of ranks begins to send at once."""
        for rank in [rank for rank in self._offers if rank < self.rank or not self._is_asking]:
            if self._world.Iprobe(rank, _ASKING):
                self._fetch(rank, _ASKING)
                self._world.Send(b"", rank, _BEGUN)
                _core.send_from_device(self._offers[rank].popleft(), rank)
                if not self._offers[rank]:
                    del self._offers[rank]

    def _announce(self, route: str, header: tuple[tuple[int, ...], str], rank: int) -> None:
        self._sent[rank] += 1
        self._post(" ".join([route, header[1], *map(str, header[0])]).encode(), rank, _HEADER)

    def receive(self, rank: int) -> Tensor:
        self._check()
        self._await(lambda: self._world.Iprobe(rank, _HEADER), f"recv from rank {rank}", rank)
        route, name, *sizes = self._fetch(rank, _HEADER).split()
        shape, dtype = [*map(int, sizes)], _core.DTYPES[name]
        try:
            tensor = self._take(route, shape, dtype, rank)
        except MemoryError as error:
            self.abandon(error)
            raise
        self._received[rank] += 1
        return tensor

    def _take(self, route: str, shape: list[int], dtype: _core.DType, rank: int) -> Tensor:
        if route == "device" and self.linked is not None:
            self._ask(rank)
            return _core.receive_on_device(shape, dtype, self.linked, rank)
        memory = _core.Memory.unwritten(shape, dtype)
        for piece in _pieces(_buffer(memory.span, False)):
            self._world.Recv(piece, rank, _DATA)
        return memory.tensor()

    def _ask(self, rank: int) -> None:
        self._post(b"", rank, _ASKING)
        self._is_asking = True
        try:
            self._await(lambda: self._world.Iprobe(rank, _BEGUN), f"recv from rank {rank}", rank)
        finally:
            self._is_asking = False
        self._fetch(rank, _BEGUN)

    def _post(self, text: bytes, rank: int, tag: int) -> None:
        self._sending.append((self._world.Isend(text, rank, tag), text))

    def _fetch(self, rank: int, tag: int) -> str:
        text = bytearray(4096 + self.size)
        self._world.Recv(text, rank, tag)
        return text.rstrip(b"\0").decode()

    def _forget_finished(self) -> None:
        self._sending = [(request, memory) for request, memory in self._sending if not request.Test()]

    def _await(self, is_done: Callable[[], bool], description: str, sender: int | None) -> None:
        """Naps, since MPI's own waits would spin on a core that the computation needs."""
        began, told = time.monotonic(), 0
        while not is_done():
            self.serve_offers()
            waited = time.monotonic() - began
            if waited > _PATIENT_SECONDS:
                waiters = self._present_waiters()
                if sender is None:
                    waiters = {rank: it for rank, it in waiters.items() if it.agreements == self._agreements}
                else:
                    told = self._tell(sender, waiters, told)
                    waiters = {rank: it for rank, it in waiters.items() if it.stuck >> self.rank & 1}
                for rank in waiters:
                    self._break(f"rank {self.rank} is at {description}; rank {rank} is at recv from rank {self.rank}")
            if waited > _EAGER_SECONDS:
                time.sleep(min(waited / 8, 50 * _NAP_SECONDS))
        self._forget_finished()

    def _present_waiters(self) -> dict[int, _Waiter]:
        """The ranks that wait for a message which this one has yet to send."""
        status = MPI.Status()
        while self._world.Iprobe(MPI.ANY_SOURCE, _WAITING, status):
            numbers = self._fetch(status.source, _WAITING).split()
            self._waiters[status.source] = _Waiter(*(int(number, 16) for number in numbers))
        return {rank: it for rank, it in self._waiters.items() if it.received_from_us == self._sent[rank]}

    def _tell(self, sender: int, waiters: dict[int, _Waiter], told: int) -> int:
        """Tells the sender which ranks are stuck behind this one, unless it has been `told` so. Returns those ranks."""
        stuck: int = 1 << self.rank
        for waiter in waiters.values():
            stuck |= waiter.stuck
        if stuck != told:
            state = _Waiter(self._agreements, self._received[sender], stuck)
            self._post(" ".join(f"{number:x}" for number in state).encode(), sender, _WAITING)
        return stuck

    def _break(self, positions: str) -> NoReturn:
        self._breach = f"the ranks do not agree on what comes next: {positions}"
        raise ExecutionError(self._breach)

    def _check(self) -> None:
        if self._breach is not None:
            raise ExecutionError(f"the job cannot go on, since earlier {self._breach}")


def _buffer(span: tuple[int, int], is_read_only: bool) -> Any:
    return MPI.buffer.fromaddress(*span, readonly=is_read_only)


def _pieces(buffer: Any) -> list[Any]:
    return [buffer[start : start + _PIECE_BYTES] for start in range(0, len(buffer), _PIECE_BYTES)]
