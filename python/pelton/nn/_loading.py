"""Loads a state dict into a module: all of it, or none."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pelton import _core
from pelton._core import Tensor
from pelton._messages import not_a_tensor, type_name
from pelton._state.modes import no_grad
from pelton.errors import DTypeError, InvalidValueError
from pelton.nn._parameter import Parameter

if TYPE_CHECKING:
    from pelton.nn._module import Module


EXTRA_STATE = "_extra_state"


class StateDictError(InvalidValueError, RuntimeError):
    """A state dict that does not fit the module. Code written for PyTorch catches it as a RuntimeError."""


class IncompatibleKeys(NamedTuple):
    """What `load_state_dict` did not find, and what it had no place for."""

    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not self.missing_keys and not self.unexpected_keys:
            return "<All keys matched successfully>"
        return f"IncompatibleKeys(missing_keys={self.missing_keys}, unexpected_keys={self.unexpected_keys})"


def load_state(module: "Module", state: Mapping[str, Any], strict: bool, assign: bool) -> IncompatibleKeys:
    if not isinstance(state, Mapping):
        raise DTypeError(f"load_state_dict: expected a mapping from names to tensors, not {type_name(state)}")
    given, state = state, _under_usual_keys(module, state)
    targets = module.state_dict(keep_vars=True)
    targets = {key: target for key, target in targets.items() if key.rpartition(".")[2] != EXTRA_STATE}
    takers = _extra_state_takers(module)
    known = targets | takers
    keys = IncompatibleKeys([key for key in known if key not in state], [key for key in state if key not in known])
    targets = {key: target for key, target in targets.items() if key in state}

    problems = [f"{key!r} {why}" for key, target in targets.items() if (why := _misfit(state[key], target, assign))]
    problems += _objections(module, given)
    if strict:
        for kind, names in zip(("missing", "unexpected"), keys, strict=True):
            if names:
                problems.append(f"{kind} keys (allowed with strict=False): {', '.join(map(repr, names))}")
    if problems:
        heading = f"load_state_dict: the state does not fit this {type(module).__name__}, so nothing was loaded:"
        raise StateDictError("\n  ".join([heading, *problems]))

    # Taken first, because the entries may be handles to the very tensors that are about to change.
    values = {key: Tensor(state[key]) for key in targets}
    # If one value fails, so does every copy, and each target keeps what it had.
    all_sound = _core.after(Tensor(0), list(values.values()))
    if assign:
        all_sound.item()
        _replace(module, targets, values)
    else:
        with no_grad():
            for key, target in targets.items():
                target.copy_(_core.after(values[key], [all_sound]))
    for key, taker in takers.items():
        if key in state:
            taker.set_extra_state(state[key])
    return keys


def _extra_state_takers(module: "Module") -> dict[str, "Module"]:
    """By key, the modules whose classes override `set_extra_state`."""
    return {
        f"{path}.{EXTRA_STATE}".removeprefix("."): member
        for path, member in module.named_modules(remove_duplicate=False)
        if sum("set_extra_state" in vars(cls) for cls in type(member).__mro__) > 1
    }


def _misfit(value: object, target: Tensor, assign: bool) -> str | None:
    if not isinstance(value, Tensor | np.ndarray):
        return f"must be a Tensor or a NumPy array, not {not_a_tensor(value)}"
    if value.shape != target.shape:
        return f"has shape {value.shape} in the state and {target.shape} in the module"
    if assign and target.requires_grad and not Tensor(value).dtype.is_floating_point:
        return f"needs gradients, so it cannot be assigned {value.dtype} values"
    return None


def _objections(module: "Module", state: Mapping[str, Any]) -> list[str]:
    return [
        f"{key!r} {why}"
        for path, member in module.named_modules(remove_duplicate=False)
        for name, _ in [*member._members("parameter"), *member._members("buffer")]
        if isinstance(value := state.get(key := f"{path}.{name}".removeprefix(".")), Tensor | np.ndarray)
        and (why := member._objection(name, value))
    ]


def _replace(module: "Module", targets: dict[str, Tensor], values: dict[str, Tensor]) -> None:
    # By identity, so that a tensor with two names stays one.
    replacements = {
        target: Parameter(values[key], target.requires_grad) if isinstance(target, Parameter) else values[key]
        for key, target in targets.items()
    }
    for owner in module.modules():
        for name, member in [*owner._members("parameter"), *owner._members("buffer")]:
            if member in replacements:
                setattr(owner, name, replacements[member])


def _under_usual_keys(module: "Module", state: Mapping[str, Any]) -> Mapping[str, Any]:
    """A synonym stays as it is, and so is unexpected, if the state has the usual key too."""
    usual = {
        f"{path}.{synonym}".removeprefix("."): key
        for path, member in module.named_modules(remove_duplicate=False)
        for synonym, own in member._key_synonyms().items()
        if (key := f"{path}.{own}".removeprefix(".")) not in state
    }
    return {usual.get(key, key): value for key, value in state.items()} if usual else state
