"""The optimizers whose update is a formula in tensor operations. All of a step runs as one fused program."""

from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, ClassVar, TypeAlias

from pelton._array.dtypes import HALVES, float32, float64, get_default_dtype, widened
from pelton._core import Device, DType, Tensor
from pelton._state.devices import CPU
from pelton._utils import pytree
from pelton.optim._built_in import MASTER, FirstOrderOptimizer, Work, exact_weight
from pelton.optim._limits import is_compound
from pelton.optim._optimizer import Group, Params
from pelton.optim._program import Program
from pelton.optim._scalar import Scalar

# The settings of a group, or the state of a parameter, as attributes. A number among them is a `Scalar`.
Values: TypeAlias = SimpleNamespace


class RuleOptimizer(FirstOrderOptimizer):
    # The settings that choose among formulas. A change of one gives a new program.
    _options: ClassVar[tuple[str, ...]] = ()
    # The numbers whose term is left out if they are zero. The rule then gets None.
    _switches: ClassVar[tuple[str, ...]] = ("weight_decay",)

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        super().__init__(params, defaults)
        self._program = Program(_step)

    @staticmethod
    def _rule(weight: Tensor, grad: Tensor, state: Values, given: Values) -> Tensor:
        """Gives the new weight, and assigns the new state. It reads nothing but its arguments.

        Half-precision weights come as float32, `maximize` has been applied, and `state.step` counts this step.
        """
        raise NotImplementedError

    def _apply(self, work: list[Work]) -> None:
        tensors, plans = [], []
        for group, gradients, settings in work:
            tensors.append(settings)
            entries = []
            # In this order one program serves whichever of a model's like parts, such as experts, have gradients.
            for param, grad in sorted(gradients, key=lambda pair: pair[0].shape):
                keys, state = self._state_keys(group, param), self.state[param]
                entries.append((*keys, MASTER) if param.dtype in HALVES else keys)
                tensors += [param, grad, *[state[key] for key in entries[-1]]]
            plans.append((pytree.flatten(self._numbers(group))[1], self._choices(group), entries))
        if any(gradients for _, gradients, _ in work):
            self._program(tensors, self._rule, self._scalars, plans)

    def _numbers(self, group: Group) -> dict[str, Any]:
        found = {key: tuple(group[key]) if is_compound(group[key]) else group[key] for key in self._limits}
        return found | {key: None for key in self._switches if key in found and found[key] == 0}

    def _choices(self, group: Group) -> dict[str, Any]:
        return {key: group[key] for key in self._options} | {"maximize": group.get("maximize", False)}

    def _settings(self, group: Group) -> Iterable[float]:
        return pytree.leaves(self._numbers(group))

    def _scalar_home(self, param: Tensor) -> tuple[DType, Device]:
        return float64 if get_default_dtype() is float64 else float32, CPU


def _step(tensors: list[Tensor], rule: Callable[..., Tensor], scalars: tuple[str, ...], plans: list[Any]) -> None:
    remaining = iter(tensors)
    for structure, choices, entries in plans:
        given = Values(**pytree.unflatten(structure, map(Scalar, next(remaining))), **choices)
        for keys in entries:
            param, grad = next(remaining), next(remaining)
            _update(rule, param, grad, dict(zip(keys, remaining, strict=False)), scalars, given)


def _update(
    rule: Callable[..., Tensor],
    param: Tensor,
    grad: Tensor,
    kept: dict[str, Tensor],
    scalars: tuple[str, ...],
    given: Values,
) -> None:
    master = kept.pop(MASTER, None)
    state = Values(**{key: Scalar(entry) if key in scalars else entry for key, entry in kept.items()})
    if "step" in kept:
        state.step += 1
    weight = rule(exact_weight(param, master), widened(-grad if given.maximize else grad), state, given)
    for key, entry in kept.items():
        entry.copy_(getattr(state, key).like(entry) if key in scalars else getattr(state, key))
    if master is not None:
        master.copy_(weight)
    param.copy_(weight)


def lerp(start: Tensor, end: Tensor, fraction: Scalar) -> Tensor:
    """It takes half the operations of `Tensor.lerp`, which is exact at the end too."""
    return start + (end - start) * fraction.like(start)


def mean_square(former: Tensor, x: Tensor, beta: Scalar) -> Tensor:
    """The next value of a running mean of squares. Once that has overflowed it stays infinite, and is never NaN."""
    return former * beta.like(x) + x * x * (1 - beta).like(x)  # type: ignore[no-any-return]


def with_decay(weight: Tensor, grad: Tensor, given: Values, is_decoupled: bool = False) -> tuple[Tensor, Tensor]:
    """Applies the weight decay: to the weight if it is decoupled, and otherwise to the gradient."""
    if given.weight_decay is None:
        return weight, grad
    if is_decoupled:
        return weight * (1 - given.lr * given.weight_decay), grad
    return weight, grad + weight * given.weight_decay
