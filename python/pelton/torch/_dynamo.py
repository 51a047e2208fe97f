"""The switches of PyTorch's compiler. They can be set, and change nothing."""

from types import SimpleNamespace
from typing import TYPE_CHECKING

from pelton._utils.lacking import lacking
from pelton.torch import compiler

config = SimpleNamespace()
allow_in_graph, disable, is_compiling = compiler.allow_in_graph, compiler.disable, compiler.is_compiling

if not TYPE_CHECKING:
    __getattr__ = lacking("torch._dynamo")
