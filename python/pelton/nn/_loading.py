"""Loads a state dict into a module: all of it, or none."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pelton import _core
from pelton._core import Tensor
from pelton._messages import not_a_tensor, type_name
from pelton._state.modes import no_grad
from pelton.errors import DTypeError, InvalidValueError
from pelton.nn._hooks import state_hooks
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


def overrides(module: "Module", method: str) -> bool:
    return sum(method in vars(cls) for cls in module.__class__.__mro__) > 1


def own_tensors(module: "Module", prefix: str) -> dict[str, Tensor]:
    members = [*module._members("parameter"), *module._members("buffer")]
    return {prefix + name: tensor for name, tensor in members if name not in module._transient}


def load_state(module: "Module", given: Mapping[str, Any], strict: bool, assign: bool) -> IncompatibleKeys:
    if not isinstance(given, Mapping):
        raise DTypeError(f"load_state_dict: expected a mapping from names to tensors, not {type_name(given)}")
    tree = {f"{path}." if path else "": member for path, member in module.named_modules(remove_duplicate=False)}
    state, keys, problems = _under_usual_keys(tree, given), IncompatibleKeys([], []), list[str]()
    targets: dict[str, Tensor] = {}
    takers: dict[str, Module] = {}
    # The modules that load themselves, which may take any key of their own level.
    independent = {prefix for prefix, member in tree.items() if overrides(member, "_load_from_state_dict")}
    for prefix, member in tree.items():
        metadata = {"version": member._version, "assign_to_params_buffers": assign}
        member._load_from_state_dict(state, prefix, metadata, True, *keys, problems)
        if prefix not in independent:
            targets |= _fitting(member, state, prefix, assign, keys.missing_keys, problems)
        if overrides(member, "set_extra_state"):
            takers[prefix + EXTRA_STATE] = member
    known = {*takers, *(key for prefix, member in tree.items() for key in own_tensors(member, prefix))}
    keys.missing_keys.extend(key for key in takers if key not in state)
    keys.unexpected_keys.extend(key for key in state if key not in known and _level(key) not in independent)
    problems += _objections(tree, given)

    hooks = [(hook, member) for member in reversed(tree.values()) for hook in state_hooks(member, "load")]
    # A hook may excuse keys, and expects the tensors to be loaded.
    _check(module, problems, keys if strict and not hooks else None, "nothing was loaded")
    _store(module, targets, state, assign)
    for key, taker in takers.items():
        if key in state:
            taker.set_extra_state(state[key])
    for hook, member in hooks:
        hook(member, keys)
    _check(module, [], keys if strict else None, "only a part was loaded")
    return keys


def load_own_state(
    self: "Module",
    state_dict: dict[str, Any],
    prefix: str,
    local_metadata: dict[str, Any],
    strict: bool,
    missing_keys: list[str],
    unexpected_keys: list[str],
    error_msgs: list[str],
) -> None:
    """`Module._load_from_state_dict`. It stores tensors at once only for an override, which may go on to use them."""
    for hook in state_hooks(self, "load_pre"):
        hook(self, state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
    if overrides(self, "_load_from_state_dict"):
        assign = local_metadata.get("assign_to_params_buffers", False)
        _store(self, _fitting(self, state_dict, prefix, assign, missing_keys, error_msgs), state_dict, assign)
        known = {*own_tensors(self, prefix), prefix + EXTRA_STATE}
        unexpected_keys.extend(key for key in state_dict if _level(key) == prefix and key not in known)


def _level(key: object) -> str:
    """The prefix of the module that a key is for."""
    return "".join(str(key).rpartition(".")[:2])


def _fitting(
    module: "Module", state: Mapping[str, Any], prefix: str, assign: bool, missing: list[str], problems: list[str]
) -> dict[str, Tensor]:
    """The module's own tensors that the state has good values for. The others are added to the lists."""
    targets = {}
    for key, target in own_tensors(module, prefix).items():
        if key not in state:
            # Older published weights lack this count, and PyTorch then keeps the module's.
            missing += [key] * (key != f"{prefix}num_batches_tracked")
        elif why := _misfit(state[key], target, assign):
            problems.append(f"{key!r} {why}")
        else:
            targets[key] = target
    return targets


def _check(module: "Module", problems: list[str], keys: IncompatibleKeys | None, outcome: str) -> None:
    for kind, names in zip(("missing", "unexpected"), keys or (), strict=False):
        if names:
            problems.append(f"{kind} keys (allowed with strict=False): {', '.join(map(repr, names))}")
    if problems:
        heading = f"load_state_dict: the state does not fit this {type(module).__name__}, so {outcome}:"
        raise StateDictError("\n  ".join([heading, *problems]))


def _store(module: "Module", targets: dict[str, Tensor], state: Mapping[str, Any], assign: bool) -> None:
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


def _misfit(value: object, target: Tensor, assign: bool) -> str | None:
    if not isinstance(value, Tensor | np.ndarray):
        return f"must be a Tensor or a NumPy array, not {not_a_tensor(value)}"
    if value.shape != target.shape:
        return f"has shape {value.shape} in the state and {target.shape} in the module"
    if assign and target.requires_grad and not Tensor(value).dtype.is_floating_point:
        return f"needs gradients, so it cannot be assigned {value.dtype} values"
    return None


def _objections(tree: dict[str, "Module"], state: Mapping[str, Any]) -> list[str]:
    return [
        f"{key!r} {why}"
        for prefix, member in tree.items()
        for key in own_tensors(member, prefix)
        if isinstance(value := state.get(key), Tensor | np.ndarray)
        and (why := member._objection(key.removeprefix(prefix), value))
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


def _under_usual_keys(tree: dict[str, "Module"], state: Mapping[str, Any]) -> dict[str, Any]:
    """A synonym stays as it is, and so is unexpected, if the state has the usual key too."""
    usual = {
        prefix + synonym: prefix + own
        for prefix, member in tree.items()
        for synonym, own in member._key_synonyms().items()
        if prefix + own not in state
    }
    return {usual.get(key, key): value for key, value in state.items()}
