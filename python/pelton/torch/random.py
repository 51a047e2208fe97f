"""The process's stream of random numbers."""

from collections.abc import Iterator
from contextlib import contextmanager

from pelton._array.generators import Generator, default_generator, get_rng_state, manual_seed, set_rng_state

__all__ = ["Generator", "default_generator", "get_rng_state", "initial_seed", "manual_seed", "seed", "set_rng_state"]

seed, initial_seed = default_generator.seed, default_generator.initial_seed


@contextmanager
def fork_rng(devices: object = None, enabled: bool = True, device_type: str | None = None) -> Iterator[None]:
    """Afterwards the stream goes on as if nothing had been drawn within."""
    state = get_rng_state()
    try:
        yield
    finally:
        if enabled:
            set_rng_state(state)
