"""The process's stream of random numbers, and generators with streams of their own."""

import os
from typing import Self

import numpy as np

from pelton import _core
from pelton._array.arguments import Operand, integer
from pelton._array.creation import as_tensor
from pelton._array.dtypes import uint64
from pelton._core import Device, Tensor
from pelton._messages import type_name
from pelton._state.devices import CPU
from pelton.errors import DTypeError, InvalidValueError

__all__ = ["Generator", "get_rng_state", "manual_seed", "set_rng_state"]

# The seed of a new generator in PyTorch.
_FIRST_SEED = 67280421310721


class Generator:
    """A stream of random numbers of its own, for the `generator` of a function that draws. It serves all devices."""

    # A key, and the count of draws so far. None stands for the process's own.
    _state: Tensor | None = None

    def __init__(self, device: Device | str = "cpu") -> None:
        self.device = Device(device)
        self.manual_seed(_FIRST_SEED)

    def manual_seed(self, seed: int) -> Self:
        """Starts anew from a seed, of which the lowest 64 bits count."""
        return self.set_state(np.array([integer("manual_seed", seed) % (1 << 64), 0], np.uint64))

    def seed(self) -> int:
        """Starts anew from a seed that the operating system chooses, and gives that."""
        return self.manual_seed(int.from_bytes(os.urandom(8))).initial_seed()

    def initial_seed(self) -> int:
        """The seed that it last started from."""
        return int(self.get_state()[0])

    def get_state(self) -> Tensor:
        """The present state, for `set_state`."""
        return _core.get_rng_state() if self._state is None else _core.copy(self._state)

    def set_state(self, new_state: Operand) -> Self:
        """Goes back to a state from `get_state`."""
        state = as_tensor(new_state)
        if self is default_generator:
            _core.set_rng_state(state)
        elif (state.dtype, state.shape) != (uint64, (2,)):
            raise InvalidValueError(f"the random state is uint64(2,), not {state.dtype.name}{state.shape}")
        elif self._state is None:
            self._state = _core.copy(state.to_device(CPU))
        else:
            self._state.copy_(state.to_device(CPU))
        return self


default_generator = Generator.__new__(Generator)
default_generator.device = CPU


def stream_of(generator: Generator | None) -> Tensor | None:
    """What `_core`'s functions that draw take for a generator."""
    if generator is not None and not isinstance(generator, Generator):
        raise DTypeError(f"generator must be a pelton.Generator, not {type_name(generator)}")
    return None if generator is None else generator._state


def manual_seed(seed: int) -> Generator:
    """Starts the random numbers anew from a seed, of which the lowest 64 bits count. It gives their generator."""
    _core.manual_seed(integer("manual_seed", seed) % (1 << 64))
    return default_generator


def get_rng_state() -> Tensor:
    """The present state of the random numbers, for `set_rng_state`."""
    return _core.get_rng_state()


def set_rng_state(state: Operand) -> None:
    """Puts the random numbers back to a state from `get_rng_state`."""
    default_generator.set_state(state)
