"""Stages that are cut from one function's graph, at its marks or by cost."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from pelton import _core
from pelton._array.arguments import integer
from pelton._core import Tensor
from pelton._jit.arguments import Dynamic, flatten_call
from pelton._jit.function import CompiledFunction
from pelton._jit.trace import Host, Trace
from pelton._state.modes import no_grad
from pelton._utils.weak import WeakTable
from pelton.errors import InvalidValueError, UnsupportedError
from pelton.parallel._stages import Arguments, Grads, Pull, pull_through, takes_several

MOST_STAGES = 256


@contextmanager
def stage(number: int) -> Iterator[None]:
    """Marks the operations within it as a stage, counted from 0, for `Pipeline.split`. Elsewhere it does nothing.

    An unmarked operation joins the first stage that needs its result, or else the last.
    """
    number = int(integer("stage", number))
    if not 0 <= number < MOST_STAGES:
        raise InvalidValueError(f"stage: the number must be from 0 to {MOST_STAGES - 1}, not {number}")
    former = _core.trace_stage(number)
    try:
        yield
    finally:
        _core.trace_stage(former)


class Passage(NamedTuple):
    """An item between two stages."""

    trace: Trace
    item: _core.Item


class Cut(CompiledFunction):
    """It keeps a trace for each kind of item, as `jit` does, and the stages of each trace."""

    def __init__(self, function: Callable[..., Any], example: Arguments, count: int, dynamic: Dynamic | None) -> None:
        super().__init__(function, dynamic)
        self._example, self._spreads = example, takes_several(function)
        self._stages = WeakTable[_core.Executable, _core.Staged]()
        leaves, structure = flatten_call((*example,), {})
        with no_grad():
            trace, _ = self._find(leaves, structure, lambda trace: None, listed=False)
            self.count = trace.program.marked_stages or count
            self.texts = self._staged(self.begin(example).trace, [], []).texts

    def begin(self, value: Any) -> Passage:
        is_spread = isinstance(value, tuple) and (self._spreads or type(value) is Arguments)
        leaves, structure = flatten_call((*value,) if is_spread else (value,), {})

        def begin(trace: Trace) -> _core.Item | Exception:
            if isinstance(tensors := trace.operands(leaves, True), Exception):
                return tensors
            sizes = trace.signature.sizes(leaves)
            item = self._staged(trace, tensors, sizes).begin(tensors, sizes, Host(trace.callbacks, []))
            return trace.error(item) if isinstance(item, _core.Mismatch) else item

        return Passage(*self._find(leaves, structure, begin, listed=False))

    def _staged(self, trace: Trace, tensors: list[Tensor], sizes: Any) -> _core.Staged:
        if (staged := self._stages.get(trace.program)) is not None:
            return staged
        if trace.rebindings:
            raise UnsupportedError(
                f"Pipeline.split: the function binds {trace.rebindings[0].place.label} to a new tensor, which the "
                "next item would need too early; change it in place with copy_, or give the stages as a list"
            )
        return self._stages.add(trace.program, _core.Staged(trace.program, self.count, tensors, sizes))

    def __reduce__(self) -> tuple[Any, ...]:
        return Cut, (self._function, self._example, self.count, self._parameters.dynamic)

    def _count(self, reason: str) -> None:
        """Items are expected to differ in their sizes."""


class CutStage:
    def __init__(self, cut: Cut, number: int) -> None:
        self._cut, self._number = cut, number

    def _forward(self, value: Any) -> Passage:
        passage: Passage = self._cut.begin(value) if self._number == 0 else value
        passage.item.forward(self._number)
        return passage

    def run(self, value: Any) -> Any:
        with no_grad():
            passage = self._forward(value)
        if self._number < self._cut.count - 1:
            return passage
        return passage.trace.results.assemble([result for result, _ in passage.item.results()])

    def run_to_train(self, value: Any) -> tuple[Any, Pull]:
        passage, is_last = self._forward(value), self._number == self._cut.count - 1
        results = [Tensor(*result) for result in passage.item.results()] if is_last else []
        output = passage.trace.results.assemble(results) if is_last else passage

        def pull(grads: Grads) -> Grads:
            if is_last:
                pull_through(output, grads)
                passage.item.seed([result.grad for result in results])
            passage.item.backward(self._number)
            return []

        return output, pull
