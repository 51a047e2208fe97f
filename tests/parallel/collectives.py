import numpy as np

from pelton import distributed as dist

# Each with its meaning, from the stacked parts to the stacked results.
COLLECTIVES = {
    "sum": (dist.all_reduce, lambda x: np.broadcast_to(np.sum(x, axis=0), x.shape)),
    "mean": (lambda x: dist.all_reduce(x, "mean"), lambda x: np.broadcast_to(np.mean(x, axis=0), x.shape)),
    "prod": (lambda x: dist.all_reduce(x, "prod"), lambda x: np.broadcast_to(np.prod(x, axis=0), x.shape)),
    "max": (lambda x: dist.all_reduce(x, "max"), lambda x: np.broadcast_to(np.max(x, axis=0), x.shape)),
    "min": (lambda x: dist.all_reduce(x, "min"), lambda x: np.broadcast_to(np.min(x, axis=0), x.shape)),
    "all_gather": (dist.all_gather, lambda x: np.stack([x.reshape(-1, 2)] * len(x))),
    "reduce_scatter": (dist.reduce_scatter, lambda x: np.sum(x, axis=0).reshape(len(x), -1, 2)),
    "broadcast": (lambda x: dist.broadcast(x, dist.world_size() - 1), lambda x: np.broadcast_to(x[-1], x.shape)),
}
