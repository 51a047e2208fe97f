"""A line search for the strong Wolfe conditions (Nocedal and Wright, chapter 3), with PyTorch's choices."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pelton._core import Tensor

# The share of the promised decrease that a step must give, and the share of the first slope that may remain.
_DECREASE, _CURVATURE = 1e-4, 0.9
# The search ends when no weight differs by this much between the ends of its interval.
_RESOLUTION = 1e-9


class Point(NamedTuple):
    """What the objective is after a step of some length along the line."""

    length: float
    loss: float
    slope: float
    grad: Tensor


def strong_wolfe(evaluate: Callable[[float], Point], start: Point, guess: float, reach: float, budget: int) -> Point:
    """A point that is low and flat enough, or the best of `budget` tries after `guess`.

    `reach` is the most that a weight moves in a step of length 1.
    """

    def is_too_high(point: Point) -> bool:
        return point.loss > start.loss + _DECREASE * point.length * start.slope

    def is_flat(point: Point) -> bool:
        return abs(point.slope) <= -_CURVATURE * start.slope

    # Go further until a good point is found, or must lie between the last two.
    previous, point, tries = start, evaluate(guess), 0
    while tries < budget and not is_too_high(point) and not (tries > 1 and point.loss >= previous.loss):
        if is_flat(point):
            return point
        if point.slope >= 0:
            break
        nearest = point.length + 0.01 * (point.length - previous.length)
        previous, point, tries = point, evaluate(_minimum(previous, point, nearest, 10 * point.length)), tries + 1

    ends, was_at_edge = [previous if tries < budget else start, point], False
    low = _lower(ends)
    for _ in range(tries, budget):
        left, right = sorted(end.length for end in ends)
        if (right - left) * reach < _RESOLUTION:
            break
        length, margin = _minimum(ends[0], ends[1], left, right), 0.1 * (right - left)
        is_at_edge = not left + margin <= length <= right - margin
        # A second try in a row near an end would hardly shorten the interval.
        if is_at_edge and (was_at_edge or not left < length < right):
            length, is_at_edge = min(max(length, left + margin), right - margin), False
        point, was_at_edge, high = evaluate(length), is_at_edge, 1 - low
        if is_too_high(point) or point.loss >= ends[low].loss:
            ends[high] = point
            low = _lower(ends)
        elif is_flat(point):
            return point
        else:
            if point.slope * (ends[high].length - ends[low].length) >= 0:
                ends[high] = ends[low]
            ends[low] = point
    return ends[low]


def _lower(ends: list[Point]) -> int:
    return 0 if ends[0].loss <= ends[1].loss else 1


@np.errstate(all="ignore")
def _minimum(a: Point, b: Point, least: float, most: float) -> float:
    """Where the cubic through two points and their slopes is lowest, within bounds. Their middle if it has no dip."""
    a, b = (a, b) if a.length <= b.length else (b, a)
    width = np.float64(b.length - a.length)
    bend = a.slope + b.slope - 3 * (b.loss - a.loss) / width
    root = np.sqrt(bend * bend - a.slope * b.slope)
    best = float(b.length - width * (b.slope + root - bend) / (b.slope - a.slope + 2 * root))
    return (least + most) / 2 if math.isnan(best) else min(max(best, least), most)
