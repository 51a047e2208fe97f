"""Scopes that change how the operations of this thread are recorded and computed."""

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any, ClassVar, Generic, TypeVar, cast

from pelton import _core
from pelton._core import DType

_Mode = TypeVar("_Mode")
_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Scope(Generic[_Mode]):
    """A context manager and a decorator."""

    _swap: ClassVar[Callable[[Any], Any]]

    def __init__(self, mode: _Mode) -> None:
        self._mode = mode
        self._outer: list[_Mode] = []

    def __enter__(self) -> None:
        self._outer.append(type(self)._swap(self._mode))

    def __exit__(self, *exception: object) -> None:
        type(self)._swap(self._outer.pop())

    def __call__(self, function: _Function) -> _Function:
        swap, mode = type(self)._swap, self._mode

        def call(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            outer = swap(mode)
            try:
                return step(*args, **kwargs)
            finally:
                swap(outer)

        def plain(*args: Any, **kwargs: Any) -> Any:
            return call(function, *args, **kwargs)

        def generating(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            # The mode holds while the generator runs, and not while its consumer does.
            generator = function(*args, **kwargs)
            resume, message = generator.send, None
            while True:
                try:
                    item = call(resume, message)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, message = generator.send, (yield item)
                except BaseException as error:
                    resume, message = generator.throw, error

        wrapper = generating if inspect.isgeneratorfunction(function) else plain
        return cast(_Function, functools.wraps(function)(wrapper))


class _GradScope(_Scope[bool]):
    _swap = _core.set_grad_enabled


class no_grad(_GradScope):
    """Operations in this scope are not recorded on the tape."""

    def __init__(self) -> None:
        super().__init__(False)


class enable_grad(_GradScope):
    """Operations in this scope are recorded on the tape, also inside `no_grad`."""

    def __init__(self) -> None:
        super().__init__(True)


def is_grad_enabled() -> bool:
    """Whether this thread's operations are being recorded."""
    return _core.is_grad_enabled()


class autocast(_Scope[DType | None]):
    """Products, convolutions and attention in this scope round float32 operands to `dtype`, and give `dtype`.

    Weights and their gradients stay float32, and losses are computed in float32.
    """

    _swap = _core.set_autocast

    def __init__(self, dtype: DType = _core.DTYPES["bfloat16"], *, enabled: bool = True) -> None:
        super().__init__(dtype if enabled else None)
