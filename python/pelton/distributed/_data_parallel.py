"""One model on every rank, each with its own part of the batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pelton import _core
from pelton._core import Tensor
from pelton._messages import type_name
from pelton._state.modes import no_grad
from pelton._tracing import session
from pelton._utils import pytree
from pelton.distributed._collectives import all_reduce, broadcast, world_size
from pelton.errors import DTypeError, InvalidValueError
from pelton.nn import Module


class DistributedDataParallel(Module):
    """Gives `module` the weights and buffers of rank 0, and from then on averages its gradients over the ranks.

    They are sent in buckets of about `bucket_cap_mb` MiB, each as soon as the backward pass has filled it. Every rank
    must call it, and run backward through it, equally often.
    """

    def __init__(self, module: Module, *, bucket_cap_mb: float = 1) -> None:
        super().__init__()
        if not isinstance(module, Module):
            raise DTypeError(f"DistributedDataParallel: needs a Module, not {type_name(module)}")
        if not isinstance(bucket_cap_mb, int | float) or not 0 <= bucket_cap_mb <= 1 << 30:
            raise InvalidValueError(f"DistributedDataParallel: bucket_cap_mb cannot be {bucket_cap_mb!r}")
        self.module, self._averaging = module, _core.Averaging(int(bucket_cap_mb * (1 << 20)))
        self._pause = _Pause()
        tensors = [*module.parameters(), *module.buffers()]
        world_size()
        with no_grad():
            for tensor, first in [(tensor, broadcast(tensor)) for tensor in tensors]:
                _core.wait_for(first)
                tensor.copy_(first)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self.module(*args, **kwargs)
        if not _core.is_grad_enabled():
            return output
        weights: list[Tensor] = [weight for weight in self.module.parameters() if weight.requires_grad]
        if self._pause.holds():
            self._averaging.pause()
            return output
        # Averaging twice does no harm, and a trace cannot know what other calls have left.
        if self._pause.has_been_used or _core.is_tracing():
            with no_grad():
                for grad in [weight.grad for weight in weights if weight.grad is not None]:
                    grad.copy_(all_reduce(grad, "mean"))
        outputs = pytree.leaves_of_type(Tensor, output)
        if weights and not outputs:
            raise InvalidValueError(
                f"DistributedDataParallel: finds no tensor in the module's {type_name(output)}, and so could not "
                "average the gradients; return tensors, or tuples, lists, dicts or dataclasses of them"
            )
        world_size()
        return pytree.replace_leaves(Tensor, output, self._averaging.attach(outputs, weights))

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Calls within it only add to this rank's gradients. The next call outside averages those too."""
        pause, is_traced = self._pause, _core.is_tracing()
        pause.depths[is_traced] += 1
        pause.has_been_used = True
        try:
            yield
        finally:
            pause.depths[is_traced] -= 1


class _Pause:
    """The state of `no_sync`. It is no attribute of the module, since a compiled function may change it."""

    def __init__(self) -> None:
        # Of the blocks around a trace, and of those in it.
        self.depths, self.has_been_used = [0, 0], False

    def holds(self) -> bool:
        if (tracing := session.active()) is not None:
            tracing.guards.append((lambda: self.depths[0] > 0, self.depths[0] > 0, "no_sync()"))
        return any(self.depths)
