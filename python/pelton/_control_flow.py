"""Branches and loops that depend on the values of tensors."""

from collections.abc import Callable
from typing import Any, TypeVar

from pelton import _core
from pelton._array.creation import as_operand
from pelton._core import DType, Tensor
from pelton._messages import type_name
from pelton._tracing import numbers, session
from pelton._utils import pytree
from pelton.errors import DTypeError, InvalidValueError

_State = TypeVar("_State")


def cond(pred: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], /, *args: Any) -> Any:
    """`if_true(*args)` if `pred` holds, and else `if_false(*args)`. It also works where a trace cannot read `pred`.

    Both must return the same nesting, shapes and dtypes; numbers become tensors. They may use and change outer
    tensors, and gradients flow through the one that runs.
    """
    _check_callable("cond", if_true, if_false)
    structures: list[pytree.Structure] = []
    outcomes: list[list[Tensor]] = []

    def branch(function: Callable[..., Any]) -> Callable[[], list[Tensor]]:
        def run() -> list[Tensor]:
            with session.region():
                leaves, structure = pytree.flatten(function(*args))
            structures.append(structure)
            _check_nesting("cond: the branches return", structures[0], structure)
            outcomes.append([_as_tensor("cond", leaf) for leaf in leaves])
            return [*map(_in_shape_of, outcomes[-1], outcomes[0])]

        return run

    if isinstance(pred, bool):
        results = branch(if_true if pred else if_false)()
    else:
        results = _core.cond(_as_tensor("cond", pred), branch(if_true), branch(if_false))
    return pytree.unflatten(structures[0], results)


def while_loop(cond: Callable[[_State], Any], body: Callable[[_State], _State], state: _State) -> _State:
    """`while cond(state): state = body(state)`, which also works where a trace cannot read the condition.

    `state` is a pytree of tensors; numbers become tensors. In a compiled function each must keep its shape and
    dtype. The functions may use and change outer tensors, and gradients flow through all steps.
    """
    _check_callable("while_loop", cond, body)
    leaves, structure = pytree.flatten(state)

    def goes_on(tensors: list[Tensor]) -> Tensor:
        with session.region():
            return _as_tensor("while_loop", cond(pytree.unflatten(structure, tensors)))

    def step(tensors: list[Tensor]) -> list[Tensor]:
        with session.region():
            results, nesting = pytree.flatten(body(pytree.unflatten(structure, tensors)))
        _check_nesting("while_loop: the body takes and returns", structure, nesting)
        return [
            _in_shape_of(_as_tensor("while_loop", new, old.dtype), old)
            for new, old in zip(results, tensors, strict=True)
        ]

    last = _core.while_loop(goes_on, step, [_as_tensor("while_loop", leaf) for leaf in leaves])
    return pytree.unflatten(structure, last)  # type: ignore[no-any-return]


def _as_tensor(operation: str, value: Any, beside: DType | None = None) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if not numbers.is_number(value) and not hasattr(value, "__array__"):
        raise DTypeError(f"{operation}: takes tensors and numbers, not {type_name(value)}")
    return as_operand(value, dtype=beside if beside is not None and beside.is_floating_point else None)


def _in_shape_of(x: Tensor, model: Tensor) -> Tensor:
    """Open sizes can be equal where algebra does not show it. Comparing them makes the trace rely on that."""
    is_proven = all(map(numbers.surely_equal, x.shape, model.shape))
    return x if is_proven or not _core.is_tracing() or x.shape != model.shape else x.reshape(model.shape)


def _check_callable(operation: str, *functions: object) -> None:
    for function in functions:
        if not callable(function):
            raise DTypeError(f"{operation}: needs two functions, but got {type_name(function)}")


def _check_nesting(subject: str, first: pytree.Structure, second: pytree.Structure) -> None:
    if first != second:
        a, b = (pytree.unflatten(structure, iter(lambda: ..., None)) for structure in (first, second))
        raise InvalidValueError(f"{subject} different nestings: {a} and {b}".replace("Ellipsis", "tensor"))
