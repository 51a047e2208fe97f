"""What all optimizers share: parameter groups, the state of each parameter, and `state_dict`."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from typing import Any, TypeAlias

from pelton import _core
from pelton._array.creation import asarray
from pelton._core import Device, DType, Tensor
from pelton._messages import not_a_tensor, type_name
from pelton._state.devices import CPU
from pelton._tensor_methods.gradients import clear_gradients
from pelton._utils.pytree import map_leaves
from pelton.errors import DTypeError, InvalidValueError, UnsupportedError
from pelton.optim._hooks import Hookable

Group: TypeAlias = dict[str, Any]
Params: TypeAlias = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Group]

_UNORDERED = "the order of a set changes from run to run; give the parameters in a list"


class _Required:
    def __repr__(self) -> str:
        return "<required parameter>"

    def __reduce__(self) -> str:
        return "required"


# The default of a setting that each group must give.
required = _Required()


class _ParameterState(dict[str, Any]):
    """Tensors that are put here keep their old values when an in-place update fails."""

    def __setitem__(self, key: str, value: Any) -> None:
        if isinstance(value, Tensor):
            _core.mark_state(value)
        super().__setitem__(key, value)


class Optimizer(Hookable):
    """The base of all optimizers. A subclass passes its default settings to `__init__`, and defines `step`.

    `params` holds tensors, `(name, tensor)` pairs, or groups: dicts with `"params"` and settings of their own.
    `param_groups` may be changed between steps, and `state` maps each parameter to a dict.
    """

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        self.defaults = defaults
        self.state: dict[Tensor, dict[str, Any]] = defaultdict(_ParameterState)
        self.param_groups: list[Group] = []
        if isinstance(params, Tensor):
            raise DTypeError(f"{self._name}: params must be an iterable of tensors or dicts; write [tensor] for one")
        if isinstance(params, set):
            warnings.warn(f"{self._name}: {_UNORDERED}", FutureWarning, stacklevel=3)
            params = list(params)
        items = self._in_order(params)
        if not items:
            raise InvalidValueError(f"{self._name}: got an empty parameter list")
        for group in items if isinstance(items[0], dict) else [{"params": items}]:
            self.add_param_group(group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters that have a gradient. `closure` is called first, and its result is returned."""
        raise UnsupportedError(f"{self._name} does not define step")

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients of all parameters, or sets them to zero."""
        clear_gradients(_parameters(self.param_groups), set_to_none)

    def add_param_group(self, param_group: Group) -> None:
        """Adds a dict of `"params"` and of the settings in which they differ from the defaults."""
        if not isinstance(param_group, dict):
            raise DTypeError(f"{self._name}: a parameter group must be a dict, not {type_name(param_group)}")
        if "params" not in param_group:
            raise InvalidValueError(f"{self._name}: a parameter group needs 'params', but has only {[*param_group]}")
        names = self._names_by_parameter(param_group["params"])
        if any(param in names for group in self.param_groups for param in group["params"]):
            raise InvalidValueError(f"{self._name}: some parameters appear in more than one parameter group")
        named = {name is not None for name in names.values()}
        named.update("param_names" in group for group in self.param_groups if group["params"])
        if len(named) > 1:
            raise InvalidValueError(f"{self._name}: give names to all parameters or to none")
        group = {**self.defaults, **param_group, "params": list(names)}
        if missing := [key for key, value in group.items() if value is required]:
            raise InvalidValueError(f"{self._name}: a parameter group lacks the required settings {missing}")
        self._check_settings(group)

        param_group["params"] = list(names)
        if named == {True}:
            param_group["param_names"] = list(names.values())
        for key, default in self.defaults.items():
            param_group.setdefault(key, default)
        for param in names:
            _core.mark_state(param)
        self.param_groups.append(param_group)

    def state_dict(self) -> dict[str, Any]:
        """The `state` and `param_groups`, with a number in place of each parameter. Its tensors are the live ones."""
        self._notify_hooks("before saving")
        numbers = {param: number for number, param in enumerate(_parameters(self.param_groups))}
        state = {numbers.get(key, key): _shallow_copy(state) for key, state in self.state.items()}
        groups = [group | {"params": [numbers[param] for param in group["params"]]} for group in self.param_groups]
        return self._through_hooks("after saving", {"state": state, "param_groups": groups})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes a copy of the settings and the state, on the parameters' devices and in the dtypes that they need.

        An error changes nothing.
        """
        state_dict = self._through_hooks("before loading", dict(state_dict))
        if not {"state", "param_groups"} <= state_dict.keys():
            raise InvalidValueError(
                f"{self._name}: a state_dict needs 'state' and 'param_groups', but this one has {[*state_dict][:8]}"
            )
        saved_groups = state_dict["param_groups"]
        for saved in saved_groups:
            self._check_saved_settings(saved)
        saved_sizes, sizes = ([len(group["params"]) for group in each] for each in (saved_groups, self.param_groups))
        if saved_sizes != sizes:
            raise InvalidValueError(
                f"{self._name}: the state_dict has groups of {saved_sizes} parameters, but this optimizer has {sizes}"
            )
        groups = [
            group | _copy_tensors(dict(saved), None, CPU) | {"params": group["params"]}
            for group, saved in zip(self.param_groups, saved_groups, strict=True)
        ]
        members = [(group, param) for group in groups for param in group["params"]]
        params = dict(zip(_parameters(saved_groups), members, strict=True))
        state: dict[Any, Any] = defaultdict(_ParameterState)
        for number, saved in state_dict["state"].items():
            if number not in params:
                state[number] = deepcopy(saved)
                continue
            group, param = params[number]
            for key, value in saved.items():
                state[param][key] = _copy_tensors(
                    value, None if key == "step" else self._state_dtype(param), param.device
                )
            self._adopt_state(number, group, param, state[param])
        self.__setstate__({"state": state, "param_groups": groups})
        self._notify_hooks("after loading")

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        for param in _parameters(self.param_groups):
            _core.mark_state(param)

    def __repr__(self) -> str:
        lines = [f"{self._name} ("]
        for number, group in enumerate(self.param_groups):
            lines.append(f"Parameter Group {number}")
            lines += [f"    {key}: {group[key]}" for key in sorted(group) if key != "params"]
        return "\n".join([*lines, ")"])

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _check_settings(self, group: Group) -> None:
        """Raises if a group that is being added has a bad setting."""

    def _check_saved_settings(self, group: Group) -> None:
        """Raises if a group that is being loaded lacks a setting."""

    def _state_dtype(self, param: Tensor) -> DType:
        """The dtype that a parameter's loaded state gets."""
        return param.dtype

    def _adopt_state(self, number: int, group: Group, param: Tensor, state: dict[str, Any]) -> None:
        """Brings the loaded state of one parameter into the form that `step` needs, or raises."""

    def _in_order(self, params: Iterable[Any]) -> list[Any]:
        if isinstance(params, set | frozenset):
            raise DTypeError(f"{self._name}: {_UNORDERED}")
        if not isinstance(params, Iterable):
            raise DTypeError(f"{self._name}: cannot iterate over {type_name(params)}; pass model.parameters()")
        return list(params)

    def _names_by_parameter(self, params: Any) -> dict[Tensor, str | None]:
        """A parameter that is listed twice counts once, so that tied weights get one update."""
        names: dict[Tensor, str | None] = {}
        for item in [params] if isinstance(params, Tensor) else self._in_order(params):
            name, param = item if isinstance(item, tuple) and len(item) == 2 else (None, item)
            if not isinstance(param, Tensor):
                raise DTypeError(f"{self._name}: can only optimize tensors, not {not_a_tensor(param)}")
            if not param.is_leaf:
                raise InvalidValueError(
                    f"{self._name}: cannot optimize a non-leaf tensor, which other tensors have produced; "
                    "make a leaf of it with .detach().requires_grad_()"
                )
            if param in names:
                warnings.warn(f"{self._name}: a group has duplicate parameters; each gets one update", stacklevel=2)
            names.setdefault(param, name)
        return names


def _parameters(groups: list[Group]) -> list[Any]:
    return [param for group in groups for param in group["params"]]


def _shallow_copy(state: Any) -> Any:
    return dict(state) if isinstance(state, dict) else state


def _copy_tensors(tree: Any, float_dtype: DType | None, device: Device) -> Any:
    def copy(leaf: Any) -> Any:
        if not hasattr(leaf, "__dlpack__") and not isinstance(leaf, Tensor):
            return deepcopy(leaf)
        tensor = asarray(leaf.detach() if hasattr(leaf, "detach") else leaf)
        if float_dtype is not None and tensor.dtype.is_floating_point:
            tensor = _core.astype(tensor, float_dtype)
        return _core.copy(tensor).to_device(device)

    return map_leaves(copy, tree)
