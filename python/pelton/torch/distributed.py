"""PyTorch's collectives, which work in place, over `pelton.distributed`. The processes are started by `mpiexec`."""

import enum
import os
import pickle
from typing import TYPE_CHECKING, Any

import numpy as np

import pelton as pt
from pelton import Tensor
from pelton import distributed as dist
from pelton._utils.lacking import lacking, unsupported
from pelton.errors import ExecutionError
from pelton.providers._registry import gpus

is_available = dist.is_available
_has_group = False


class ReduceOp(enum.Enum):
    """How the ranks' tensors are merged."""

    SUM = "sum"
    AVG = "mean"
    PRODUCT = "prod"
    MIN = "min"
    MAX = "max"


class Work:
    """What a call with `async_op` gives. Reading its tensor waits for it anyway."""

    def wait(self) -> bool:
        """Does nothing."""
        return True


def init_process_group(
    backend: str | None = None, *args: Any, world_size: int = -1, rank: int = -1, **options: Any
) -> None:
    """Joins the job, and sets RANK, LOCAL_RANK and WORLD_SIZE in the environment, as torchrun would have."""
    global _has_group
    dist.init(gpus()[0].type if backend == "nccl" and gpus() else None)
    wanted = int(os.environ.get("WORLD_SIZE", -1)) if world_size == -1 else world_size
    if wanted not in (-1, dist.world_size()) or rank not in (-1, dist.rank()):
        raise ExecutionError(
            f"init_process_group: MPI has made this rank {dist.rank()} of {dist.world_size()}; start the processes "
            f"with `mpiexec -n {wanted}`, since torchrun is a PyTorch feature that Pelton lacks"
        )
    os.environ.update(RANK=str(dist.rank()), LOCAL_RANK=str(dist.local_rank()), WORLD_SIZE=str(dist.world_size()))
    _has_group = True


def destroy_process_group(group: None = None) -> None:
    """Waits for all ranks. MPI itself ends with the process."""
    global _has_group
    barrier(group)
    _has_group = False


def is_initialized() -> bool:
    """Whether there is a group."""
    return _has_group


def _whole(group: object) -> None:
    if group is not None:
        raise unsupported("a group of some of the ranks")


def _finished(target: Any, result: Any, group: object, async_op: bool) -> Work | None:
    _whole(group)
    for own, new in [(target, result)] if isinstance(target, Tensor) else zip(target, result, strict=True):
        own.detach().copy_(new.reshape(own.shape))
    return Work() if async_op else None


def get_rank(group: None = None) -> int:
    """This process's number in the job."""
    _whole(group)
    return dist.rank()


def get_world_size(group: None = None) -> int:
    """The number of processes."""
    _whole(group)
    return dist.world_size()


def barrier(group: None = None, async_op: bool = False, device_ids: object = None) -> Work | None:
    """Returns when all ranks have called it."""
    dist.barrier()
    return _finished([], [], group, async_op)


def all_reduce(tensor: Tensor, op: ReduceOp = ReduceOp.SUM, group: None = None, async_op: bool = False) -> Work | None:
    """Replaces the tensor by that of all ranks, merged."""
    return _finished(tensor, dist.all_reduce(tensor.detach(), op.value), group, async_op)


def reduce(
    tensor: Tensor, dst: int, op: ReduceOp = ReduceOp.SUM, group: None = None, async_op: bool = False
) -> Work | None:
    """`all_reduce`, of which only one rank takes the result."""
    return all_reduce(tensor if dist.rank() == dst else tensor.detach().clone(), op, group, async_op)


def broadcast(tensor: Tensor, src: int, group: None = None, async_op: bool = False) -> Work | None:
    """Replaces the tensor by that of one rank."""
    return _finished(tensor, dist.broadcast(tensor.detach(), src), group, async_op)


def all_gather(tensor_list: list[Tensor], tensor: Tensor, group: None = None, async_op: bool = False) -> Work | None:
    """Fills a list with each rank's tensor."""
    parts = dist.all_gather(tensor.detach().flatten()).split([each.numel() for each in tensor_list])
    return _finished(tensor_list, parts, group, async_op)


def all_gather_into_tensor(
    output_tensor: Tensor, input_tensor: Tensor, group: None = None, async_op: bool = False
) -> Work | None:
    """Fills a tensor with those of all ranks, joined along axis 0."""
    return _finished(output_tensor, dist.all_gather(input_tensor.detach()), group, async_op)


def reduce_scatter_tensor(
    output: Tensor, input: Tensor, op: ReduceOp = ReduceOp.SUM, group: None = None, async_op: bool = False
) -> Work | None:
    """Fills a tensor with this rank's share of the rows of all ranks' inputs, merged."""
    if op is ReduceOp.SUM:
        return _finished(output, dist.reduce_scatter(input.detach()), group, async_op)
    merged = dist.all_reduce(input.detach(), op.value)
    return _finished(output, merged.chunk(dist.world_size())[dist.rank()], group, async_op)


def send(tensor: Tensor, dst: int, group: None = None) -> None:
    """Sends a tensor to a rank."""
    _whole(group)
    dist.send(tensor, dst)


def recv(tensor: Tensor, src: int, group: None = None) -> int:
    """Fills a tensor with the next one that a rank has sent here, and gives that rank."""
    _whole(group)
    dist.recv(tensor, src)
    return src


def all_gather_object(object_list: list[Any], obj: Any, group: None = None) -> None:
    """Fills a list with each rank's object. They travel pickled."""
    _whole(group)
    data = pt.asarray(np.frombuffer(pickle.dumps(obj), np.uint8))
    parts = dist.all_gather(data).split(dist.all_gather(pt.asarray(len(data))).tolist())
    object_list[:] = [pickle.loads(part.numpy().tobytes()) for part in parts]


def broadcast_object_list(object_list: list[Any], src: int = 0, group: None = None, device: object = None) -> None:
    """Replaces the objects of a list by those of one rank. They travel pickled."""
    everyones: list[Any] = []
    all_gather_object(everyones, object_list if dist.rank() == src else None, group)
    object_list[:] = everyones[src]


if not TYPE_CHECKING:
    __getattr__ = lacking("torch.distributed")
