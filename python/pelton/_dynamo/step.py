"""One node of an ATen graph, as a call of Pelton's operations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

import pelton as pt
from pelton import DType, Tensor
from pelton._array.creation import as_operand
from pelton._dynamo import operators  # noqa: F401
from pelton._dynamo.operators.table import Promotion, aten, converted, lowering_of
from pelton._dynamo.values import DTYPES, example, value_of

# These say where a result is kept. Its traced value says that, too.
_PLACEMENT = frozenset(("device", "layout", "memory_format", "non_blocking", "pin_memory"))


@dataclass(frozen=True)
class _Name:
    """Stands for a node, so that a step keeps nothing of PyTorch's tracing alive."""

    name: str


class Step:
    """The node must have a lowering."""

    def __init__(self, node: Node) -> None:
        lowering = lowering_of(node.target)
        assert lowering is not None
        self.name: str = node.name
        self._function: Callable[..., Any] = lowering.function
        self._dtypes = map_aggregate(value_of(node), _dtype_of)
        self._operand_dtype = _operand_dtype(node, lowering.promotion)
        schema = getattr(node.target, "_schema", None)
        self.is_random = _is_random(node.target)

        args = list(node.args)
        kwargs = {name: value for name, value in node.kwargs.items() if name not in _PLACEMENT}
        for at, parameter in enumerate(schema.arguments if schema else ()):
            if parameter.name == "dtype" and at >= len(args):
                kwargs["dtype"] = self._dtypes
        self._arguments = map_arg((args, kwargs), lambda operand: _Name(operand.name))

    def __call__(self, values: dict[str, Any]) -> Any:
        """`values` has those of the node's operands, by their names."""

        def argument(given: Any) -> Any:
            if isinstance(given, torch.dtype):
                return DTYPES[given]
            value = values[given.name] if isinstance(given, _Name) else given
            return _converted(value, self._operand_dtype) if isinstance(value, Tensor) else value

        args, kwargs = map_aggregate(self._arguments, argument)
        return _converted(self._function(*args, **kwargs), self._dtypes)


def _is_random(operator: Any) -> bool:
    """Attention has the tag for its dropout, with which it is not lowered."""
    is_attention = operator is aten._scaled_dot_product_flash_attention_for_cpu.default
    return torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ()) and not is_attention


def _dtype_of(value: Any) -> DType | None:
    return DTYPES[value.dtype] if isinstance(value, torch.Tensor) else None


def _operand_dtype(node: Node, promotion: Promotion | None) -> DType | None:
    if promotion is None:
        return None
    if promotion == "common":
        return DTYPES[torch.result_type(*map_arg(node.args, lambda operand: example(value_of(operand))))]
    results = value_of(node)
    dtype = DTYPES[next(filter(torch.is_tensor, results if isinstance(results, tuple | list) else [results])).dtype]
    return pt.float32 if dtype in (pt.float16, pt.bfloat16) else dtype


def _converted(result: Any, dtypes: Any) -> Any:
    if isinstance(dtypes, tuple | list):
        return [_converted(*pair) for pair in zip(result, dtypes, strict=True)]
    return result if dtypes is None else converted(as_operand(result), dtypes)
