"""Notices random bits that a trace takes from the system: for a new generator, a secret or a UUID."""

import random
from types import FrameType

from pelton._jit.libraries import is_installed, is_library, module_of

_DRAWS_ENTROPY = (random.SystemRandom.random.__code__, random.SystemRandom.getrandbits.__code__)
# Libraries use these to name files and the like, so they count only where the program itself calls them.
_MAKES_TOKENS = ("uuid1", "uuid4", "uuid6", "uuid7", "randbytes")
FUNCTION_NAMES = ("random", "getrandbits", "seed", *_MAKES_TOKENS)
_SEEDS = random.Random.seed.__code__


def takes_entropy(frame: FrameType) -> bool:
    """Whether the frame asks the system for random bits, on behalf of the user's code or of a new generator."""
    if frame.f_code is _SEEDS:
        return frame.f_locals["a"] is None and module_of(_caller_outside(frame, ("random",))) != "tempfile"
    if frame.f_code.co_name in _MAKES_TOKENS and frame.f_code is not random.Random.randbytes.__code__:
        module = module_of(_caller_outside(frame, ("random", "secrets", "uuid")))
        return not is_library(module) and not is_installed(module)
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
