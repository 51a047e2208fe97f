"""Several processes on MPI, and the collectives that they and the shards of `pmap` have in common."""

from pelton.distributed._collectives import all_gather, all_reduce, barrier, broadcast, rank, reduce_scatter, world_size
from pelton.distributed._data_parallel import DistributedDataParallel
from pelton.distributed._job import bytes_exchanged, device, init, is_available, is_initialized, local_rank, recv, send

__all__ = [
    "DistributedDataParallel",
    "all_gather",
    "all_reduce",
    "barrier",
    "broadcast",
    "bytes_exchanged",
    "device",
    "init",
    "is_available",
    "is_initialized",
    "local_rank",
    "rank",
    "recv",
    "reduce_scatter",
    "send",
    "world_size",
]
