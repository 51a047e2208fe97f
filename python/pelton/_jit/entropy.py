"""Notices a generator of random numbers that is made during a trace, and seeded by the system."""

import random
from types import FrameType

from pelton._jit.libraries import module_of

_DRAWS_ENTROPY = (random.SystemRandom.random.__code__, random.SystemRandom.getrandbits.__code__)
_SEEDS = random.Random.seed.__code__


def takes_entropy(frame: FrameType) -> bool:
    """Whether the frame asks the system for random bits, on behalf of the user's code or of a new generator."""
    if frame.f_code is _SEEDS:
        return frame.f_locals["a"] is None and module_of(_caller_outside(frame, ("random",))) != "tempfile"
    if frame.f_code not in _DRAWS_ENTROPY:
        return False
    # NumPy's `RandomState(seed)` takes entropy too, and then overwrites it.
    caller = _caller_outside(frame, ("random", "secrets"))
    has_arguments = caller.f_code.co_code[caller.f_lasti + 1] > 0
    return not (has_arguments and "RandomState" in caller.f_code.co_names)


def _caller_outside(frame: FrameType, modules: tuple[str, ...]) -> FrameType:
    while frame.f_back is not None and module_of(frame) in modules:
        frame = frame.f_back
    return frame
