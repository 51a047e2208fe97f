"""The base of all layers and models."""

import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MethodType
from typing import Any, Self

from pelton import _core
from pelton._core import DType, Tensor
from pelton._messages import not_a_tensor, type_name
from pelton._tensor_methods.gradients import clear_gradients
from pelton.errors import DTypeError, ExecutionError, InvalidValueError, UnsupportedError
from pelton.nn._above import from_above
from pelton.nn._adapters import Matrix
from pelton.nn._conversions import ConversionMethods
from pelton.nn._hooks import ModuleHook, call_with_hooks
from pelton.nn._members import Members, Role
from pelton.nn._parameter import Buffer, Parameter
from pelton.nn._state import StateMethods


class MissingMemberError(InvalidValueError, AttributeError):
    """A dotted path that leads to no member of a module."""


class Module(ConversionMethods, StateMethods):
    """A layer or a model. A subclass assigns its parameters and submodules in `__init__`, and defines `forward`.

    Members are ordinary attributes, so reading one costs nothing extra. `_roles` only records which they are.
    """

    training: bool
    _roles: dict[str, Role]
    _transient: set[str]
    _hooks: list[ModuleHook]
    _state_hooks: Sequence[ModuleHook] = ()
    # Empty if the module follows its caller's autocast.
    _autocast: tuple[()] | tuple[DType | None]
    # For each weight that has an adapter, the factor on its update. The dict is replaced, and never changed.
    _lora_scales: Mapping[str, float] = {}

    def __init__(self) -> None:
        for name, value in {"_roles": {}, "_transient": set(), "_hooks": [], "_autocast": (), "training": True}.items():
            object.__setattr__(self, name, value)

    def _forward_missing(self, *args: Any, **kwargs: Any) -> Any:
        """What the module computes. A subclass defines it; call the module itself, which also runs its hooks."""
        raise UnsupportedError(f"{type(self).__name__} cannot be called, because it defines no forward method")

    forward: Callable[..., Any] = _forward_missing

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._hooks or self._autocast:
            return call_with_hooks(self, args, kwargs)
        return self.forward(*args, **kwargs)

    def _names_of_inputs(self) -> list[str]:
        """What `jit` is to call the positional arguments that `forward` takes as `*args`."""
        return []

    def _key_synonyms(self) -> dict[str, str]:
        """Other keys under which a state dict may hold this module's own tensors, each with the usual key."""
        return {}

    def _objection(self, name: str, value: Any) -> str | None:
        """Why a state dict's value is not to be loaded into this module's own tensor, even if it has its shape."""
        return None

    def _matrices(self) -> list[Matrix]:
        """This module's own weights to which its `forward` would apply an adapter."""
        return []

    def _make_room_for_adapters(self, names: list[str], rank: int) -> None:
        """Called before these weights get their adapters."""

    # Members.

    def __setattr__(self, name: str, value: Any) -> None:
        role = getattr(self, "_roles", {}).get(name)
        if isinstance(value, Parameter):
            self._set_member(name, value, "parameter")
        elif isinstance(value, Module) and role != "parameter":
            self._set_member(name, value, "module")
        elif isinstance(value, Buffer) and role in (None, "buffer"):
            self._set_member(name, value, "buffer")
            (self._transient.discard if value.persistent else self._transient.add)(name)
        elif role is not None:
            self._set_member(name, value, role)
        else:
            object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        self._roles.pop(name, None)
        self._transient.discard(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The copies keep a shallow copy of the module from registering members in the original.
        vars(self).update(state, _roles=dict(state["_roles"]), _transient=set(state["_transient"]))
        for _, buffer in self._members("buffer"):
            _core.mark_state(buffer)

    def _set_member(self, name: str, value: object, role: Role) -> None:
        owner = type(self).__name__
        if not hasattr(self, "_roles"):
            raise ExecutionError(f"{owner}: call super().__init__() before assigning the {role} {name!r}")
        kind = {"parameter": Parameter, "buffer": Tensor, "module": Module}[role]
        if value is not None and not isinstance(value, kind):
            raise DTypeError(f"{owner}.{name} is a {role}: assign a {kind.__name__} or None, not {not_a_tensor(value)}")
        self._put_member(name, value, role)

    def _put_member(self, name: str, value: object, role: Role) -> None:
        object.__setattr__(self, name, value)
        self._roles[name] = role
        if role != "buffer":
            self._transient.discard(name)
        elif isinstance(value, Tensor):
            _core.mark_state(value)

    def _register(self, name: str, value: object, role: Role) -> None:
        owner = type(self).__name__
        if not isinstance(name, str):
            raise DTypeError(f"{owner}: the name of a {role} must be a string, not {type_name(name)}")
        if not name or "." in name:
            raise InvalidValueError(f"{owner}: the name of a {role} cannot be empty or contain a dot, as {name!r} does")
        if hasattr(self, name) and self._roles.get(name) != role:
            raise InvalidValueError(f"{owner} already has an attribute {name!r}: give the {role} another name")
        self._set_member(name, value, role)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Adds a parameter, or with None reserves its name."""
        self._register(name, param, "parameter")

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Adds state that is not learned. Only a persistent buffer is in the state dict."""
        self._register(name, tensor, "buffer")
        (self._transient.discard if persistent else self._transient.add)(name)

    def add_module(self, name: str, module: "Module | None") -> None:
        """Adds a child under `name`."""
        self._register(name, module, "module")

    register_module = add_module

    _parameters = property(lambda self: Members(self, "parameter"))
    _buffers = property(lambda self: Members(self, "buffer"))
    _modules = property(lambda self: Members(self, "module"))

    def _slots(self, role: Role) -> dict[str, Any]:
        return {name: getattr(self, name) for name, its_role in self._roles.items() if its_role == role}

    def _members(self, role: Role) -> list[tuple[str, Any]]:
        return [(name, member) for name, member in self._slots(role).items() if member is not None]

    def _member_at(self, path: str, role: Role) -> Any:
        member, rest = self, path
        while True:
            # The names of an imported model's weights may have dots of their own.
            name, dot, rest = (rest, "", "") if rest in member._roles else rest.partition(".")
            expected = "module" if dot else role
            if member._roles.get(name) != expected or getattr(member, name) is None:
                raise MissingMemberError(f"no {role} at {path!r}: {type(member).__name__} has no {expected} {name!r}")
            member = getattr(member, name)
            if not dot:
                return member

    def get_submodule(self, target: str) -> "Module":
        """The module at a dotted path such as "blocks.0.attention"."""
        module: Module = self._member_at(target, "module") if target else self
        return module

    def set_submodule(self, target: str, module: "Module", strict: bool = False) -> None:
        """Puts a module at a dotted path. With `strict`, there must be one there already."""
        path, _, name = target.rpartition(".")
        if strict:
            self._member_at(target, "module")
        self.get_submodule(path).add_module(name, module)

    def get_parameter(self, target: str) -> Parameter:
        """The parameter at a dotted path."""
        parameter: Parameter = self._member_at(target, "parameter")
        return parameter

    def get_buffer(self, target: str) -> Tensor:
        """The buffer at a dotted path."""
        buffer: Tensor = self._member_at(target, "buffer")
        return buffer

    # Walking the tree.

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        """The modules directly in this one, each once."""
        seen = set()
        for name, child in self._members("module"):
            if id(child) not in seen:
                seen.add(id(child))
                yield name, child

    def named_modules(
        self, memo: set["Module"] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, "Module"]]:
        """This module and all below it, except those in `memo`, with their dotted paths."""
        memo = set() if memo is None else memo
        if self in memo:
            return
        if remove_duplicate:
            memo.add(self)
        yield prefix, self
        for name, child in self._members("module"):
            yield from child.named_modules(memo, _join(prefix, name), remove_duplicate)

    def _named_tensors(self, role: Role, prefix: str, recurse: bool, once: bool) -> Iterator[tuple[str, Any]]:
        seen = set()
        for path, module in self.named_modules(None, prefix, once) if recurse else [(prefix, self)]:
            for name, tensor in module._members(role):
                if not once or id(tensor) not in seen:
                    seen.add(id(tensor))
                    yield _join(path, name), tensor

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """The parameters with their dotted paths. A shared one comes once, under its first name."""
        return self._named_tensors("parameter", prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """The buffers with their dotted paths. A shared one comes once, under its first name."""
        return self._named_tensors("buffer", prefix, recurse, remove_duplicate)

    def children(self) -> Iterator["Module"]:
        """`named_children` without the names."""
        return (child for _, child in self.named_children())

    def modules(self, remove_duplicate: bool = True) -> Iterator["Module"]:
        """`named_modules` without the names."""
        return (module for _, module in self.named_modules(remove_duplicate=remove_duplicate))

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """`named_parameters` without the names."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """`named_buffers` without the names."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def apply(self, fn: Callable[["Module"], object]) -> Self:
        """Calls `fn` on every module in the tree, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    # Modes.

    def train(self, mode: bool = True) -> Self:
        """Sets `training` in the whole tree. Dropout and batch norm depend on it."""
        if not isinstance(mode, bool):
            raise InvalidValueError(f"train: the mode must be True or False, not {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """The same as `train(False)`."""
        return self.train(False)

    def autocast(self, dtype: DType | None = _core.DTYPES["bfloat16"], *, enabled: bool = True) -> Self:
        """Makes `forward` run under `pelton.autocast(dtype, enabled=enabled)`, whatever the caller's mode.

        The weights stay float32. Results of type `dtype` go back to a caller in another mode as float32, and
        likewise the arguments that come from the caller's autocast. `autocast(None)` follows the caller again.
        """
        if dtype is not None:
            _core.set_autocast(_core.set_autocast(dtype))  # Refuses a bad dtype now, not at the first call.
        self._autocast = (None,) if not enabled else () if dtype is None else (dtype,)
        return self

    def compile(self, **options: Any) -> None:
        """Puts `forward` through `pelton.torch.compile`, in place."""
        compiled = from_above("compile")(**options)
        # As a method, it follows a copy of the module.
        self.forward = (
            compiled(self.forward) if "forward" in vars(self) else MethodType(compiled(type(self).forward), self)
        )

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freezes or thaws all parameters."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients of all parameters, or sets them to zero."""
        clear_gradients(self.parameters(), set_to_none)

    # Hooks.

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> ModuleHook:
        """Calls `hook(module, args[, kwargs])` before `forward`. It may return new args, or (args, kwargs)."""
        return ModuleHook(self._hooks, "forward_pre", hook, prepend, with_kwargs)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False, always_call: bool = False
    ) -> ModuleHook:
        """Calls `hook(module, args[, kwargs], output)` after `forward`. It may return a new output.

        With `always_call` it also runs when `forward` or another hook raises.
        """
        return ModuleHook(self._hooks, "forward", hook, prepend, with_kwargs, always_call)

    def register_full_backward_pre_hook(self, hook: Callable[..., Any], prepend: bool = False) -> ModuleHook:
        """Calls `hook(module, grad_output)` before the module's backward pass. It may return a new grad_output."""
        return ModuleHook(self._hooks, "backward_pre", hook, prepend)

    def register_full_backward_hook(self, hook: Callable[..., Any], prepend: bool = False) -> ModuleHook:
        """Calls `hook(module, grad_input, grad_output)` after the backward pass. It may return a new grad_input."""
        return ModuleHook(self._hooks, "backward", hook, prepend)

    def register_backward_hook(self, hook: Callable[..., Any]) -> ModuleHook:
        """The old name, which here registers a full backward hook."""
        message = "register_backward_hook: grad_input will be that of the module's arguments, not of its last operation"
        warnings.warn(message, FutureWarning, stacklevel=2)
        return self.register_full_backward_hook(hook)

    # Printing.

    def _get_name(self) -> str:
        return type(self).__name__

    def extra_repr(self) -> str:
        """The settings to show in the module's repr."""
        return ""

    def _settings(self, *names: str) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def _changed(self, **defaults: object) -> str:
        """The settings that differ from their defaults, to be appended to others."""
        return "".join(f", {self._settings(name)}" for name, usual in defaults.items() if getattr(self, name) != usual)

    def _child_reprs(self) -> list[str]:
        return [f"({name}): {child!r}" for name, child in self._slots("module").items()]

    def __repr__(self) -> str:
        settings, children = self.extra_repr(), self._child_reprs()
        if not children and "\n" not in settings:
            return f"{self._get_name()}({settings})"
        body = "\n".join([settings, *children] if settings else children)
        return f"{self._get_name()}(\n{textwrap.indent(body, '  ')}\n)"


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name
