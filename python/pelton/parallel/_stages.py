"""What a pipeline asks of a stage, and the stage that is any callable."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

from pelton import _core
from pelton._core import Device, Tensor
from pelton._utils import pytree
from pelton.nn import Module
from pelton.parallel._batches import PLAIN, moved, snapshot

Grads: TypeAlias = list[Tensor | None]
# From the gradients of a stage's output tensors to those of its input tensors.
Pull: TypeAlias = Callable[[Grads], Grads]


class Arguments(tuple[Any, ...]):
    """What is given to the first stage as several arguments, whatever it takes."""


class Stage(Protocol):
    def run(self, value: Any) -> Any: ...

    def run_to_train(self, value: Any) -> tuple[Any, Pull]: ...


class Called:
    """A tuple is spread over the parameters of a function that has more than one."""

    def __init__(self, function: Callable[..., Any], device: Device | None, is_first: bool) -> None:
        self._function, self._device, self._is_first = function, device, is_first
        self._spreads = takes_several(function)

    def run(self, value: Any) -> Any:
        is_spread = isinstance(value, tuple) and (self._spreads or type(value) is Arguments)
        if self._device is not None:
            value = moved((*value,) if is_spread else value, self._device)
        output = self._function(*value) if is_spread else self._function(value)
        if type(output) in PLAIN:
            return output
        output = snapshot(output)
        # So that a late error is this stage's and this item's.
        for tensor in (output,) if type(output) is Tensor else pytree.leaves_of_type(Tensor, output):
            _core.wait_for(tensor)
        return output

    def run_to_train(self, value: Any) -> tuple[Any, Pull]:
        inputs = [] if self._is_first else [Tensor(x, x.requires_grad) for x in pytree.leaves_of_type(Tensor, value)]
        # A stage may change its input in place, which a leaf would refuse.
        changeable = [_core.variable(x) if x.requires_grad else x for x in inputs]
        output = self.run(pytree.replace_leaves(Tensor, value, changeable) if inputs else value)

        def pull(grads: Grads) -> Grads:
            pull_through(output, grads)
            return [x.grad for x in inputs]

        return output, pull


def pull_through(output: Any, grads: Grads) -> None:
    pairs = zip(pytree.leaves_of_type(Tensor, output), grads, strict=True)
    roots = [(tensor, grad) for tensor, grad in pairs if tensor.requires_grad and grad is not None]
    # The microbatches may share an older part of the tape. Their own parts go with their outputs.
    _core.backward([tensor for tensor, _ in roots], [grad for _, grad in roots], True, False)


def takes_several(function: Callable[..., Any]) -> bool:
    try:
        kinds = inspect.signature(function.forward if isinstance(function, Module) else function).parameters.values()
    except (TypeError, ValueError):
        return False
    positional = [each for each in kinds if each.kind not in (each.KEYWORD_ONLY, each.VAR_KEYWORD)]
    return len(positional) != 1 or positional[0].kind is positional[0].VAR_POSITIONAL
