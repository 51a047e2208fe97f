"""`compile`, as `jit` with PyTorch's promise that the function still runs if it cannot be traced."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from pelton import _control_flow
from pelton._core import Tensor
from pelton._dynamo.warning import FallbackWarning
from pelton._jit.function import CompiledFunction
from pelton._jit.trace import Trace
from pelton._messages import type_name
from pelton._utils import pytree
from pelton.errors import Error, UnsupportedError
from pelton.nn import Module

# As in PyTorch, a function that keeps needing new traces is left to run eagerly.
_MOST_TRACES = 8


class _Untraceable(Exception):
    pass


def _check_results(trace: Trace) -> None:
    """A trace returns any other object as a constant, and the tensors within that would have no values."""
    for leaf in trace.results.leaves:
        if not isinstance(leaf, str) and pytree.leaves_of_type(Tensor, getattr(leaf[0], "__dict__", None)):
            raise UnsupportedError(f"it returns a {type_name(leaf[0])} that holds tensors")


class _Optimized(CompiledFunction):
    def __init__(self, function: Callable[..., Any], must_compile: bool) -> None:
        super().__init__(function, None)
        self._must_compile, self._obstacle = must_compile, ""

    def _trace(self, *args: Any) -> Any:
        if self.traces >= _MOST_TRACES and not self._must_compile:
            raise _Untraceable(f"it was traced {self.traces} times:\n{self.explain()}")
        try:
            trace = super()._trace(*args)
            _check_results(trace)
            return trace
        except Error as error:
            if self._must_compile:
                raise
            raise _Untraceable(str(error)) from None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._obstacle:
            return self._function(*args, **kwargs)
        try:
            return super().__call__(*args, **kwargs)
        except _Untraceable as error:
            obstacle = str(error)
        # If the call itself is at fault, this raises, and the next one is traced again.
        result, self._obstacle = self._function(*args, **kwargs), obstacle
        warnings.warn(FallbackWarning(f"compile: {self!r} runs eagerly from now on, since {obstacle}"), stacklevel=2)
        return result


class OptimizedModule(Module):
    """It shows the attributes of the original, whose keys in a state dict begin with "_orig_mod." as in PyTorch."""

    def __init__(self, module: Module, must_compile: bool) -> None:
        super().__init__()
        self._orig_mod = module
        vars(self).update(forward=_Optimized(module, must_compile), training=module.training)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)  # type: ignore[misc]
        except AttributeError:
            if name == "_orig_mod":
                raise
            return getattr(self._orig_mod, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "forward" in vars(self) and name not in vars(self) and name != "_orig_mod":
            setattr(self._orig_mod, name, value)
        else:
            super().__setattr__(name, value)


def compile(
    model: Callable[..., Any] | None = None, *, fullgraph: bool = False, disable: bool = False, **hints: Any
) -> Any:
    """`pelton.jit` of a function or a module. What cannot be traced whole runs eagerly with a `FallbackWarning`.

    With `fullgraph` that is an error. The `mode`, `backend`, `dynamic` and `options` are not needed.
    """
    if model is None:
        return functools.partial(compile, fullgraph=fullgraph, disable=disable, **hints)
    if disable:
        return model
    return (OptimizedModule if isinstance(model, Module) else _Optimized)(model, fullgraph)  # type: ignore[arg-type]


def cond(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Sequence[Any] = ()) -> Any:
    """`pelton.cond`, with the operands as one tuple."""
    return _control_flow.cond(pred, true_fn, false_fn, *operands)
