"""The version of PyTorch whose interface this follows, and the libraries that it was built with: none."""

import operator
import re
from collections.abc import Callable
from typing import Any


def _by_numbers(compare: Callable[[Any, Any], bool]) -> Callable[[str, object], bool]:
    def numbers(version: object) -> list[int]:
        return [*map(int, re.findall(r"\d+", str(version).partition("+")[0])), 0, 0, 0][:3]

    return lambda own, other: compare(numbers(own), numbers(other))


class _Version(str):
    """It is ordered as a version, against strings and tuples, so that "2.16" is later than "2.4"."""

    __lt__, __le__, __gt__, __ge__ = map(_by_numbers, (operator.lt, operator.le, operator.gt, operator.ge))


__version__ = _Version("2.16.0+pelton")
cuda: str | None = None
hip: str | None = None
