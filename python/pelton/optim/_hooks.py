"""Functions that an optimizer calls before and after its step, `state_dict` and `load_state_dict`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, TypeAlias

from pelton._messages import type_name
from pelton.errors import DTypeError, ExecutionError

_Function: TypeAlias = Callable[..., Any]


class OptimizerHook:
    """A registered hook. `remove` takes it off, as does the end of a `with` block."""

    def __init__(self, hooks: list["OptimizerHook"], stage: str, function: _Function, prepend: bool = False) -> None:
        if not callable(function):
            raise DTypeError(f"an optimizer's hook must be callable, not {type_name(function)}")
        self._hooks, self._stage, self._function = hooks, stage, function
        hooks.insert(0 if prepend else len(hooks), self)

    def remove(self) -> None:
        """Takes the hook off, if it is still there."""
        self._hooks[:] = [hook for hook in self._hooks if hook is not self]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class Hookable:
    """The part of `Optimizer` that keeps the hooks. They are neither copied nor pickled."""

    # A compiled function notices a change of an attribute, which it would not for one of Pelton's globals.
    _hooks_of_all: ClassVar[list[OptimizerHook]] = []
    _own_hooks: Sequence[OptimizerHook] = ()
    # The class whose `step` a call reaches first. That one runs the hooks, and not those that it calls by `super()`.
    _outermost_step: ClassVar[type]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        owner = next(base for base in cls.__mro__ if "step" in vars(base))
        if owner is cls or not issubclass(owner, Hookable):
            cls.step = _with_hooks(owner.step, cls)  # type: ignore[attr-defined]
            owner = cls
        cls._outermost_step = owner

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_own_hooks"}

    def register_step_pre_hook(self, hook: _Function) -> OptimizerHook:
        """Calls `hook(optimizer, args, kwargs)` before each step. It may return new `(args, kwargs)`."""
        return self._add_hook("before step", hook)

    def register_step_post_hook(self, hook: _Function) -> OptimizerHook:
        """Calls `hook(optimizer, args, kwargs)` after each step."""
        return self._add_hook("after step", hook)

    def register_state_dict_pre_hook(self, hook: _Function, prepend: bool = False) -> OptimizerHook:
        """Calls `hook(optimizer)` before `state_dict`."""
        return self._add_hook("before saving", hook, prepend)

    def register_state_dict_post_hook(self, hook: _Function, prepend: bool = False) -> OptimizerHook:
        """Calls `hook(optimizer, state_dict)` on the result of `state_dict`. It may change that, or return another."""
        return self._add_hook("after saving", hook, prepend)

    def register_load_state_dict_pre_hook(self, hook: _Function, prepend: bool = False) -> OptimizerHook:
        """Calls `hook(optimizer, state_dict)` on a shallow copy of what is to be loaded. It may return another."""
        return self._add_hook("before loading", hook, prepend)

    def register_load_state_dict_post_hook(self, hook: _Function, prepend: bool = False) -> OptimizerHook:
        """Calls `hook(optimizer)` after `load_state_dict`."""
        return self._add_hook("after loading", hook, prepend)

    def _add_hook(self, stage: str, hook: _Function, prepend: bool = False) -> OptimizerHook:
        return OptimizerHook(vars(self).setdefault("_own_hooks", []), stage, hook, prepend)

    def _notify_hooks(self, stage: str) -> None:
        for hook in _at(stage, self._own_hooks):
            hook(self)

    def _through_hooks(self, stage: str, state_dict: dict[str, Any]) -> dict[str, Any]:
        for hook in _at(stage, self._own_hooks):
            state_dict = state_dict if (replacement := hook(self, state_dict)) is None else replacement
        return state_dict


def register_optimizer_step_pre_hook(hook: _Function) -> OptimizerHook:
    """As `Optimizer.register_step_pre_hook`, for all optimizers. It runs before their own hooks."""
    return OptimizerHook(Hookable._hooks_of_all, "before step", hook)


def register_optimizer_step_post_hook(hook: _Function) -> OptimizerHook:
    """As `Optimizer.register_step_post_hook`, for all optimizers. It runs after their own hooks."""
    return OptimizerHook(Hookable._hooks_of_all, "after step", hook)


def _at(stage: str, hooks: Sequence[OptimizerHook]) -> list[_Function]:
    return [hook._function for hook in hooks if hook._stage == stage]


def _with_hooks(step: _Function, owner: type) -> _Function:
    @functools.wraps(step)
    def hooked(optimizer: Hookable, /, *rest: Any, **kwargs: Any) -> Any:
        shared, own = optimizer._hooks_of_all, optimizer._own_hooks
        if not (shared or own) or type(optimizer)._outermost_step is not owner:
            return step(optimizer, *rest, **kwargs)
        # As in PyTorch, the arguments that a hook sees begin with the optimizer.
        args = (optimizer, *rest)
        for hook in _at("before step", [*shared, *own]):
            if (replacement := hook(optimizer, args, kwargs)) is not None:
                if not isinstance(replacement, tuple) or len(replacement) != 2:
                    raise ExecutionError(f"a step's pre-hook must return None or (args, kwargs), not {replacement!r}")
                args, kwargs = replacement
        result = step(*args, **kwargs)
        for hook in _at("after step", [*own, *shared]):
            hook(optimizer, args, kwargs)
        return result

    return hooked
