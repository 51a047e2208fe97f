# mypy: disable-error-code="misc"
"""The methods that save and load a module's tensors, and their hooks."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from pelton.errors import UnsupportedError
from pelton.nn._hooks import ModuleHook, Stage, state_hooks
from pelton.nn._loading import EXTRA_STATE, IncompatibleKeys, load_own_state, load_state, overrides, own_tensors
from pelton.nn._parameter import is_lazy

if TYPE_CHECKING:
    from pelton.nn._module import Module


class StateMethods:
    _version = 1

    def state_dict(
        self: "Module", *, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """The parameters and persistent buffers by dotted path, as `.data` handles unless `keep_vars` is set.

        The entries follow later training. `copy.deepcopy` of the result keeps the present values.
        """
        state = {} if destination is None else destination
        for hook in state_hooks(self, "save_pre"):
            hook(self, prefix, keep_vars)
        self._save_to_state_dict(state, prefix, keep_vars)
        for name, child in self._members("module"):
            child.state_dict(destination=state, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
        for hook in state_hooks(self, "save"):
            if (replacement := hook(self, state, prefix, {"version": self._version})) is not None:
                state = replacement
        return state

    def _save_to_state_dict(self: "Module", destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for key, tensor in own_tensors(self, prefix).items():
            destination[key] = tensor if keep_vars or is_lazy(tensor) else tensor.data
        if overrides(self, "get_extra_state"):
            destination[prefix + EXTRA_STATE] = self.get_extra_state()

    def load_state_dict(
        self: "Module", state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Copies tensors or NumPy arrays into the parameters and buffers. If one does not fit, nothing changes.

        With `assign`, new parameters take the place of the old, with the dtypes of the state.
        """
        return load_state(self, state_dict, strict, assign)

    _load_from_state_dict = load_own_state

    def get_extra_state(self) -> Any:
        """A subclass that defines this has its result in the state dict, as "_extra_state"."""
        raise UnsupportedError(f"{type(self).__name__} defines no get_extra_state")

    def set_extra_state(self, state: Any) -> None:
        """Takes what `get_extra_state` gave. `load_state_dict` calls it once the tensors are loaded."""
        raise UnsupportedError(f"{type(self).__name__} defines no set_extra_state")

    def _add_state_hook(self, stage: Stage, hook: Callable[..., Any]) -> ModuleHook:
        return ModuleHook(vars(self).setdefault("_state_hooks", []), stage, hook, False)

    def register_state_dict_pre_hook(self, hook: Callable[..., Any]) -> ModuleHook:
        """Calls `hook(module, prefix, keep_vars)` before the module adds its entries to a state dict."""
        return self._add_state_hook("save_pre", hook)

    def register_state_dict_post_hook(self, hook: Callable[..., Any]) -> ModuleHook:
        """Calls `hook(module, state_dict, prefix, local_metadata)` after that. It may change the entries."""
        return self._add_state_hook("save", hook)

    _register_state_dict_hook = register_state_dict_post_hook

    def register_load_state_dict_pre_hook(self, hook: Callable[..., Any]) -> ModuleHook:
        """Lets `hook` change the entries before they are loaded.

        It gets `(module, state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)`.
        """
        return self._add_state_hook("load_pre", hook)

    def _register_load_state_dict_pre_hook(self, hook: Callable[..., Any], with_module: bool = False) -> ModuleHook:
        return self._add_state_hook("load_pre", hook if with_module else _WithoutModule(hook))

    def register_load_state_dict_post_hook(self, hook: Callable[..., Any]) -> ModuleHook:
        """Calls `hook(module, incompatible_keys)` after loading. It may remove keys from those lists."""
        return self._add_state_hook("load", hook)


class _WithoutModule:
    """Unlike a closure, it lets a copy of a module have the copy's own method as its hook."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        self._hook = hook

    def __call__(self, module: "Module", *args: Any) -> Any:
        return self._hook(*args)
