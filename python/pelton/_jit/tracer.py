"""Runs a function once without values, and makes a `Trace` of it."""

import gc
import os
import threading
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from pelton import _core
from pelton._core import Tensor
from pelton._jit.arguments import Parameters, Signature, unflatten_call
from pelton._jit.changes import Changes, Output
from pelton._jit.explorer import Explorer
from pelton._jit.history import History
from pelton._jit.locks import Claim
from pelton._jit.places import Place
from pelton._jit.trace import Copied, Results, Trace
from pelton._jit.values import original, same_value
from pelton._jit.watcher import Watcher
from pelton._tracing import numbers, session
from pelton._utils import pytree
from pelton._utils.cleanup import with_cleanup
from pelton.errors import ExecutionError, UnsupportedError
from pelton.nn import Module


def trace_call(
    function: Callable[..., Any],
    parameters: Parameters,
    history: History | None,
    leaves: list[Any],
    structure: pytree.Structure,
    opens_arguments: bool = False,
) -> Trace:
    """The caller holds `Locks.tracing`. Without a history, the trace is one to export and not to call.

    What a trace leaves open is a matter of speed alone. So where it cannot leave it open, it starts again without.
    It also starts again if the function turns out to change a tensor that it reaches through a view as well, or to
    ask for the class of a tensor while a `Parameter` is among its arguments.
    """
    is_called, history, shared_bases = bool(history), history or History(), list[Tensor]()
    while True:
        tracer, outgrown = _Tracer(history, is_called, opens_arguments, shared_bases), _core.outgrown_sizes()
        try:
            trace = tracer.trace(function, parameters, leaves, structure)
        except Exception as error:
            if _core.outgrown_sizes() == outgrown and not tracer.watcher.opened:
                raise
            if _core.outgrown_sizes() == outgrown:
                return _trace_without_inputs(
                    tracer, lambda: trace_call(function, parameters, history, leaves, structure)
                )
            if history.has_fixed_sizes or not is_called:
                raise UnsupportedError(
                    "jit: the formula of a size that stays open has become too long to follow; declare fewer sizes "
                    "as dynamic, or compile the parts before and after a size that depends on data apart"
                ) from error
        else:
            if trace.signature.takes_plain_tensors and any(
                type(leaves[at]) is not Tensor for at, _ in trace.signature.tensors
            ):
                continue
            if tracer.unshared_bases and not shared_bases:
                shared_bases = tracer.unshared_bases
                continue
            can_fix_sizes = is_called and not history.has_fixed_sizes
            if tracer.needs_fixed_sizes and not can_fix_sizes:
                raise UnsupportedError(
                    "jit: a matrix whose size stays open cannot be changed through its diagonal, or after that was "
                    "taken; index it with pt.arange(n) along both axes instead"
                )
            if not can_fix_sizes or (_core.outgrown_sizes() == outgrown and not tracer.needs_fixed_sizes):
                return trace
        history.has_fixed_sizes = True


def _trace_without_inputs(failed: "_Tracer", trace: Callable[[], Trace]) -> Trace:
    """If this fails too, the numbers were not at fault, and may be inputs again."""
    history, opened = failed.watcher.history, failed.watcher.opened
    history.fixed |= opened
    try:
        return trace()
    except BaseException as error:
        history.fixed -= opened
        error.__suppress_context__ = True
        raise


