"""`nn.parallel.DistributedDataParallel` and `nn.SyncBatchNorm`. There is one group, of all ranks."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from pelton import _core
from pelton._array.dtypes import cast, widened
from pelton._core import Device, DType, Tensor, ops
from pelton._state.modes import no_grad
from pelton._utils.lacking import unsupported
from pelton.distributed import _data_parallel
from pelton.distributed._collectives import all_reduce, broadcast, world_size
from pelton.nn import Module
from pelton.nn._arguments import along_channels
from pelton.nn._conversions import moved_tree
from pelton.nn._normalization import _track, batch_norm
from pelton.nn._normalization_layers import _BatchNorm


def _check_group(process_group: object) -> None:
    if process_group is not None:
        raise unsupported("a process_group of some of the ranks")


class DistributedDataParallel(_data_parallel.DistributedDataParallel):
    """`pelton.distributed.DistributedDataParallel` with PyTorch's arguments.

    With `device_ids`, inputs move to the module's device. Unless `broadcast_buffers` is false, each call that trains
    leaves all ranks with the buffers of rank 0. The other options, which tune PyTorch's, have no effect.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[int | Device | str] | None = None,
        output_device: int | Device | str | None = None,
        dim: int = 0,
        broadcast_buffers: bool | None = None,
        init_sync: bool = True,
        process_group: object = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
    ) -> None:
        _check_group(process_group)
        if not init_sync:
            raise unsupported("DistributedDataParallel(init_sync=False)")
        super().__init__(module, bucket_cap_mb=1 if bucket_cap_mb is None else bucket_cap_mb)
        self.device_ids, self.broadcast_buffers = device_ids, broadcast_buffers is not False
        self.require_backward_grad_sync = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.device_ids:
            args, kwargs = moved_tree((args, kwargs), next(self.module.parameters()).device)
        # Some programs set this flag in place of entering `no_sync`.
        with nullcontext() if self.require_backward_grad_sync else self.no_sync():
            output = super().forward(*args, **kwargs)
            if self.broadcast_buffers and _core.is_grad_enabled() and not self._pause.holds():
                with no_grad():
                    for buffer in self.module.buffers():
                        buffer.copy_(broadcast(buffer))
        return output


def _shared_batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`batch_norm` in training, of the batches of all ranks together."""
    if _core.membership() is None or world_size() == 1:
        return batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)
    wide, axes = widened(x), (0, *range(2, x.ndim))
    own_count = _core.full((1,), x.shape[0] * math.prod(x.shape[2:]), wide.dtype, x.device)
    totals = all_reduce(_core.concat([_core.reduce("sum", wide, axes, False), own_count], 0))
    count = totals[-1].detach()
    mean = totals[:-1] / count
    deviations = wide - along_channels(mean, x)
    variance = all_reduce(_core.reduce("sum", deviations * deviations, axes, False)) / count
    _track((running_mean, running_var), (mean, variance * count / (count - 1)), None, momentum)
    return cast(ops.batch_norm_by(wide, mean, variance, weight, bias, eps), x.dtype)


class SyncBatchNorm(_BatchNorm):
    """Batch norm whose statistics in training are those of all ranks, or of all shards of `pmap`, together."""

    _normalize = staticmethod(_shared_batch_norm)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: object = None,
        device: Device | str | None = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        _check_group(process_group)
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    @classmethod
    def convert_sync_batchnorm(cls, module: Module, process_group: object = None) -> Module:
        """The module with each batch norm in it replaced by a `SyncBatchNorm` that has the same tensors."""
        _check_group(process_group)
        if isinstance(module, _BatchNorm):
            twin = cls(module.num_features, module.eps, module.momentum, module.affine, module.track_running_stats)
            twin._parameters.update(module._parameters)
            twin._buffers.update(module._buffers)
            return twin.train(module.training)
        for name, child in module._members("module"):
            setattr(module, name, cls.convert_sync_batchnorm(child))
        return module
