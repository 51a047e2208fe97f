"""Scopes that change how the operations of this thread are recorded and computed."""

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any, ClassVar, Generic, TypeVar, cast

from pelton import _core
from pelton._core import DType
from pelton.errors import DTypeError

_Mode = TypeVar("_Mode")
_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Scope(_core.Scope, Generic[_Mode]):
    """A context manager and a decorator."""

    _present: ClassVar[Callable[[], Any]]
    _swap: ClassVar[Callable[[Any], Any]]

    def __init__(self, mode: _Mode) -> None:
        self._mode = mode
        # The modes to go back to, for each thread that is inside.
        self._outer: dict[int, list[_Mode]] = {}

    def __call__(self, function: _Function) -> _Function:
        present, swap, mode = type(self)._present, type(self)._swap, self._mode

        def call(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            outer = present()
            try:
                swap(mode)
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
    _present, _swap = _core.is_grad_enabled, _core.set_grad_enabled

    def __new__(cls, mode: Any = None) -> Any:
        """As a decorator, the class needs no parentheses."""
        return cls()(mode) if callable(mode) else super().__new__(cls)


class no_grad(_GradScope):
    """Operations in this scope are not recorded on the tape."""

    def __init__(self) -> None:
        super().__init__(False)


class enable_grad(_GradScope):
    """Operations in this scope are recorded on the tape, also inside `no_grad`."""

    def __init__(self) -> None:
        super().__init__(True)


class inference_mode(_GradScope):
    """The same as `no_grad`, or with `mode=False` as `enable_grad`. Its tensors can be used anywhere afterwards."""

    def __init__(self, mode: bool = True) -> None:
        super().__init__(not mode)


class set_grad_enabled(_Scope[bool]):
    """Turns recording on or off, from now on. As a context manager or a decorator, it does so only in that scope."""

    _present, _swap = _core.is_grad_enabled, _core.set_grad_enabled

    def __init__(self, mode: bool) -> None:
        if not isinstance(mode, bool):
            raise DTypeError(f"set_grad_enabled: the mode must be True or False, not {mode!r}")
        super().__init__(mode)
        self._before = [_core.set_grad_enabled(mode)]

    def _undo(self) -> None:
        if self._before:
            _core.set_grad_enabled(self._before.pop())

    def __enter__(self) -> None:
        self._undo()
        super().__enter__()

    def __call__(self, function: _Function) -> _Function:
        self._undo()
        return super().__call__(function)


def is_grad_enabled() -> bool:
    """Whether this thread's operations are being recorded."""
    return _core.is_grad_enabled()


class autocast(_Scope[DType | None]):
    """Products, convolutions and attention in this scope round float32 operands to `dtype`, by default bfloat16.

    They give `dtype`, while weights and their gradients stay float32, and losses are computed in float32. The first
    argument is the dtype or, as in PyTorch, a kind of device such as "cpu".
    """

    _present, _swap = _core.get_autocast, _core.set_autocast

    def __init__(
        self, device_type: str | DType | None = None, dtype: DType | None = None, enabled: bool = True
    ) -> None:
        if isinstance(device_type, str):
            if enabled:
                _core.Device(device_type)
        elif device_type is not None:
            if dtype is not None:
                raise DTypeError(f"autocast: got two dtypes, {device_type!r} and {dtype!r}")
            dtype = device_type
        super().__init__((dtype or _core.DTYPES["bfloat16"]) if enabled else None)
