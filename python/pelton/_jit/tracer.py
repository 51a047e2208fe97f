"""Runs a function once without values, and makes a `Trace` of it."""

from collections.abc import Callable
from typing import Any

from pelton import _core, _tree
from pelton._core import Tensor
from pelton._jit import numbers, session
from pelton._jit.arguments import Parameters, Signature, unflatten_call
from pelton._jit.places import Rebinding, same_value
from pelton._jit.trace import Results, Trace
from pelton._jit.watcher import Growth, Watcher
from pelton.errors import ExecutionError


def trace_call(
    function: Callable[..., Any], parameters: Parameters, growth: Growth, leaves: list[Any], structure: _tree.Structure
) -> Trace:
    """The caller holds `Locks.tracing`."""
    watcher, signature, results = Watcher(growth), Signature(structure), Results(None, [])
    collected, outer = session.Session(watcher.refresh, watcher.is_new), session.current.session
    modes = (_core.is_grad_enabled(), _core.get_autocast())
    rebindings: list[Rebinding] = []

    def run() -> list[tuple[Tensor, int | None]]:
        given = [
            signature.declare(leaf, *about) for leaf, about in zip(leaves, parameters.describe(structure), strict=True)
        ]
        args, kwargs = unflatten_call(structure, given)
        returned, results.structure = _tree.flatten(function(*args, **kwargs))
        _check_containers_unchanged(given, structure, (args, kwargs or None))
        tensors = _split_results(returned, results.leaves)
        changed, new_values = watcher.rebindings()
        rebindings.extend(changed)
        return [(tensor, None) for tensor in tensors] + new_values

    session.current.session = collected
    try:
        program, tensors = watcher.watch(leaves, lambda: _core.trace_function(run))
    finally:
        session.current.session = outer

    labels = {position: f"the argument {signature.names[at]}" for at, position in signature.tensors}
    supplied = {*labels, *collected.computed}
    places = watcher.locate(tensors, supplied.__contains__)
    for place in reversed(places):
        for path, position in zip(_tree.paths(place.structure, place.label), place.positions, strict=True):
            if position is not None and (position not in labels or path == place.label):
                labels[position] = path
    rebound = {id(rebinding.place) for rebinding in rebindings}
    moving = [place for place in places if id(place) in rebound]
    supplied.update(position for place in moving for position in place.positions if position is not None)
    return Trace(
        program,
        signature,
        results,
        hidden=[None if position in supplied else tensor for position, tensor in enumerate(tensors)],
        labels=[labels.get(position, "a tensor that the function closes over") for position in range(len(tensors))],
        function=function,
        modes=modes,
        computed=collected.computed,
        guards=collected.guards,
        callbacks=collected.callbacks,
        steady=[place for place in places if id(place) not in rebound],
        moving=moving,
        rebindings=rebindings,
    )


def _split_results(returned: list[Any], kinds: list[Any]) -> list[Tensor]:
    tensors = []
    for leaf in returned:
        if isinstance(leaf, Tensor):
            kinds.append("tensor")
            tensors.append(leaf)
        elif numbers.is_open(leaf):
            kinds.append("number")
            tensors.append(numbers.as_tensor(leaf))
        else:
            kinds.append((leaf,))
    return tensors


def _check_containers_unchanged(given: list[Any], structure: _tree.Structure, call: Any) -> None:
    leaves, now = _tree.flatten(call)
    if now != structure or not all(map(same_value, given, leaves)):
        raise ExecutionError(
            "jit: the function changed a list, dict or dataclass among its arguments, of which it has only a copy; "
            "return the new values, or change the tensors in place"
        )
