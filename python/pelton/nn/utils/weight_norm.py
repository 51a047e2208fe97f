"""Weight norm as a hook. The functions are listed under `nn.utils`."""

from typing import TypeVar

from pelton._core import Tensor
from pelton.nn._module import Module
from pelton.nn._parameter import Parameter
from pelton.nn.utils._norms import lengths, with_lengths
from pelton.nn.utils._recomputed import Recomputed

__all__: list[str] = []

_Module = TypeVar("_Module", bound=Module)


class WeightNorm(Recomputed):
    operation, suffixes = "weight_norm", ("_g", "_v")

    def __init__(self, module: Module, name: str, dim: int | None) -> None:
        super().__init__(module, name)
        self.dim = dim

    def weight(self, *parts: Tensor, training: bool) -> Tensor:
        length, direction = parts
        return with_lengths(direction, length, self.dim)


def weight_norm(module: _Module, name: str = "weight", dim: int | None = 0) -> _Module:
    """Replaces a parameter by `name_g`, the length of each slice along `dim`, and `name_v`, their directions."""
    hook = WeightNorm(module, name, dim)
    weight = getattr(module, name).detach()
    hook.install(module, Parameter(lengths(weight, dim)), Parameter(weight))
    hook(module, ())
    return module


def remove_weight_norm(module: _Module, name: str = "weight") -> _Module:
    """Makes the weight a parameter again, with its present value."""
    WeightNorm.remove(module, name)
    return module
