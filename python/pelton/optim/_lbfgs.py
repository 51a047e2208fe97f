"""Limited-memory BFGS (Liu and Nocedal, 1989)."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

from pelton import _core
from pelton._array import reductions
from pelton._array.creation import zeros_like
from pelton._array.dtypes import HALVES, widened
from pelton._core import Tensor
from pelton._messages import type_name
from pelton._state.modes import autocast, enable_grad, no_grad
from pelton.errors import DTypeError, ExecutionError, InvalidValueError
from pelton.optim._built_in import MASTER, BuiltInOptimizer, defaults_among, exact_weight
from pelton.optim._limits import ANY_NUMBER, NOT_NEGATIVE, Limits
from pelton.optim._line_search import Point, strong_wolfe
from pelton.optim._optimizer import Group, Params

# A step along which the slope has grown by less than this says nothing of the curvature.
_LEAST_CURVATURE = 1e-10


class LBFGS(BuiltInOptimizer):
    """A quasi-Newton method, which estimates the curvature from its last `history_size` steps.

    It takes one group of parameters, on one device. `line_search_fn` is None or "strong_wolfe". It branches on the
    loss, so its step cannot be compiled, though its closure can.
    """

    _limits: ClassVar = {
        **dict.fromkeys(("lr", "max_iter", "max_eval"), NOT_NEGATIVE),
        **dict.fromkeys(("tolerance_grad", "tolerance_change"), ANY_NUMBER),
        "history_size": Limits(lambda count: count >= 1 and count.is_integer(), "an integer of 1 or more"),
    }

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
        *,
        maximize: bool = False,
    ) -> None:
        max_eval = max_iter * 5 // 4 if max_eval is None else max_eval
        super().__init__(params, defaults_among(locals()))

    @no_grad()
    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        """Takes up to `max_iter` iterations, and returns the first result of `closure`.

        That clears the gradients, computes them anew and returns the loss. If it raises, the weights and the state are
        those of the last iteration that was completed.
        """
        if _core.is_tracing():
            raise ExecutionError(
                f"{self._name}: a step branches on the loss, so it cannot be compiled; jit its closure"
            )
        if not callable(closure):
            raise DTypeError(f"{self._name}: step needs a function that computes the loss, not {type_name(closure)}")
        (group,) = self.param_groups
        objective = _Objective(enable_grad()(closure), group, self.state)
        if not group["params"]:
            return objective.closure()
        first, loss, grad = objective.evaluate()
        state = self.state[group["params"][0]]
        state.setdefault("n_iter", 0)
        tolerance, iteration = group["tolerance_change"], 0
        while iteration < group["max_iter"] and not _largest(grad) <= group["tolerance_grad"]:
            iteration += 1
            new = _next_state(state, loss, grad, group)
            start = Point(0, loss, _dot(grad, new["d"]).item(), grad)
            if start.slope > -tolerance:
                state.update(new)
                break
            origin, reach = objective.position(), _largest(new["d"])
            if group["line_search_fn"] is not None:
                new["t"], loss, _, grad = objective.search(origin, new["d"], start, new["t"], reach)
            objective.move_to(origin + new["d"] * new["t"])
            state.update(new)
            if group["line_search_fn"] is None and iteration < group["max_iter"]:
                _, loss, grad = objective.evaluate()
            is_stuck = reach * abs(new["t"]) <= tolerance or abs(loss - start.loss) < tolerance
            if is_stuck or objective.evaluations >= group["max_eval"]:
                break
        return first

    def _check_settings(self, group: Group) -> None:
        super()._check_settings(group)
        if self.param_groups:
            raise InvalidValueError(f"{self._name}: takes only one parameter group")
        if (search := group["line_search_fn"]) not in (None, "strong_wolfe"):
            raise InvalidValueError(f"{self._name}: line_search_fn must be None or 'strong_wolfe', not {search!r}")


class _Objective:
    """The loss, as a function of all parameters in one vector."""

    def __init__(self, closure: Callable[[], Any], group: Group, states: dict[Tensor, dict[str, Any]]) -> None:
        self.closure, self._group, self._states = closure, group, states
        self._params: list[Tensor] = group["params"]
        self.evaluations = 0

    def evaluate(self) -> tuple[Any, float, Tensor]:
        """The closure's result, and the loss and the gradient to descend."""
        result = self.closure()
        if result is None:
            raise DTypeError("LBFGS: the closure must return the loss")
        grad = _joined([zeros_like(param) if param.grad is None else param.grad for param in self._params])
        loss, state = float(result), self._states[self._params[0]]
        self.evaluations += 1
        state["func_evals"] = state.get("func_evals", 0) + 1
        return (result, -loss, -grad) if self._group["maximize"] else (result, loss, grad)

    def position(self) -> Tensor:
        return _joined([exact_weight(param, self._states.get(param, {}).get(MASTER)) for param in self._params])

    def move_to(self, position: Tensor) -> None:
        end = 0
        for param in self._params:
            start, end = end, end + math.prod(param.shape)
            part = position[start:end].reshape(param.shape)
            if param.dtype in HALVES:
                self._states[param][MASTER] = _core.copy(part)
            param.copy_(part)

    def search(self, origin: Tensor, direction: Tensor, start: Point, guess: float, reach: float) -> Point:
        def evaluate(length: float) -> Point:
            self.move_to(origin + direction * length)
            _, loss, grad = self.evaluate()
            return Point(length, loss, _dot(grad, direction).item(), grad)

        try:
            return strong_wolfe(evaluate, start, guess, reach, self._group["max_eval"] - self.evaluations)
        except BaseException:
            self.move_to(origin)
            raise


def _next_state(state: dict[str, Any], loss: float, grad: Tensor, group: Group) -> dict[str, Any]:
    """The entries that an iteration changes, under PyTorch's keys: `d` is its direction, and `t` a first length."""
    new: dict[str, Any] = {"n_iter": state["n_iter"] + 1, "prev_loss": loss, "prev_flat_grad": grad}
    new["t"] = float(group["lr"])
    if new["n_iter"] == 1:
        new["t"] /= max(1.0, reductions.sum(abs(grad)).item())
        return new | {"d": -grad, "old_dirs": [], "old_stps": [], "ro": [], "H_diag": 1}
    new |= {key: state[key] for key in ("old_dirs", "old_stps", "ro", "H_diag")}
    change, step, size = grad - state["prev_flat_grad"], state["d"] * state["t"], int(group["history_size"])
    if (curvature := _dot(change, step)) > _LEAST_CURVATURE:
        for key, latest in (("old_dirs", change), ("old_stps", step), ("ro", 1 / curvature)):
            new[key] = [*new[key], latest][-size:]
        new["H_diag"] = curvature / _dot(change, change)

    # Two passes over the history multiply the gradient by the estimate of the inverse Hessian.
    history = [*zip(new["old_dirs"], new["old_stps"], new["ro"], strict=True)]
    direction, shares = -grad, list[Tensor]()
    for change, step, inverse in reversed(history):
        shares.insert(0, _dot(step, direction) * inverse)
        direction -= change * shares[0]
    direction *= new["H_diag"]
    for (change, step, inverse), share in zip(history, shares, strict=True):
        direction += step * (share - _dot(change, direction) * inverse)
    return new | {"d": direction, "al": shares + [None] * (size - len(shares))}


def _joined(tensors: list[Tensor]) -> Tensor:
    return _core.concat([widened(tensor).reshape(-1) for tensor in tensors], 0)


@autocast(enabled=False)
def _dot(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def _largest(x: Tensor) -> float:
    return float(reductions.max(abs(x))) if x.shape[0] else 0.0
