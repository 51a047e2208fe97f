"""Makes a module's tensor a function of other tensors, which is computed whenever the attribute is read."""

import functools
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from pelton._core import Tensor
from pelton._state.modes import no_grad
from pelton._utils.lacking import lacking
from pelton.errors import ExecutionError, InvalidValueError
from pelton.nn._containers import ModuleDict, ModuleList
from pelton.nn._module import Module
from pelton.nn._parameter import Parameter

__all__ = [
    "ParametrizationList", "cached", "is_parametrized", "register_parametrization", "remove_parametrizations",
    "type_before_parametrizations",
]  # fmt: skip

_Module = TypeVar("_Module", bound=Module)


class _Cache(threading.local):
    values: dict[Module, Tensor] | None = None


_cache = _Cache()


@contextmanager
def cached() -> Iterator[None]:
    """Within it, each parametrized tensor is computed only once."""
    former, _cache.values = _cache.values, {} if _cache.values is None else _cache.values
    try:
        yield
    finally:
        _cache.values = former


class ParametrizationList(ModuleList):
    """The functions that make one tensor, in order, and their input: `original`, or `original0`, `original1` ..."""

    def __init__(self, modules: Sequence[Module], original: Tensor, unsafe: bool = False) -> None:
        super().__init__(modules)
        self.unsafe, new = unsafe, original
        with no_grad():
            for module in reversed(self):
                # Without an inverse, the tensor's present value becomes the input.
                with suppress(NotImplementedError):
                    new = getattr(module, "right_inverse", lambda x: x)(new)
        self.is_tensor = isinstance(new, Tensor)
        self.ntensors = 1 if self.is_tensor else len(new)
        if self.is_tensor:
            original.data = new.detach()
            _register(self, "original", original)
        for number, part in enumerate(() if self.is_tensor else new):
            part = Parameter(part, original.requires_grad) if isinstance(original, Parameter) else part
            _register(self, f"original{number}", part)

    def _originals(self) -> list[Tensor]:
        return [getattr(self, f"original{suffix}") for suffix in ([""] if self.is_tensor else range(self.ntensors))]

    def right_inverse(self, value: Any) -> None:
        """Sets the input so that the result is `value`."""
        with no_grad():
            for module in reversed(self):
                if not hasattr(module, "right_inverse"):
                    raise ExecutionError(f"cannot assign through {type(module).__name__}, which has no right_inverse")
                value = module.right_inverse(value)
            for original, part in zip(self._originals(), [value] if self.is_tensor else value, strict=True):
                original.data = part.detach()

    def forward(self) -> Tensor:
        values = self._originals()
        for module in self:
            values = [module(*values)]
        return values[0]


def _register(module: Module, name: str, tensor: Tensor) -> None:
    module._register(name, tensor, "parameter" if isinstance(tensor, Parameter) else "buffer")


def _computed(name: str) -> property:
    def get(module: Any) -> Any:
        functions, values = module.parametrizations[name], _cache.values
        if values is None:
            return functions()
        if functions not in values:
            values[functions] = functions()
        return values[functions]

    def assign(module: Any, value: Tensor) -> None:
        if isinstance(value, Parameter):
            raise InvalidValueError(f"{name} is parametrized: assign a plain tensor, or remove the parametrization")
        module.parametrizations[name].right_inverse(value)

    return property(get, assign)


@functools.cache
def _class_with(cls: type, names: tuple[str, ...]) -> type:
    """The class of a module while these of its tensors are parametrized."""
    members = {name: _computed(name) for name in names} | {"_unparametrized": cls, "__module__": __name__}
    return type(f"Parametrized{cls.__name__}", (cls,), members) if names else cls


def _update_class(module: Module, functions: ModuleDict) -> None:
    module.__class__ = _class_with(type_before_parametrizations(module), tuple(functions))


def register_parametrization(
    module: _Module, tensor_name: str, parametrization: Module, *, unsafe: bool = False
) -> _Module:
    """Makes a parameter or a buffer the result of `parametrization`, after any that it has already.

    The functions and their input move to `module.parametrizations[tensor_name]`. If `parametrization` has a
    `right_inverse`, the tensor keeps its value and can be assigned. It must keep its shape and dtype, unless `unsafe`.
    """
    is_first = not is_parametrized(module, tensor_name)
    if not isinstance(before := getattr(module, tensor_name, None), Tensor) or (
        is_first and tensor_name not in module._roles
    ):
        raise InvalidValueError(
            f"register_parametrization: {type(module).__name__} has no parameter or buffer {tensor_name!r}"
        )
    parametrization.train(module.training)
    data = before.data
    functions = ParametrizationList([parametrization], before, unsafe) if is_first else None
    if not unsafe:
        after = parametrization(before) if functions is None else functions()
        if not isinstance(after, Tensor) or (after.shape, after.dtype) != (data.shape, data.dtype):
            before.data = data
            raise InvalidValueError(
                f"register_parametrization: {tensor_name!r} must stay a {data.dtype.name} tensor of shape "
                f"{data.shape}, unless unsafe=True"
            )
    if not is_parametrized(module):
        module.add_module("parametrizations", ModuleDict())
    table = _table(module)
    if functions is None:
        table[tensor_name].append(parametrization)
    else:
        delattr(module, tensor_name)
        table[tensor_name] = functions
        _update_class(module, table)
    return module


def _table(module: Module) -> Any:
    return table if isinstance(table := getattr(module, "parametrizations", None), ModuleDict) else ()


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    """Whether that tensor of the module is parametrized, or without a name, whether any is."""
    return len(_table(module)) > 0 if tensor_name is None else tensor_name in _table(module)


def remove_parametrizations(module: _Module, tensor_name: str, leave_parametrized: bool = True) -> _Module:
    """Makes the tensor a plain one again, with its present value, or else with that of its input."""
    if not is_parametrized(module, tensor_name):
        raise InvalidValueError(f"remove_parametrizations: {type(module).__name__}.{tensor_name} is not parametrized")
    table = _table(module)
    functions = table[tensor_name]
    if functions.is_tensor:
        tensor = functions.original
        if leave_parametrized:
            tensor.data = functions().detach()
    elif leave_parametrized:
        tensor, first = functions().detach(), functions.original0
        tensor = Parameter(tensor, first.requires_grad) if isinstance(first, Parameter) else tensor
    else:
        raise InvalidValueError(
            f"remove_parametrizations: {tensor_name!r} has several inputs, so it cannot go back to one"
        )
    del table[tensor_name]
    _update_class(module, table)
    _register(module, tensor_name, tensor)
    if not table:
        delattr(module, "parametrizations")
    return module


def type_before_parametrizations(module: Module) -> type:
    """The module's own class. While it is parametrized, it has a subclass of that."""
    return getattr(module, "_unparametrized", type(module))


if not TYPE_CHECKING:
    __getattr__ = lacking("torch.nn.utils.parametrize")
