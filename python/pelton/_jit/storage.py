"""An executable as a dict that `pelton.save` could write, which is the form that its files and pickles hold.

The dict has the program's bytes, the values of its state, and how calls relate to them. It needs no code.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from pelton import _core
from pelton._core import DType, Tensor
from pelton._io import serialization
from pelton._jit.arguments import Signature
from pelton._jit.places import Place, Rebinding
from pelton._jit.trace import Results, Trace
from pelton._jit.values import TENSOR
from pelton._messages import type_name
from pelton._utils import pytree
from pelton.errors import DTypeError, InvalidValueError, UnsupportedError


def describe(trace: Trace, leading: int) -> dict[str, Any]:
    """Makes the dict. The first `leading` arguments belong to the executable, and not to its callers."""
    for rebinding in trace.rebindings:
        if rebinding.appends or any(map(callable, rebinding.kept)):
            raise UnsupportedError(
                f"save: each call changes Python values in {rebinding.place.label}, but a file holds no code; "
                "keep that state in a tensor"
            )
    if trace.program.has_collectives:
        raise UnsupportedError("save: an executable with collectives cannot be saved; save its model's state_dict")
    if trace.callbacks:
        raise UnsupportedError("save: an executable with a host callback cannot be saved, since a file holds no code")
    tensors = trace.state("save")
    program, moving = trace.program, set(map(id, trace.moving))
    carried = {position for place in trace.moving for position in place.positions}
    return {
        "program": np.frombuffer(program.to_bytes(), np.uint8),
        "labels": trace.labels,
        "state": [None if at in carried else tensor for at, tensor in enumerate(tensors)],
        "grads": {at: x.grad for at, x in enumerate(tensors) if x is not None and program.reads_grad[at]},
        "arguments": _describe_arguments(trace.signature, leading),
        "results": {
            "nesting": _template(trace.results.structure),
            "leaves": [
                leaf if isinstance(leaf, str) else _constant(leaf[0], "a result") for leaf in trace.results.leaves
            ],
        },
        "attributes": [_describe_attribute(one, id(one.place) in moving) for one in trace.rebindings],
    }


def load(path: str) -> Trace:
    contents = serialization.unflatten(_core.SafetensorsReader(path, is_executable=True))
    try:
        return assemble(**contents)
    except InvalidValueError:
        raise
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise InvalidValueError(f"its description of the call is malformed: {error}") from None


def _template(structure: pytree.Structure) -> Any:
    return pytree.unflatten(pytree.plain(structure), iter(lambda: 0, None))


def _constant(value: Any, what: str) -> dict[str, Any]:
    if isinstance(value, DType):
        return {"dtype": value.name}
    if type(value) not in (bool, int, float, str):
        raise DTypeError(
            f"save: {what} is a {type_name(value)}, but a file holds only tensors, numbers, strings and dtypes; "
            "let the function close over such objects"
        )
    return {"value": value}


def _value(constant: dict[str, Any]) -> Any:
    return _core.DTYPES[constant["dtype"]] if "dtype" in constant else constant["value"]


def _describe_arguments(signature: Signature, leading: int) -> dict[str, Any]:
    names, (args, kwargs) = signature.names, _template(signature.structure)
    leaves: dict[int, Any] = {at: {"position": position} for at, position in signature.tensors}
    leaves |= {at: {"size": symbol} for at, symbol in signature.integers}
    leaves |= {at: _constant(value, f"the argument {names[at]}") for at, value in signature.frozen if at >= leading}
    return {
        "nesting": (args[leading:], kwargs),
        "leaves": [leaves[at] | {"name": names[at]} for at in range(leading, len(names))],
    }


def _describe_attribute(rebinding: Rebinding, is_read: bool) -> dict[str, Any]:
    """Describes an attribute that each call rebinds, as a flat list with 0 in place of each value that is no tensor."""
    place = rebinding.place
    values = [leaf if isinstance(leaf, Tensor) else 0 for leaf in place.flatten()[0]] if is_read else []
    return {"values": values, "positions": place.positions if is_read else (), "kept": rebinding.kept}


def assemble(
    program: Any,
    labels: list[str],
    state: list[Any],
    grads: dict[int, Tensor],
    arguments: Any,
    results: Any,
    attributes: Any,
) -> Trace:
    """Makes a trace of the dict's items, and checks that they agree with the program, as a damaged file's may not."""
    core = _core.Executable.from_bytes(program.tobytes())
    for position, grad in grads.items():
        state[position].grad = grad
    trace = Trace(core, _signature(**arguments), _results(**results), state, labels)
    for attribute in attributes:
        _add_attribute(trace, **attribute)
    supplied = [position for _, position in trace.signature.tensors]
    supplied += {position for place in trace.moving for position in place.positions if position is not None}
    supplied += [position for position, tensor in enumerate(state) if isinstance(tensor, Tensor)]
    _expect(all(type(position) is int for position in supplied), "inputs")
    _expect(sorted(supplied) == [*range(len(core.reads_grad))] and len(state) == len(labels) == len(supplied), "inputs")
    _expect(trace.results.count + sum(one.kept.count(None) for one in trace.rebindings) == core.result_count, "results")
    return trace


def _signature(nesting: Any, leaves: Sequence[Any]) -> Signature:
    signature = Signature(_structure(nesting, leaves), [str(leaf["name"]) for leaf in leaves])
    for at, leaf in enumerate(leaves):
        if "position" in leaf:
            signature.tensors.append((at, leaf["position"]))
        elif "size" in leaf:
            signature.integers.append((at, str(leaf["size"])))
        else:
            signature.frozen.append((at, _value(leaf)))
    return signature


def _results(nesting: Any, leaves: Sequence[Any]) -> Results:
    kinds = [leaf if leaf in ("tensor", "number") else (_value(leaf),) for leaf in leaves]
    return Results(_structure(nesting, leaves), kinds)


def _structure(nesting: Any, leaves: Sequence[Any]) -> pytree.Structure:
    places, structure = pytree.flatten(nesting)
    _expect(len(places) == len(leaves), "nesting")
    return structure


def _add_attribute(
    trace: Trace, values: list[Any], positions: Sequence[int | None], kept: Sequence[int | None]
) -> None:
    _expect(all(at is None or at in range(len(values)) for at in kept), "attributes")
    marks = tuple(TENSOR if isinstance(value, Tensor) else value for value in values)
    place = Place(SimpleNamespace(state=values), "state", False, _structure(values, positions), marks, tuple(positions))
    trace.rebindings.append(Rebinding(place, pytree.flatten([0] * len(kept))[1], tuple(kept), False))
    if values:
        trace.moving.append(place)


def _expect(holds: bool, part: str) -> None:
    if not holds:
        raise InvalidValueError(f"its description of the call does not match the program's {part}")
