"""The optimizers whose update is a kernel of the runtime."""

from collections.abc import Sequence
from typing import TypeAlias

from pelton import _core
from pelton._array.dtypes import HALVES
from pelton._core import Tensor
from pelton.optim._built_in import MASTER, FirstOrderOptimizer, Gradients, Work
from pelton.optim._built_in import as_settings as as_settings
from pelton.optim._optimizer import Group

# A parameter, its master copy or None, the rest of its state, and its gradient.
Operands: TypeAlias = tuple[Tensor, Tensor | None, Sequence[Tensor], Tensor]
# The name of a kernel, its settings, and what it updates.
Update: TypeAlias = tuple[str, Tensor, list[Operands]]


class FusedOptimizer(FirstOrderOptimizer):
    def _apply(self, work: list[Work]) -> None:
        _core.optimizer_step([update for each in work for update in self._updates(*each)])

    def _updates(self, group: Group, gradients: Gradients, settings: Tensor) -> list[Update]:
        raise NotImplementedError

    def _operands(self, group: Group, gradients: Gradients) -> list[Operands]:
        operands: list[Operands] = []
        for param, grad in gradients:
            state = self.state.get(param, {})
            master = state[MASTER] if param.dtype in HALVES else None
            entries = [state[key] for key in self._state_keys(group, param)]
            operands.append((param, master, entries, -grad if group["maximize"] else grad))
        return operands
