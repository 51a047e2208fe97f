"""ATen's operators, written in Pelton's. Importing a module here adds its part to the table."""

from pelton._dynamo.operators import creation, elementwise, indexing, layers, reductions, shapes, windows

__all__ = ["creation", "elementwise", "indexing", "layers", "reductions", "shapes", "windows"]
