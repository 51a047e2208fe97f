"""How a trace learns of each Python call and each use of an attribute. Eager code pays nothing for either."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

_Result = TypeVar("_Result")
INTERCEPTED = ("__getattribute__", "__setattr__", "__delattr__")


class CallHook:
    """Tells `on_call` of each frame that this thread starts or resumes.

    A thread has one trace function and one profile function. This takes whichever no debugger, coverage tool or
    profiler has. If both are taken, it stands in front of the trace function and passes each event on.
    """

    def __init__(self, on_call: Callable[[FrameType], None]) -> None:
        is_profile = sys.gettrace() is not None and sys.getprofile() is None
        self._get: Callable[[], Any] = sys.getprofile if is_profile else sys.gettrace
        self._set: Callable[[Any], None] = sys.setprofile if is_profile else sys.settrace
        self._former: Any = self._get()
        self._is_paused = False

        def alone(frame: FrameType, event: str, argument: Any) -> None:
            if event == "call":
                on_call(frame)

        def in_front(frame: FrameType, event: str, argument: Any) -> Any:
            on_call(frame)
            local = self._former(frame, event, argument)
            # Coverage's trace function installs itself again whenever it is called.
            self._set(in_front)
            return local

        self._hook = alone if self._former is None else in_front

    def install(self) -> None:
        self._set(self._hook)

    def is_installed(self) -> bool:
        """`breakpoint()` takes the hook's place."""
        return self._get() is self._hook

    def is_complete(self) -> bool:
        """Whether it is installed, or only taken off for the moment by `without`."""
        return self._is_paused or self.is_installed()

    def without(self, work: Callable[..., _Result], *args: Any) -> _Result:
        """Runs `work` at full speed where that can be had. From 3.12 on, setting a hook costs more than it saves."""
        if sys.version_info >= (3, 12) or self._former is not None or not self.is_installed():
            return work(*args)
        self._set(None)
        try:
            self._is_paused = True
            return work(*args)
        finally:
            self._is_paused = False
            self._set(self._hook)

    def remove(self) -> None:
        if self.is_installed():
            self._set(self._former)


class AttributeHook:
    """Tells `on_use` the method, the object and the arguments before an attribute is read, assigned or deleted."""

    def __init__(self, on_use: Callable[..., None]) -> None:
        self._on_use = on_use
        # For each class that is being intercepted, the methods that it had of its own.
        self._own_methods: dict[type, dict[str, Any]] = {}

    def include(self, cls: type) -> None:
        if cls in self._own_methods:
            return
        own = self._own_methods[cls] = {name: vars(cls)[name] for name in INTERCEPTED if name in vars(cls)}
        for name in INTERCEPTED:
            if getattr(getattr(cls, name), "hook", None) is not self:
                type.__setattr__(cls, name, self._intercepting(cls, name, own.get(name)))

    def remove(self) -> None:
        """It can be repeated."""
        for cls, own in reversed(self._own_methods.items()):
            for name in INTERCEPTED:
                if name in own:
                    type.__setattr__(cls, name, own[name])
                elif name in vars(cls):
                    type.__delattr__(cls, name)

    def _intercepting(self, cls: type, method: str, own: Any) -> Callable[..., Any]:
        on_use, inherited = self._on_use, own or getattr(cls, method)

        def intercepted(owner: Any, /, *args: Any) -> Any:
            on_use(method, owner, *args)
            if own is not None or type(owner) is cls:
                return inherited(owner, *args)
            # A subclass may have another base that comes next.
            return getattr(super(cls, owner), method)(*args)

        intercepted.hook = self  # type: ignore[attr-defined]
        return intercepted
