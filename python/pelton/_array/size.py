"""PyTorch's class of shapes."""

import math
from typing import Any


class _AnyShape(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, tuple) and all(isinstance(size, int) for size in value)


class Size(tuple[int, ...], metaclass=_AnyShape):
    """What `x.size()` gives. `x.shape` is a plain tuple, which is quicker to make, and counts as an instance."""

    __slots__ = ()

    def numel(self) -> int:
        """The product of the sizes."""
        return math.prod(self)

    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        return Size(found) if type(key) is slice else found

    def __add__(self, other: Any) -> Any:
        return Size(super().__add__(other))
