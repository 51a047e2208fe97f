"""Differentiation of functions, as in JAX, and recomputation. All of these nest, with each other and the tape."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from pelton import _core
from pelton._array.arguments import integers
from pelton._core import Tensor
from pelton._messages import type_name
from pelton._state.modes import enable_grad
from pelton._utils import pytree
from pelton.errors import DTypeError, InvalidValueError

_Result = TypeVar("_Result")


class _NotOneFloatError(DTypeError, ValueError):
    """JAX's users catch a TypeError here, and a wrong shape is a ValueError everywhere else."""


def _check_callable(operation: str, function: object) -> None:
    if not callable(function):
        raise DTypeError(f"{operation}: needs a function, not {type_name(function)}")


def _dense_leaves(tree: Any) -> list[Any]:
    containers: list[Any] = []
    leaves, _ = pytree.flatten(tree, containers)
    if any(isinstance(fields, dict) and fields.keys() >= {"format", "values", "indptr"} for fields in containers):
        raise DTypeError("cannot differentiate a sparse tensor, or by one; use its `values`, and `with_values`")
    return leaves


class _Linearization:
    """One call of a function, recorded so that it can be differentiated by some of its arguments."""

    def __init__(self, function: Callable[..., Any], primals: tuple[Any, ...], has_aux: bool) -> None:
        self.variables = [_core.variable(leaf) for leaf in _dense_leaves(primals)]
        self.primals = pytree.replace_leaves(object, primals, self.variables)
        # The function gets handles of its own, which it may point elsewhere.
        arguments = pytree.map_leaves(_core.snapshot, self.primals)
        try:
            with enable_grad():
                result = function(*arguments)
        finally:
            _core.release_variables(self.variables)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise DTypeError(f"with has_aux the function must return a pair (value, aux), not {type_name(result)}")
        self.aux: Any
        self.output, self.aux = result if has_aux else (result, None)
        self.outputs = [_core.snapshot(leaf) for leaf in _dense_leaves(self.output)]
        self.is_nested = self._is_watched(self.outputs)

    def _is_watched(self, tensors: Sequence[Tensor]) -> bool:
        """Whether an outer `grad`, or the tape, may want to differentiate these."""
        return _core.is_grad_enabled() and _core.depends_on_more(tensors, self.variables)

    def visible(self, tree: Any) -> Any:
        """The tree, off the tape unless somebody outside may differentiate it."""
        tensors = pytree.leaves_of_type(Tensor, tree)
        return tree if self._is_watched(tensors) else pytree.replace_leaves(Tensor, tree, map(Tensor, tensors))

    def pull(self, seeds: Sequence[Tensor | None], again: bool) -> Any:
        roots = [(output, seed) for output, seed in zip(self.outputs, seeds, strict=True) if output.requires_grad]
        create_graph = _core.is_grad_enabled() and (
            self.is_nested or self._is_watched([seed for seed in seeds if seed is not None])
        )
        outputs, seeds = [output for output, _ in roots], [seed for _, seed in roots]
        grads = _core.gradients(outputs, seeds, self.variables, again or create_graph, create_graph)
        filled = (
            _core.after(_core.full(variable.shape, 0, variable.dtype, variable.device), self.outputs)
            if grad is None
            else grad
            for variable, grad in zip(self.variables, grads, strict=True)
        )
        return pytree.replace_leaves(Tensor, self.primals, filled)


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that returns `(value, gradient)`, or `((value, aux), gradient)`. See `grad`."""
    _check_callable("grad", function)
    numbers = integers("grad", argnums)

    @functools.wraps(function, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        positions = [number % len(args) for number in numbers if -len(args) <= number < len(args)]
        if len(set(positions)) != len(numbers):
            raise InvalidValueError(
                f"grad: argnums {argnums} must name distinct ones of {len(args)} positional arguments"
            )

        def of_chosen(*chosen: Any) -> Any:
            replaced = dict(zip(positions, chosen, strict=True))
            return function(*(replaced.get(position, arg) for position, arg in enumerate(args)), **kwargs)

        call = _Linearization(of_chosen, tuple(args[position] for position in positions), has_aux)
        value = call.output
        if not (isinstance(value, Tensor) and value.shape == () and value.dtype.is_floating_point):
            found = f"{value.dtype} of shape {value.shape}" if isinstance(value, Tensor) else type_name(value)
            raise _NotOneFloatError(f"grad: the function must return one float, not {found}; sum it, or use vjp")
        result = (call.visible(value), call.visible(call.aux)) if has_aux else call.visible(value)
        grads = call.pull([None], again=False)
        return result, grads[0] if isinstance(argnums, int) else grads

    return differentiated


def grad(function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that returns the gradient of `function`, which gives one float, by the arguments `argnums`.

    An argument may be a tensor, or tuples, lists and dicts of them; its gradient has the same structure. With
    `has_aux`, `function` returns `(value, aux)`, and the new one `(gradient, aux)`. No `.grad` changes.
    """
    both = value_and_grad(function, argnums, has_aux)

    @functools.wraps(function, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return differentiated


def vjp(function: Callable[..., Any], *args: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Returns `function(*args)` and its pullback, and then `aux` if `has_aux`.

    The pullback takes a gradient for the result, and returns a tuple with the gradient of each argument.
    """
    _check_callable("vjp", function)
    call = _Linearization(function, args, has_aux)

    def pullback(cotangent: Any) -> Any:
        seeds = [cotangent] if isinstance(call.output, Tensor) else pytree.leaves_like(call.output, cotangent)
        return call.pull([_core.snapshot(seed) for seed in seeds], again=True)

    return (call.visible(call.output), pullback, *([call.visible(call.aux)] if has_aux else []))


def checkpoint(function: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
    """Calls `function`, but keeps none of its intermediate values: the backward pass runs it again.

    The second run sees the same tensors, weights and random numbers, even if they have changed since, and what it
    writes to them (running statistics, say) is forgotten. Python state, such as `training`, is not restored.
    """
    _check_callable("checkpoint", function)
    arguments = pytree.copied((args, kwargs))
    first_result: list[_Result] | None = []

    def run() -> list[Tensor]:
        positional, named = (args, kwargs) if first_result is not None else pytree.copied(arguments)
        result = function(*positional, **named)
        if first_result is not None:
            first_result.append(result)
        return pytree.leaves_of_type(Tensor, result)

    outputs = _core.checkpoint(run)
    # The closure lives as long as the tape, and must not keep the first run's tape alive.
    (result,), first_result = first_result or [], None
    return cast(_Result, pytree.replace_leaves(Tensor, result, outputs))
