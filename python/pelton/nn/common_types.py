"""The names with which PyTorch programs annotate sizes, such as `_size_2_t`."""

from typing import TypeAlias

from pelton.nn._arguments import Sizes

__all__: list[str] = []

_size_any_t: TypeAlias = Sizes
_size_1_t: TypeAlias = Sizes
_size_2_t: TypeAlias = Sizes
_size_3_t: TypeAlias = Sizes
_size_4_t: TypeAlias = Sizes
_size_6_t: TypeAlias = Sizes