class _Tracer:
    def __init__(self, history: History, is_called: bool, opens_arguments: bool, shared_bases: list[Tensor]) -> None:
        # The bases whose views stay views in this trace, and those whose views should have.
        self._shared_bases, self.unshared_bases = shared_bases, list[Tensor]()
        self._is_called, self._opens_arguments, self._claim = is_called, opens_arguments, Claim()
        self.watcher = Watcher(history, self._claim)
        self._explorer = Explorer(self.watcher)
        self._changes: Changes
        self._check_backward: Callable[[], None]
        self._has_seen_all = self.needs_fixed_sizes = False

    def undo(self) -> None:
        """It works from any moment of the trace, and can be repeated."""
        self._explorer.stop()
        self.watcher.undo()
        _at_work.pop(self, None)

    def trace(
        self, function: Callable[..., Any], parameters: Parameters, leaves: list[Any], structure: pytree.Structure
    ) -> Trace:
        history, explorer, results = self.watcher.history, self._explorer, Results(None, [])
        signature = Signature(structure, takes_plain_tensors=self._opens_arguments and history.tests_tensor_classes)
        modes, outer = (_core.is_grad_enabled(), _core.get_autocast()), session.current.session

        def work() -> tuple[_core.Executable, list[Tensor]]:
            _at_work[self], session.current.session = threading.get_ident(), explorer
            # The backward pass is traced after `_run`, and its hooks and custom Functions read Python's state too.
            traced = _core.trace_function(lambda: self._run(function, parameters, leaves, signature, results))
            self._has_seen_all = explorer.finish()
            if traced[0].has_backward:
                self._check_backward()
            return traced

        def clean_up() -> None:
            session.current.session = outer
            self.undo()

        program, tensors = self._claim.hold(lambda: with_cleanup(work, clean_up))
        self.unshared_bases = program.shared_bases(tensors)
        if explorer.fault is not None:
            raise explorer.fault
        if self.watcher.opened and (explorer.tests_number_types or _holds_open_number(explorer.callbacks)):
            raise UnsupportedError("jit: the function needs its numbers as they are")

        labels = {position: f"the argument {signature.names[at]}" for at, position in signature.tensors}
        supplied = {*labels, *explorer.computed}
        places = self._changes.locate(tensors, supplied.__contains__)
        for place in reversed(places):
            if any(position is not None for position in place.positions):
                for path, position in zip(place.paths(), place.positions, strict=True):
                    if position is not None and (position not in labels or path == place.label):
                        labels[position] = path
        rebound = {rebinding.place for rebinding in self._changes.rebindings}
        steady, moving = ([place for place in places if (place in rebound) is moves] for moves in (False, True))
        if explorer.compares_identities:
            for place in steady:
                place.guard_unused_tensors()
        if explorer.tests_tensor_classes:
            history.tests_tensor_classes, signature.takes_plain_tensors = True, self._opens_arguments
            for place in steady:
                place.guard_tensor_classes()
        held = {position for place in steady for position in place.positions}
        supplied.update(position for place in moving for position in place.positions if position not in held)  # type: ignore[misc]
        return Trace(
            program,
            signature,
            results,
            hidden=[None if position in supplied else tensor for position, tensor in enumerate(tensors)],
            labels=[labels.get(position, "a tensor that the function closes over") for position in range(len(tensors))],
            function=function,
            modes=modes,
            computed=explorer.computed,
            guards=explorer.guards,
            callbacks=explorer.callbacks,
            steady=steady,
            moving=moving,
            rebindings=self._changes.rebindings,
            is_reusable=self._has_seen_all and self._changes.can_be_repeated,
        )

    def _run(
        self,
        function: Callable[..., Any],
        parameters: Parameters,
        leaves: list[Any],
        signature: Signature,
        results: Results,
    ) -> list[Output]:
        _core.trace_share_bases(self._shared_bases)
        history, given = self.watcher.history, []
        for leaf, (name, dynamic) in zip(leaves, parameters.describe(signature.structure), strict=True):
            is_input = self._opens_arguments and bool(history.inputs(name))
            given.append(signature.declare(leaf, name, None if history.has_fixed_sizes else dynamic, is_input))
            if numbers.is_host_number(given[-1]):
                self.watcher.opened.add(name)
            elif given[-1] is leaf:
                given[-1] = self.watcher.stand_in_for_argument(leaf, f"the argument {name}")
        args, kwargs = unflatten_call(signature.structure, given)
        self.watcher.ignore((args, kwargs))
        self._explorer.start([function, *(leaf for leaf in leaves if not isinstance(leaf, Tensor))])
        returned = function(*args, **kwargs)
        return self._explorer.unobserved(self._finish, returned, results, given, (args, kwargs or None), signature)

    def _finish(
        self, returned: Any, results: Results, given: list[Any], call: Any, signature: Signature
    ) -> list[Output]:
        self._explorer.follow_imports()
        self.needs_fixed_sizes = not all(_core.hold_one_value(*pair) for pair in self._explorer.unchanging)
        if not all(_core.hold_one_value(*pair) for pair in self._explorer.picks.items()):
            raise UnsupportedError(
                "jit: the function changes x[i] in place, where i is a tensor, and that would not reach x; assign to "
                "x[i] or x[i, j] itself, or change a clone"
            )
        _check_containers_unchanged(given, signature.structure, call)
        leaves, results.structure = pytree.flatten(returned)
        tensors = _split_results(leaves, results.leaves, self._explorer.reach.is_old)
        self._changes = Changes(self.watcher, self._explorer.reach, self._is_called)
        self._check_backward = self._explorer.forbid_changes(_in_backward)
        return [(tensor, None) for tensor in tensors] + self._changes.outputs


# The tracers that are at work, with their threads.
_at_work: dict[_Tracer, int] = {}


def _undo_traces_of_other_threads() -> None:
    for tracer, thread in reversed([*_at_work.items()]):
        if thread != threading.get_ident():
            tracer.undo()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_undo_traces_of_other_threads)


def _in_backward(place: Place) -> str:
    return (
        f"jit: a hook or a custom Function changes {place.label} in the backward pass, which a later backward() cannot "
        "repeat; call backward() inside the compiled function, or make the change in pt.host_callback"
    )


def _split_results(returned: list[Any], kinds: list[Any], is_old: Callable[[object], bool]) -> list[Tensor]:
    tensors = []
    for leaf in returned:
        if isinstance(leaf, Tensor):
            kinds.append("tensor")
            tensors.append(leaf)
        elif numbers.is_open(leaf):
            kinds.append("number")
            tensors.append(numbers.as_tensor(leaf))
        elif type(leaf) in (np.ndarray, set, bytearray) and not is_old(leaf):
            kinds.append(Copied((leaf,)))
        else:
            kinds.append((original(leaf),))
    return tensors


def _check_containers_unchanged(given: list[Any], structure: pytree.Structure, call: Any) -> None:
    leaves, now = pytree.flatten(call)
    if now != structure or not all(map(same_value, given, leaves)):
        raise ExecutionError(
            "jit: the function changed a list, dict or dataclass among its arguments, of which it has only a copy; "
            "return the new values, or change the tensors in place"
        )


def _holds_open_number(callbacks: Iterable[Any]) -> bool:
    """A callback runs later and on another thread, where an input that it closes over has no value."""
    visited, pending = set(), [*callbacks]
    while pending:
        value = pending.pop()
        if numbers.is_host_number(value):
            return True
        if id(value) not in visited and not issubclass(type(value), type | ModuleType | Module | Tensor):
            visited.add(id(value))
            is_function = type(value) is FunctionType
            pending += (value.__closure__, value.__defaults__) if is_function else gc.get_referents(value)
    return False
