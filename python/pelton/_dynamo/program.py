"""A part of an ATen graph as one compiled function, which takes and gives PyTorch's tensors."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import Node

import pelton as pt
from pelton import Tensor
from pelton._dynamo.exchange import borrow, hand_over
from pelton._dynamo.freezing import borrow_frozen
from pelton._dynamo.step import Step
from pelton._dynamo.values import memory_order, name_of, value_of


class Program:
    """Of the `outputs`, those that are `laid_out` get the strides that PyTorch traced, and the others keep Pelton's."""

    def __init__(
        self,
        inputs: Sequence[Node],
        nodes: Sequence[Node],
        outputs: Sequence[Node],
        laid_out: Collection[Node],
        freezing: bool,
    ) -> None:
        self._borrow = borrow_frozen if freezing else borrow
        self.__name__ = "pelton_program"
        self._inputs = [node.name for node in inputs]
        self._steps = [Step(node) for node in nodes]
        self._outputs = [node.name for node in outputs]
        self._orders = [
            memory_order(value_of(node)) if node in laid_out and torch.is_tensor(value_of(node)) else None
            for node in outputs
        ]
        self._is_random = any(step.is_random for step in self._steps)
        dynamic = {node.name: sizes for node in inputs if (sizes := _dynamic_sizes(value_of(node)))}
        self._compiled = pt.jit(self._compute, dynamic)

    def __call__(self, *operands: Any) -> list[Any]:
        values = {
            name: self._borrow(operand) if isinstance(operand, torch.Tensor) else operand
            for name, operand in zip(self._inputs, operands, strict=True)
        }
        # PyTorch's generator seeds each call, so `torch.manual_seed` and checkpointing repeat its numbers.
        seed = borrow(torch.empty(2, dtype=torch.int64, device="cpu").random_()) if self._is_random else None
        with pt.no_grad(), pt.autocast(enabled=False), pt.default_device("cpu"):
            results = self._compiled(seed, **values)
            return [
                hand_over(result, order) if isinstance(result, Tensor) else result
                for result, order in zip(results, self._orders, strict=True)
            ]

    def _compute(self, seed: Tensor | None, /, **values: Any) -> list[Any]:
        if seed is not None:
            own_stream = pt.get_rng_state()
            pt.set_rng_state(seed.astype(pt.uint64))
        for step in self._steps:
            values[step.name] = step(values)
        if seed is not None:
            pt.set_rng_state(own_stream)
        return [values[name] for name in self._outputs]


def _dynamic_sizes(value: Any) -> Any:
    """The value's entry in `jit`'s `dynamic`."""
    if isinstance(value, torch.Tensor):
        return {axis: name for axis, size in enumerate(value.shape) if (name := name_of(size))}
    return name_of(value)
