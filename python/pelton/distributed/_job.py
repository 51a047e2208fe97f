"""This process as a rank of an MPI job."""

import atexit
import ctypes
import importlib.util
import os
import sys
import threading
import time
from dataclasses import dataclass
from types import TracebackType
from typing import TYPE_CHECKING, Any

from pelton import _core, providers
from pelton._array.arguments import integer
from pelton._core import Device, Tensor
from pelton._state.devices import CPU, get_default_device, set_default_device, settled
from pelton._state.process import sync
from pelton._utils import log
from pelton.errors import Error, ExecutionError, InvalidValueError, UnsupportedError

if TYPE_CHECKING:
    from pelton.distributed._transport import Transport

# In these, MPI's launchers tell a process how many there are. The first that is set is the innermost launcher's.
_MPI_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
# The same for launchers that do not start MPI: torchrun, accelerate and DeepSpeed, and horovodrun.
_OTHER_SIZES = ("WORLD_SIZE", "HOROVOD_SIZE")


@dataclass
class _Job:
    transport: "Transport"
    ranks: _core.Ranks
    local_rank: int
    device: Device
    process: int


_job: _Job | None = None


def _mpi() -> Any:
    """mpi4py's module, which does not start MPI by this import."""
    try:
        import mpi4py

        starts, mpi4py.rc.initialize, mpi4py.rc.finalize = mpi4py.rc.initialize, False, True
        try:
            from mpi4py import MPI
        finally:
            mpi4py.rc.initialize = starts
    except (ImportError, RuntimeError, OSError) as error:
        raise ExecutionError(
            "pelton.distributed needs MPI: pip install 'pelton[distributed]', and also an MPI library, which is your "
            f"cluster's own or comes with pip install mpich ({str(error).splitlines()[0]})"
        ) from error
    return MPI


def is_available() -> bool:
    """Whether mpi4py and an MPI library can be loaded. It does not start MPI."""
    # Importing mpi4py.MPI would either start MPI or keep a later import from doing so. So its library is only opened.
    try:
        spec = importlib.util.find_spec("mpi4py.MPI")
        return spec is not None and bool(ctypes.CDLL(spec.origin))
    except (ImportError, RuntimeError, OSError):
        return False


def is_initialized() -> bool:
    """Whether `init` has been called."""
    return _job is not None


