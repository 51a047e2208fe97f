"""A recurrence that is traced as a loop, so that one trace serves sequences of every length."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from pelton import _core
from pelton._array.creation import as_operand, zeros_like
from pelton._control_flow.primitives import while_loop
from pelton._core import Tensor
from pelton._state.modes import autocast
from pelton._transforms import vjp
from pelton.autograd import Function

State: TypeAlias = tuple[Tensor, ...]
Step: TypeAlias = Callable[[Tensor, State, Sequence[Any]], State]


def scan(step: Step, start: State, inputs: Tensor, weights: Sequence[Tensor | None]) -> State:
    """Repeats `state = step(x, state, weights)` for each `x` of `inputs`. Gives all states, `start` first, stacked.

    `step` must use no other tensors. It has a backward pass of its own because that of `while_loop` would keep a copy
    of the whole stack for each step.
    """
    stacked: State = _Scan.apply(step, len(start), inputs, *start, *weights)
    return stacked


class _Scan(Function):
    @staticmethod
    def forward(ctx: Any, step: Step, parts: int, inputs: Tensor, *others: Any) -> State:
        start, weights, length = others[:parts], others[parts:], inputs.shape[0]
        stacks = tuple(_core.full((length + 1, *part.shape), 0, part.dtype, part.device) for part in start)
        _store(stacks, 0, start)

        def advance(at: Tensor, state: State) -> tuple[Tensor, State]:
            state = step(inputs[at], state, weights)
            _store(stacks, at + 1, state)
            return at + 1, state

        while_loop(lambda loop: loop[0] < length, lambda loop: advance(*loop), (as_operand(0), start))
        ctx.step, ctx.parts, ctx.autocast = step, parts, _core.get_autocast()
        ctx.save_for_backward(inputs, *stacks, *weights)
        return stacks

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> tuple[Tensor | None, ...]:
        inputs, *others = ctx.saved_tensors
        stacks, weights = others[: ctx.parts], others[ctx.parts :]
        step = autocast(ctx.autocast, enabled=ctx.autocast is not None)(ctx.step)
        input_grads = _core.full(inputs.shape, 0, inputs.dtype, inputs.device)
        weight_grads = [None if weight is None else zeros_like(weight) for weight in weights]

        def retreat(after: Tensor, carried: State) -> tuple[Tensor, State]:
            at = after - 1
            _, pull = vjp(step, inputs[at], tuple(stack[at] for stack in stacks), weights)
            input_grads[at], state_grads, terms = pull(carried)
            for total, term in zip(weight_grads, terms, strict=True):
                if total is not None:
                    total.add_(term)
            return at, tuple(grad + seed[at] for grad, seed in zip(state_grads, seeds, strict=True))

        last = as_operand(inputs.shape[0]), tuple(seed[-1] for seed in seeds)
        _, start_grads = while_loop(lambda loop: loop[0] > 0, lambda loop: retreat(*loop), last)
        return None, None, input_grads, *start_grads, *weight_grads


def _store(stacks: State, at: Tensor | int, state: State) -> None:
    for stack, part in zip(stacks, state, strict=True):
        stack[at] = part
