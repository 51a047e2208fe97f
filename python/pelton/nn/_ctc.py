"""Connectionist temporal classification: the loss of a sequence of labels whose timing is unknown.

A target of n labels has 2n + 1 states: its labels, with a blank before and after each. A path through the states emits
one symbol at each step, and the loss is minus the log-probability of all paths together.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

from pelton import _core
from pelton._array.creation import as_operand
from pelton._array.dtypes import int64, widened
from pelton._core import Tensor, ops
from pelton.errors import DTypeError, InvalidValueError, UnsupportedError
from pelton.nn._arguments import check_shape
from pelton.nn._loss_layers import _Loss
from pelton.nn._losses import reduced

_Lengths: TypeAlias = Tensor | Sequence[int]


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: _Lengths,
    target_lengths: _Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """The loss of `targets`, padded to (batch, labels) or joined in a vector, under (steps, [batch,] classes).

    A mean first divides each loss by its target's length. A target that cannot fit its input has an infinite loss, or
    with `zero_infinity` none. As in PyTorch, the gradient is right only behind a `log_softmax`, and has no gradient.
    """
    if log_probs.ndim not in (2, 3) or not 0 <= blank < log_probs.shape[-1]:
        raise InvalidValueError(
            f"ctc_loss: needs (steps, [batch,] classes) with the blank {blank} among them, not {log_probs.shape}"
        )
    x = widened(log_probs if log_probs.ndim == 3 else log_probs[:, None])
    steps = _lengths("input_lengths", input_lengths, x.shape[1], x.shape[0])
    counts = _lengths("target_lengths", target_lengths, x.shape[1], targets.shape[-1] if targets.ndim else 0)
    symbols = _core.check_indices(_symbols(targets.astype(int64), counts, blank), x.shape[2])
    losses, grad = _losses_and_gradient(x.detach(), symbols, steps, 2 * counts, x.requires_grad)
    if zero_infinity:
        grad = None if grad is None else _core.where(losses[:, None] == math.inf, 0, grad)
        losses = _core.where(losses == math.inf, 0, losses)
    if grad is not None:
        (losses,) = _core.record([x], [losses], [], lambda seeds, *_: [_scaled(grad, seeds[0])])
    losses = losses / counts.clamp(min=1) if reduction == "mean" else losses
    return reduced("ctc_loss", losses.reshape(log_probs.shape[1:-1]), reduction, (log_probs.swapaxes(0, -2),))


def _scaled(grad: Tensor, seed: Tensor | None) -> Tensor | None:
    if _core.is_grad_enabled():
        raise UnsupportedError("ctc_loss: its gradient cannot be differentiated; leave out create_graph")
    return None if seed is None else grad * seed[:, None]


def _lengths(name: str, given: _Lengths, batch: int, most: int) -> Tensor:
    lengths = as_operand(given)
    if lengths.dtype.is_floating_point:
        raise DTypeError(f"ctc_loss: {name} must be integers, not {lengths.dtype.name}")
    lengths = lengths.reshape(lengths.numel()).astype(int64)
    check_shape("ctc_loss", name, lengths, (batch,))
    problem = f"ctc_loss: {name} must be from 0 to the length that there is room for"
    return _core.require(lengths, (lengths >= 0) & (lengths <= most), problem)


def _symbols(targets: Tensor, counts: Tensor, blank: int) -> Tensor:
    """What each state emits, as (batch, states). The states past a target's end emit blanks."""
    if targets.ndim == 1:
        # A trace cannot read the longest length, and makes room for all labels.
        width = targets.shape[0] if _core.is_tracing() else int(counts.max())
        starts = _core.scan("sum", counts, 0) - counts
    else:
        check_shape("ctc_loss", "the targets", targets, (counts.shape[0], *targets.shape[-1:]))
        width = targets.shape[1]
        starts = _core.arange(counts.shape[0]) * width
    states, total = _core.arange(2 * width + 1), targets.numel()
    is_label = (states % 2 == 1) & (states < 2 * counts[:, None])
    starts = _core.require(starts, starts + counts <= total, "ctc_loss: target_lengths add up to more than the targets")
    places = _core.where(is_label, starts[:, None] + states // 2, total)
    return _core.take(_core.concat([targets.reshape(total), _core.full((1,), blank, int64)], 0), places, 0)


def _arrivals(emissions: Tensor, symbols: Tensor) -> Tensor:
    """A path may jump over a blank, unless it separates two equal labels."""
    two_back = _core.take(symbols, (_core.arange(symbols.shape[1]) - 2).clamp(min=0), 1)
    return ops.ctc_arrivals(emissions, symbols != two_back)


def _losses_and_gradient(
    x: Tensor, symbols: Tensor, steps: Tensor, last: Tensor, needs_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    # One more step lets the paths that end in the last label arrive at the last state.
    emissions = _core.take_along_axis(x, symbols[None], 2)
    forward = _arrivals(_core.concat([emissions, _core.full((1, *symbols.shape), 0, x.dtype)], 0), symbols)
    losses = -forward[steps, _core.arange(x.shape[1]), last]
    if not (needs_gradient and _core.is_grad_enabled()):
        return losses, None

    # The same recursion on the mirrored problem gives the probability of finishing from each state.
    steps_left = (steps - 1 - _core.arange(x.shape[0])[:, None])[..., None]
    states_left = last[:, None] - _core.arange(symbols.shape[1])

    def mirrored(table: Tensor) -> Tensor:
        table = _core.take_along_axis(table, steps_left.clamp(min=0), 0)
        return _core.take_along_axis(table, states_left.clamp(min=0)[None], 2)

    backward = mirrored(_arrivals(mirrored(emissions), _core.take_along_axis(symbols, states_left.clamp(min=0), 1)))
    # Each step's shares add up to one. A softmax makes sure of it, and so cancels much of the recursions' rounding.
    shares = ops.softmax(_core.where(states_left >= 0, forward[:-1] + emissions + backward, -math.inf), 2, False)
    return losses, _core.where(steps_left >= 0, _core.put_along_axis(x.exp(), symbols[None], -shares, 2, True), 0)


class CTCLoss(_Loss):
    """`functional.ctc_loss` as a layer."""

    def __init__(self, blank: int = 0, reduction: str = "mean", zero_infinity: bool = False) -> None:
        super().__init__(reduction=reduction)
        self.blank, self.zero_infinity = blank, zero_infinity

    def forward(self, log_probs: Tensor, targets: Tensor, input_lengths: _Lengths, target_lengths: _Lengths) -> Tensor:
        return ctc_loss(
            log_probs, targets, input_lengths, target_lengths, self.blank, self.reduction, self.zero_infinity
        )
