"""Stages that work on successive items at the same time."""

import contextvars
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from pelton import _core
from pelton._core import Device, Tensor
from pelton._failures import restated
from pelton._jit.arguments import Dynamic
from pelton._messages import type_name
from pelton._state.devices import default_device, get_default_device
from pelton._state.modes import enable_grad
from pelton.errors import DTypeError, InvalidValueError, UnsupportedError
from pelton.nn import Module
from pelton.parallel import _batches
from pelton.parallel._batches import Batch
from pelton.parallel._crew import Crew
from pelton.parallel._cut import MOST_STAGES, Cut, CutStage
from pelton.parallel._objective import objective_of
from pelton.parallel._stages import Arguments, Called, Grads, Pull, Stage


@dataclass(slots=True)
class _Item:
    value: Any
    context: contextvars.Context = field(default_factory=contextvars.copy_context)


@dataclass(slots=True)
class _Microbatch(_Item):
    pulls: list[Pull] = field(default_factory=list)
    grads: Grads = field(default_factory=list)


class Pipeline:
    """Each stage runs on a thread and a stream of its own, and sees the items in order.

    A stage gets what the one before it returned; a tuple is spread if the stage has several parameters. With `devices`,
    one for each stage, its tensors are moved there first. At most `in_flight` items are on their way at once.
    """

    def __init__(
        self, stages: Iterable[Callable[..., Any]], devices: Iterable[Device | str] | None = None, in_flight: int = 2
    ) -> None:
        functions = list(stages) if isinstance(stages, Iterable) else []
        if not isinstance(stages, Iterable) or not all(map(callable, functions)):
            raise DTypeError("Pipeline: needs a list of functions or Modules; to cut up one, use Pipeline.split")
        self._arrange(len(functions), devices, in_flight)
        for function, device in zip(functions, self._devices, strict=True):
            # The CPU's devices share their memory, so there the weights can stay where they are.
            if isinstance(function, Module) and device is not None and device.type != "cpu":
                function.to(device)
        pairs = enumerate(zip(functions, self._devices, strict=True))
        self._stages: list[Stage] = [Called(function, device, at == 0) for at, (function, device) in pairs]
        self._texts = [repr(function) for function in functions]

    def _arrange(self, count: int, devices: Iterable[Device | str] | None, in_flight: int) -> None:
        if not 1 <= count <= MOST_STAGES:
            raise InvalidValueError(f"Pipeline: needs from 1 to {MOST_STAGES} stages, not {count}")
        self._devices: list[Device | None] = [None] * count
        if devices is not None:
            self._devices = [*_batches.device_list("Pipeline", devices)]
        if len(self._devices) != count:
            raise InvalidValueError(f"Pipeline: {count} stages need as many devices, not {len(self._devices)}")
        self._in_flight = _batches.count("Pipeline", "in_flight", in_flight)

    @classmethod
    def split(
        cls,
        fn: Callable[..., Any],
        example_args: Any,
        stages: int = 2,
        devices: Iterable[Device | str] | None = None,
        in_flight: int = 2,
        dynamic: Dynamic | None = None,
    ) -> Self:
        """Compiles a function or a Module in stages: at its `stage` marks, or else in `stages` parts of equal cost.

        It is traced again for items of other sizes, unless `dynamic` names those as for `jit`.
        """
        _check_not_tracing()
        example = Arguments(example_args if isinstance(example_args, tuple | list) else [example_args])
        count = _batches.count("Pipeline.split", "stages", stages)
        if count > MOST_STAGES:
            raise InvalidValueError(f"Pipeline.split: needs at most {MOST_STAGES} stages, not {count}")
        cut, pipeline = Cut(fn, example, count, dynamic), cls.__new__(cls)
        pipeline._arrange(cut.count, devices, in_flight)
        pipeline._stages, pipeline._texts = [CutStage(cut, at) for at in range(cut.count)], cut.texts
        return pipeline

    def __len__(self) -> int:
        """The number of stages."""
        return len(self._stages)

    def text(self) -> str:
        """What each stage runs."""
        return "\n".join(f"stage {at}: {text}" for at, text in enumerate(self._texts))

    def map(self, iterable: Iterable[Any]) -> Iterator[Any]:
        """The result for each item, in order. The source may be endless, and the caller may leave early.

        If a stage fails, the earlier items' results still come, and then one error that names the stage and the item.
        """
        _check_not_tracing()
        if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
            raise DTypeError(f"Pipeline.map: needs an iterable of items, not {type_name(iterable)}")
        return self._results(iter(iterable), _core.Conveyor(self._devices, None))

    def _results(self, source: Iterator[Any], conveyor: _core.Conveyor) -> Iterator[Any]:
        def forward(at: int, item: _Item) -> _Item:
            item.value = item.context.run(self._stages[at].run, item.value)
            return item

        feeder = _Feeder(source, conveyor)
        with self._serving(conveyor, forward, forward):
            feeder.feed(self._in_flight)
            while (item := _next(conveyor, "item")) is not None:
                yield item.value
                feeder.feed(1)
        if feeder.failure is not None:
            raise feeder.failure

    def run(self, *inputs: Any, loops: int = 1) -> Any:
        """Sends the same inputs through exactly `loops` times, and returns the last result."""
        items = itertools.repeat(Arguments(inputs), _batches.count("Pipeline.run", "loops", loops))
        return deque(self.map(items), maxlen=1)[0]

    def train_step(
        self,
        x: Any,
        y: Any,
        loss_fn: Callable[[Any, Any], Tensor],
        microbatches: int = 4,
        weigh: Callable[[Any], Any] | None = None,
    ) -> Tensor:
        """`loss_fn(output, y)` for a whole batch, whose gradients it adds to `.grad`. The batch goes through in parts.

        If `loss_fn` is one of Pelton's losses, as a layer, a function or a `functools.partial`, each stage alternates
        forward and backward passes, and holds the activations of at most as many parts as there are stages. The same
        holds for any other mean over the rows if `weigh(y)` gives its divisor. Any other loss is computed once on the
        joined outputs, so the stages hold the activations of all parts. If it fails, each `.grad` is as it was.
        """
        _check_not_tracing()
        batch = Batch("train_step", (x, y))
        count = max(1, min(_batches.count("train_step", "microbatches", microbatches), batch.rows))
        last, objective = len(self._stages) - 1, objective_of(loss_fn, batch, count, weigh)
        unjudged: list[_Microbatch] = []

        def forward(at: int, part: _Microbatch) -> _Microbatch:
            part.value, pull = part.context.run(self._stages[at].run_to_train, part.value)
            part.pulls.append(pull)
            if at == last:
                unjudged.append(part)
                if not objective.needs_all_outputs or len(unjudged) == len(objective.parts):
                    turn_around()
            return part

        def turn_around() -> None:
            grads = objective.gradients([part.value for part in unjudged], self._devices[last])
            for part, own in zip(unjudged, grads, strict=True):
                part.value, part.grads = None, own
            unjudged.clear()

        def backward(at: int, part: _Microbatch) -> _Microbatch:
            part.grads = part.context.run(part.pulls.pop(), part.grads)
            return part

        with enable_grad():
            conveyor = _core.Conveyor(self._devices, (len(objective.parts), not objective.needs_all_outputs))
        for part in objective.parts:
            conveyor.feed(_Microbatch(part.tree[0]))
        try:
            with self._serving(conveyor, forward, backward):
                while _next(conveyor, "microbatch") is not None:
                    pass
            return objective.loss()
        except BaseException:
            conveyor.roll_back()
            raise

    @contextmanager
    def _serving(self, conveyor: _core.Conveyor, *works: Callable[[int, Any], Any]) -> Iterator[None]:
        """Runs a thread for each stage during the block, and waits for all of them at its end."""
        present = get_default_device()

        def serve(at: int) -> None:
            is_called = isinstance(self._stages[at], Called)
            with default_device((is_called and self._devices[at]) or present):
                conveyor.serve(at, *(partial(work, at) for work in works))

        crew = Crew(serve, len(self._stages))
        try:
            crew.start()
            yield
        finally:
            conveyor.stop()
            crew.join()


class _Feeder:
    """Takes items from the source on the caller's thread. The source's own error waits for the earlier results."""

    def __init__(self, source: Iterator[Any], conveyor: _core.Conveyor) -> None:
        self._source, self._conveyor, self._is_open = source, conveyor, True
        self.failure: Exception | None = None

    def feed(self, count: int) -> None:
        while count and self._is_open:
            try:
                self._is_open, count = self._conveyor.feed(_Item(_batches.snapshot(next(self._source)))), count - 1
            except Exception as error:
                self._is_open, self.failure = False, None if isinstance(error, StopIteration) else error
                self._conveyor.close()


def _next(conveyor: _core.Conveyor, what: str) -> Any:
    outcome = conveyor.next()
    if outcome is None or len(outcome) == 1:
        return outcome and outcome[0]
    stage, number, cause = outcome
    raise restated(cause, f"stage {stage} failed on {what} {number}: {cause}")


def _check_not_tracing() -> None:
    if _core.is_tracing():
        raise UnsupportedError("a Pipeline cannot run inside jit; compile its stages instead")
