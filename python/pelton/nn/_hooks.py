"""The slow way to call a module: through its hooks, and under its own autocast."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from pelton import _core
from pelton._array.dtypes import widened
from pelton._core import DType, Tensor
from pelton._messages import type_name
from pelton._utils.pytree import map_leaves
from pelton.errors import DTypeError, ExecutionError

if TYPE_CHECKING:
    from pelton.nn._module import Module

Stage: TypeAlias = Literal["forward_pre", "forward", "backward_pre", "backward", "save_pre", "save", "load_pre", "load"]
_Gradients: TypeAlias = tuple[Tensor | None, ...]


class ModuleHook:
    """A registered hook. `remove` takes it off, as does the end of a `with` block."""

    def __init__(
        self,
        hooks: list["ModuleHook"],
        stage: Stage,
        function: Callable[..., Any],
        prepend: bool,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> None:
        if not callable(function):
            raise DTypeError(f"a module's hook must be callable, not {type_name(function)}")
        self._hooks, self._stage, self._function = hooks, stage, function
        self._with_kwargs, self._always_call = with_kwargs, always_call
        hooks.insert(0 if prepend else len(hooks), self)

    def remove(self) -> None:
        """Takes the hook off its module, if it is still there."""
        if self in self._hooks:
            self._hooks.remove(self)

    def __enter__(self) -> "ModuleHook":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def _hooks_at(module: "Module", stage: Stage) -> list[ModuleHook]:
    """The hooks of one stage, in a new list, since a hook may add or remove others."""
    return [hook for hook in module._hooks if hook._stage == stage]


def state_hooks(module: "Module", stage: Stage) -> list[Callable[..., Any]]:
    """They are kept apart from the others, whose presence slows each call."""
    return [hook._function for hook in module._state_hooks if hook._stage == stage]


def call_with_hooks(module: "Module", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    output = None
    called: list[ModuleHook] = []

    def call_forward_hook(hook: ModuleHook) -> Any:
        called.append(hook)
        replacement = hook._function(module, args, *([kwargs] if hook._with_kwargs else []), output)
        return output if replacement is None else replacement

    try:
        for hook in _hooks_at(module, "forward_pre"):
            args, kwargs = _call_pre_hook(hook, module, args, kwargs)
        watch = _BackwardWatch(module)
        args = watch.inputs(args)
        output = _forward(module, args, kwargs)
        for hook in _hooks_at(module, "forward"):
            output = call_forward_hook(hook)
    except Exception:
        for hook in _hooks_at(module, "forward"):
            if hook._always_call and hook not in called:
                try:
                    output = call_forward_hook(hook)
                except Exception as error:
                    warnings.warn(f"an always_call hook raised {error!r} while another error was raised", stacklevel=3)
        raise
    return watch.outputs(output)


def _call_pre_hook(
    hook: ModuleHook, module: "Module", args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    result = hook._function(module, args, kwargs) if hook._with_kwargs else hook._function(module, args)
    if result is None:
        return args, kwargs
    if not hook._with_kwargs:
        return result if isinstance(result, tuple) else (result,), kwargs
    if not isinstance(result, tuple) or len(result) != 2:
        raise ExecutionError(
            f"a forward pre-hook of {type(module).__name__} with with_kwargs=True must return None or (args, kwargs)"
        )
    return result


def _forward(module: "Module", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    outer = _core.get_autocast()
    inner = module._autocast[0] if module._autocast else outer
    if inner is outer:
        return module.forward(*args, **kwargs)
    args, kwargs = _leave_autocast((args, kwargs), outer)
    try:
        _core.set_autocast(inner)
        output = module.forward(*args, **kwargs)
    finally:
        _core.set_autocast(outer)
    return _leave_autocast(output, inner)


def _leave_autocast(tree: Any, dtype: DType | None) -> Any:
    if dtype is None:
        return tree
    return map_leaves(lambda leaf: widened(leaf) if isinstance(leaf, Tensor) and leaf.dtype is dtype else leaf, tree)


class _BackwardWatch:
    """Runs the backward hooks of one call. It lives on the tape, so a failed step leaves nothing on the module."""

    def __init__(self, module: "Module") -> None:
        self._module = module
        self._pre_hooks, self._hooks = _hooks_at(module, "backward_pre"), _hooks_at(module, "backward")
        self._active = bool(self._pre_hooks or self._hooks) and _core.is_grad_enabled()
        self._input_types: list[tuple[tuple[int, ...], DType] | None] = []
        self._inputs_watched = False
        self._grad_output: _Gradients | None = None

    def inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if not self._active or not self._hooks:
            return args
        self._input_types = [(arg.shape, arg.dtype) if isinstance(arg, Tensor) else None for arg in args]
        self._inputs_watched = any(map(_needs_gradient, args))
        return _intercept(args, self._on_grad_input)

    def outputs(self, output: Any) -> Any:
        if not self._active:
            return output
        if isinstance(output, Tensor):
            return _intercept((output,), self._on_grad_output)[0]
        if not isinstance(output, tuple):
            raise DTypeError(
                f"backward hooks need {type(self._module).__name__} to return a Tensor or a tuple, "
                f"not {type_name(output)}"
            )
        watched = _intercept(output, self._on_grad_output)
        return type(output)(*watched) if hasattr(output, "_fields") else watched

    def _on_grad_output(self, grad_output: _Gradients) -> _Gradients:
        grad_output = self._run(self._pre_hooks, grad_output)
        if self._inputs_watched:
            self._grad_output = grad_output
        else:
            self._run(self._hooks, (None,) * len(self._input_types), grad_output)
        return grad_output

    def _on_grad_input(self, grad_input: _Gradients) -> _Gradients:
        grad_output, self._grad_output = self._grad_output, None
        if grad_output is None:  # This pass started inside the module, or is of a higher order.
            return grad_input
        # As in PyTorch, every tensor argument shows a gradient.
        filled = tuple(
            _core.full(ty[0], 0, ty[1]) if grad is None and ty is not None else grad
            for grad, ty in zip(grad_input, self._input_types, strict=True)
        )
        return self._run(self._hooks, filled, grad_output)

    def _run(self, hooks: list[ModuleHook], gradients: _Gradients, *more: _Gradients) -> _Gradients:
        for hook in hooks:
            result = hook._function(self._module, gradients, *more)
            if result is None:
                continue
            if not isinstance(result, tuple | list) or len(result) != len(gradients):
                raise ExecutionError(
                    f"a backward hook of {type(self._module).__name__} must return None or a tuple "
                    f"of {len(gradients)} gradients"
                )
            gradients = tuple(result)
        return gradients


def _needs_gradient(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _intercept(values: tuple[Any, ...], on_gradients: Callable[[_Gradients], _Gradients]) -> tuple[Any, ...]:
    """The same values, whose gradients pass through `on_gradients` together, with None for those that have none."""
    places = [place for place, value in enumerate(values) if _needs_gradient(value)]
    if not places:
        return values
    count = len(values)

    def backward(gradients: list[Tensor | None], needed: list[bool], kept: list[Tensor]) -> list[Tensor | None]:
        by_place = dict(zip(places, gradients, strict=True))
        replaced = on_gradients(tuple(map(by_place.get, range(count))))
        return [replaced[place] for place in places]

    tensors = [values[place] for place in places]
    recorded = dict(zip(places, _core.record(tensors, tensors, [], backward), strict=True))
    return tuple(recorded.get(place, value) for place, value in enumerate(values))