def init(provider: str | None = None) -> None:
    """Joins the job that `mpiexec` or `srun` has started, or makes a job of one. A second call does nothing.

    The ranks of a machine divide its cores, and take the devices of `provider` in turn, each as its default device.
    From here on, an exception that nothing catches ends the whole job.
    """
    global _job
    if _job is not None:
        return
    mpi = _mpi()
    from pelton.distributed._transport import Transport

    if (mpi.Query_thread() if mpi.Is_initialized() else mpi.Init_thread()) < mpi.THREAD_SERIALIZED:
        raise ExecutionError("init: MPI must allow calls from a second thread (MPI_THREAD_SERIALIZED or more)")
    world = mpi.COMM_WORLD
    _check_launcher(world.size)
    _end_job_on_exceptions(world)
    machine = world.Split_type(mpi.COMM_TYPE_SHARED)
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    # The launcher may have bound the ranks to cores of their own.
    _core.set_num_threads(max(1, _core.get_num_threads() // machine.allgather(cores).count(cores)))
    name = provider or get_default_device().type
    devices = [CPU] if name == "cpu" else providers.get(name).devices
    own = devices[machine.rank % len(devices)]
    transport = Transport(world, own if _link(world, own) else None)
    ranks = _core.Ranks(world.rank, world.size, transport, transport.linked)
    _job = _Job(transport, ranks, machine.rank, own, os.getpid())
    set_default_device(_job.device)
    atexit.register(_leave)
    log.info(
        "distributed",
        "rank %d of %d is on %s with %d threads",
        world.rank,
        world.size,
        _job.device,
        _core.get_num_threads(),
    )


def _link(world: Any, own: Device) -> bool:
    """Connects the ranks' devices to each other, if their provider can and no two ranks share one."""
    functions = providers.get(own.type).functions
    identities = world.allgather(functions["identity"](own.index) if "join" in functions else None)
    if None in identities or len(set(identities)) < world.size:
        return False
    try:
        invitation = world.bcast(functions["invite"]() if world.rank == 0 else None)
    except ExecutionError:
        # One rank can do without the library.
        if world.size == 1:
            return False
        raise
    functions["join"](own.index, world.rank, world.size, invitation)
    return True


def _check_launcher(size: int) -> None:
    """Processes that MPI has not joined would each train alone, and each believe that it is rank 0."""
    counts = {name: int(text) for name in (*_MPI_SIZES, *_OTHER_SIZES) if (text := os.environ.get(name, "")).isdigit()}
    for name in _OTHER_SIZES:
        if counts.get(name, 1) not in (1, size):
            raise ExecutionError(
                f"init: {name} says that {counts[name]} processes were launched, but MPI sees {size}; start them with "
                f"mpiexec or srun, not with torchrun or the like, or else unset {name}"
            )
    launched = next((counts[name] for name in _MPI_SIZES if name in counts), None)
    # A PMIx launcher may give no count, but a rank above 0 shows that there are several.
    if size == 1 and (os.environ.get("PMIX_RANK", "0") != "0" if launched is None else launched > 1):
        raise ExecutionError(
            f"init: {launched or 'several'} processes were launched, but MPI sees one; use this MPI's own launcher"
        )


def _end_job_on_exceptions(world: Any) -> None:
    former, process = sys.excepthook, os.getpid()

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        former(kind, error, traceback)
        if world.size > 1 and os.getpid() == process:
            try:
                sys.stdout.flush()
                sys.stderr.flush()
                # The launcher drops what it has not yet passed on.
                time.sleep(0.5)
            finally:
                world.Abort(1)

    sys.excepthook = hook


def _leave() -> None:
    """A disagreement that the program has not noticed still fails the job."""
    if _job is not None and _job.process == os.getpid() and not _mpi().Is_finalized():
        try:
            _job.ranks.in_turn(lambda: _job.transport.agree("its exit"))
            if (linked := _job.transport.linked) is not None:
                # A rank that closes its link may take away memory that another's last transfer still uses.
                sync(linked)
                _job.ranks.in_turn(lambda: _job.transport.agree("the end of its transfers"))
        except Error as error:
            sys.excepthook(type(error), error, None)


def _joined(operation: str) -> _Job:
    if _job is None:
        raise ExecutionError(f"{operation}: call pelton.distributed.init() first")
    return _job


def local_rank() -> int:
    """This process's number among those of its machine."""
    return _joined("local_rank").local_rank


def device() -> Device:
    """The device that this rank has taken."""
    return _joined("device").device


def bytes_exchanged() -> int:
    """The bytes of all tensors that this rank has handed to MPI so far. Those that NCCL moves are not among them."""
    return _joined("bytes_exchanged").transport.bytes_given


def _peer(operation: str, other: int) -> tuple[_Job, int]:
    job, other = _joined(operation), int(integer(operation, other))
    if _core.is_tracing():
        raise UnsupportedError(f"{operation}: cannot be compiled; call it outside jit, or use a collective")
    if not 0 <= other < job.transport.size:
        raise InvalidValueError(f"{operation}: there is no rank {other} among {job.transport.size}")
    return job, other


def send(x: Tensor, dst: int) -> None:
    """Sends a tensor to a rank, without waiting for it to be received. No gradient comes back."""
    (job, dst), x = _peer("send", dst), Tensor(x)
    if x.device != job.transport.linked or dst == job.transport.rank:
        memory = _core.Memory.of(x)
        job.ranks.in_turn(lambda: job.transport.send(memory, (x.shape, x.dtype.name), dst))
        return
    _core.wait_for(x := _core.copy(x.detach()))
    were_others: list[bool] = []
    job.ranks.in_turn(lambda: were_others.append(job.transport.offer(x, dst)))
    if not were_others[0]:
        threading.Thread(target=_deliver, args=(job,), name="pelton-send").start()


def _deliver(job: _Job) -> None:
    """Hands over the offered tensors as they are asked for, whatever the program is doing."""
    while job.transport.has_offers and threading.main_thread().is_alive():
        time.sleep(1e-3)
        job.ranks.in_turn(job.transport.serve_offers)


def recv(x: Tensor | int | None = None, src: int | None = None) -> Tensor:
    """The next tensor that a rank has sent here: `recv(src)`, or `recv(x, src)`, which also copies it into `x`."""
    if src is None and isinstance(x, int):
        x, src = None, x
    if src is None or isinstance(x, int):
        raise InvalidValueError("recv: name the rank that sends, as in recv(0) or recv(x, 0)")
    (job, source), received = _peer("recv", src), []
    job.ranks.in_turn(lambda: received.append(job.transport.receive(source)))
    tensor = received[0]
    if x is None:
        return settled(tensor)
    if (x.shape, x.dtype) != (tensor.shape, tensor.dtype):
        raise InvalidValueError(f"recv: rank {source} sent {tensor.dtype}{tensor.shape}, not {x.dtype}{x.shape}")
    return x.copy_(tensor)
