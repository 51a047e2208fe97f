"""The kinds of tensors that a module registers. `nn` has the classes too."""

from typing import TYPE_CHECKING

from pelton._utils.lacking import lacking
from pelton.nn._parameter import Buffer as Buffer
from pelton.nn._parameter import Parameter as Parameter
from pelton.nn._parameter import UninitializedBuffer as UninitializedBuffer
from pelton.nn._parameter import UninitializedParameter as UninitializedParameter
from pelton.nn._parameter import is_lazy

__all__ = ["is_lazy"]

if not TYPE_CHECKING:
    __getattr__ = lacking("torch.nn.parameter")
