"""Weight norm and spectral norm, as functions for `parametrize`."""

from typing import TYPE_CHECKING, Any, TypeVar

from pelton._core import Tensor
from pelton._utils.lacking import lacking
from pelton.nn._module import Module
from pelton.nn.utils._norms import PowerIteration, lengths, weight_of, with_lengths
from pelton.nn.utils.parametrize import register_parametrization

__all__ = ["spectral_norm", "weight_norm"]

_Module = TypeVar("_Module", bound=Module)
_FIRST_STEPS = 15


class _WeightNorm(Module):
    def __init__(self, dim: int | None) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return with_lengths(weight_v, weight_g, self.dim)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return lengths(weight, self.dim), weight


def weight_norm(module: _Module, name: str = "weight", dim: int | None = 0) -> _Module:
    """Learns the length and the direction of each slice along `dim` apart. It also loads `utils.weight_norm`'s keys."""

    def rename(module: Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        for number, old in enumerate((f"{prefix}{name}_g", f"{prefix}{name}_v")):
            if old in state:
                state[f"{prefix}parametrizations.{name}.original{number}"] = state.pop(old)

    register_parametrization(module, name, _WeightNorm(dim), unsafe=True).register_load_state_dict_pre_hook(rename)
    return module


class _SpectralNorm(Module):
    _u: Tensor
    _v: Tensor

    def __init__(self, weight: Tensor, iteration: PowerIteration) -> None:
        super().__init__()
        self._iteration = iteration
        if weight.ndim > 1:
            for name, vector in zip(("_u", "_v"), iteration.first_vectors(weight), strict=True):
                self.register_buffer(name, vector)
            iteration.improve(iteration.matrix(weight), self._u, self._v, _FIRST_STEPS)

    def forward(self, weight: Tensor) -> Tensor:
        iteration = self._iteration
        if weight.ndim == 1:
            return iteration.unit(weight)
        if self.training:
            iteration.improve(iteration.matrix(weight), self._u, self._v, iteration.steps)
        return iteration.normalized(weight, self._u, self._v)

    def right_inverse(self, value: Tensor) -> Tensor:
        return value


def spectral_norm(
    module: _Module, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> _Module:
    """Divides a weight by its largest singular value, as a matrix with a row for each slice along `dim`.

    In training, each read of the weight improves the estimate by `n_power_iterations` steps.
    """
    function = _SpectralNorm(
        weight_of("spectral_norm", module, name), PowerIteration(module, n_power_iterations, eps, dim)
    )
    return register_parametrization(module, name, function)


if not TYPE_CHECKING:
    __getattr__ = lacking("torch.nn.utils.parametrizations")
