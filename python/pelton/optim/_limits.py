"""The values that an optimizer's numeric settings may have."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from pelton._core import Tensor


class Limits(NamedTuple):
    """A test of a setting's numbers, and how to say what it asks."""

    test: Callable[..., bool]
    words: str

    def admit(self, setting: Any) -> bool:
        try:
            return self.test(*(None if part is None else float(part) for part in parts_of(setting)))
        except (TypeError, ValueError):
            return False


def is_compound(setting: Any) -> bool:
    """Whether it has several numbers, as `betas` does."""
    return isinstance(setting, Iterable) and not isinstance(setting, Tensor) and getattr(setting, "ndim", 1) > 0


def parts_of(setting: Any) -> tuple[Any, ...]:
    return tuple(setting) if is_compound(setting) else (setting,)


ANY_NUMBER = Limits(lambda x: x == x, "a number")
NOT_NEGATIVE = Limits(lambda x: x >= 0, "0 or more")
FRACTION = Limits(lambda x: 0 <= x <= 1, "from 0 to 1")
BETAS = Limits(lambda first, second: 0 <= first < 1 and 0 <= second < 1, "two numbers, each from 0 to below 1")
ADAM = {"lr": NOT_NEGATIVE, "betas": BETAS, "eps": NOT_NEGATIVE, "weight_decay": NOT_NEGATIVE}
