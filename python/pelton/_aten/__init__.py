"""PyTorch's functions of tensors, which it calls ATen, in terms of Pelton's operations.

They are the functions of `pelton.torch`, and the methods that `import pelton` leaves to their first use. One that is
the same as a method in `_tensor_methods` is not repeated here.
"""

from pelton._aten import (
    counting,
    creation,
    indexing,
    joining,
    pointwise,
    products,
    reductions,
    sampling,
    shapes,
    sorting,
)
from pelton._aten.table import TABLE

__all__ = [
    "TABLE", "counting", "creation", "indexing", "joining", "pointwise", "products", "reductions", "sampling",
    "shapes", "sorting",
]  # fmt: skip
