"""Parameters that stay borrowed between calls."""

from collections.abc import MutableMapping
from functools import cache
from typing import NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from pelton import Tensor
from pelton._dynamo.exchange import borrow


class _Loan(NamedTuple):
    state: tuple[object, ...]
    # Keeps the address from being reused, should the parameter get other memory.
    memory: torch.Tensor
    borrowed: Tensor


_LOANS: MutableMapping[torch.Tensor, _Loan] = WeakIdKeyDictionary()


def borrow_frozen(tensor: torch.Tensor) -> Tensor:
    """A parameter stays borrowed until PyTorch records a change, so that its packed forms last from call to call."""
    if not isinstance(tensor, torch.nn.Parameter) or tensor.is_inference():
        return borrow(tensor)
    state = (tensor._version, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
    loan = _LOANS.get(tensor)
    if loan is None or loan.state != state:
        _watch_optimizers()
        memory = tensor.detach()
        loan = _LOANS[tensor] = _Loan(state, memory, borrow(memory))
    return loan.borrowed


@cache
def _watch_optimizers() -> None:
    """PyTorch's fused optimizers leave the version counters as they were."""
    register_optimizer_step_post_hook(torch.compiler.disable(lambda *_: _LOANS.clear()))
