"""Spectral norm as a hook. The functions are listed under `nn.utils`."""

from typing import TypeVar

from pelton._core import Tensor
from pelton.nn._module import Module
from pelton.nn.utils._norms import PowerIteration
from pelton.nn.utils._recomputed import Recomputed

__all__: list[str] = []

_Module = TypeVar("_Module", bound=Module)


class SpectralNorm(Recomputed):
    operation, suffixes = "spectral_norm", ("_orig", "_u", "_v")

    def __init__(self, module: Module, name: str, iteration: PowerIteration) -> None:
        super().__init__(module, name)
        self.iteration = iteration

    def weight(self, *parts: Tensor, training: bool) -> Tensor:
        (original, left, right), iteration = parts, self.iteration
        if training:
            # PyTorch's hook starts with the other vector than its parametrization does.
            iteration.improve(iteration.matrix(original).swapaxes(0, 1), right, left, iteration.steps)
        return iteration.normalized(original, left, right)


def spectral_norm(
    module: _Module, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> _Module:
    """`parametrizations.spectral_norm` with the keys `name_orig`, `name_u` and `name_v`, computed once a call."""
    hook = SpectralNorm(module, name, PowerIteration(module, n_power_iterations, eps, dim))
    original = getattr(module, name)
    hook.install(module, original, *hook.iteration.first_vectors(original))
    # Until the first call, an initializer that fills the weight fills the original.
    setattr(module, name, original.data)
    return module


def remove_spectral_norm(module: _Module, name: str = "weight") -> _Module:
    """Makes the weight a parameter again, with its present value."""
    SpectralNorm.remove(module, name)
    return module
