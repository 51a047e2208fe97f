"""Operations that all members of a group call together. Each gives a new tensor, and passes gradients back."""

from pelton import _core
from pelton._array.arguments import Operand
from pelton._core import Tensor
from pelton._state.devices import settled
from pelton._tracing import session
from pelton.errors import DTypeError, ExecutionError


def _known(operation: str, part: int) -> int:
    """The rank (part 0) or the size (part 1) of the group. A trace that asks is guarded on the answer."""
    if (membership := _core.membership()) is None:
        raise ExecutionError(f"{operation}: there is no group; call pelton.distributed.init() first, or use it in pmap")
    value = membership[part]
    if (tracing := session.active()) is not None:
        tracing.guards.append((lambda: (_core.membership() or (None, None))[part], value, f"{operation}()"))
    return value


def rank() -> int:
    """This process's number in the job or, inside `pmap`, this shard's."""
    return _known("rank", 0)


def world_size() -> int:
    """The number of processes or, inside `pmap`, of shards."""
    return _known("world_size", 1)


def _rely_on_the_size() -> None:
    if _core.is_tracing() and _core.membership() is not None:
        world_size()


def all_reduce(x: Operand, op: str = "sum") -> Tensor:
    """The "sum", "mean", "prod", "max" or "min" of all members' tensors."""
    if not isinstance(op, str):
        raise DTypeError(f"all_reduce: op is a name such as 'sum', not {op!r}")
    if op != "sum":
        _rely_on_the_size()
    return settled(_core.all_reduce(x, op))


def all_gather(x: Operand) -> Tensor:
    """All members' tensors, joined along axis 0. A 0-d tensor is one row. Outside `jit` the rows may be uneven."""
    _rely_on_the_size()
    return settled(_core.all_gather(x))


def reduce_scatter(x: Operand) -> Tensor:
    """This member's equal share of the rows of the sum."""
    _rely_on_the_size()
    return settled(_core.reduce_scatter(x))


def broadcast(x: Operand, root: int = 0) -> Tensor:
    """The root's tensor. The others give one of the same shape and dtype."""
    return settled(_core.broadcast(x, root))


def barrier() -> None:
    """Returns when all members have called it."""
    # Its type tells it from the collectives that a program is likely to have.
    arrived = _core.all_reduce(_core.full((0, 0), 0, _core.DTYPES["uint8"]), "sum")
    if not _core.is_tracing():
        _core.wait_for(arrived)
