"""The older way to derive a weight: a hook that computes it before each call, and leaves it in a plain attribute."""

from abc import ABC, abstractmethod
from typing import ClassVar

from pelton._core import Tensor
from pelton.errors import InvalidValueError
from pelton.nn._module import Module
from pelton.nn._parameter import Parameter


class Recomputed(ABC):
    operation: ClassVar[str]
    # The weight is made from the module's tensors that have its name and these suffixes.
    suffixes: ClassVar[tuple[str, ...]]

    def __init__(self, module: Module, name: str) -> None:
        if module._roles.get(name) != "parameter" or getattr(module, name) is None:
            raise InvalidValueError(f"{self.operation}: {type(module).__name__} has no parameter {name!r}")
        self.name = name

    @abstractmethod
    def weight(self, *parts: Tensor, training: bool) -> Tensor: ...

    def compute(self, module: Module, training: bool) -> Tensor:
        return self.weight(*(getattr(module, self.name + suffix) for suffix in self.suffixes), training=training)

    def __call__(self, module: Module, args: object) -> None:
        setattr(module, self.name, self.compute(module, module.training))

    def install(self, module: Module, *parts: Tensor) -> None:
        delattr(module, self.name)
        for suffix, part in zip(self.suffixes, parts, strict=True):
            module._register(self.name + suffix, part, "parameter" if isinstance(part, Parameter) else "buffer")
        module.register_forward_pre_hook(self)

    @classmethod
    def remove(cls, module: Module, name: str) -> None:
        for hook in module._hooks:
            if isinstance(own := hook._function, cls) and own.name == name:
                setattr(module, name, Parameter(own.compute(module, False).detach()))
                for suffix in cls.suffixes:
                    delattr(module, name + suffix)
                return hook.remove()
        raise InvalidValueError(f"remove_{cls.operation}: {type(module).__name__}.{name} has no {cls.operation}")
