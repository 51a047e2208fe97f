"""One trace of a function: its program, and all that a call must check and do around it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count, starmap
from typing import Any, TypeAlias

from pelton import _core
from pelton._array.dtypes import get_default_dtype
from pelton._core import Device, Tensor
from pelton._jit.arguments import Signature, unflatten_call
from pelton._jit.guards import Guards
from pelton._jit.locks import with_claim_on
from pelton._jit.places import Place, Rebinding
from pelton._jit.values import same_value
from pelton._state.devices import get_default_device
from pelton._tracing import session
from pelton._utils import pytree
from pelton._utils.caching import cached_property
from pelton._utils.cleanup import with_cleanup
from pelton.errors import ExecutionError, InvalidValueError

# The results of a run that has been queued, and the token that waits for it.
Started: TypeAlias = tuple[list[Tensor], _core.Token]


class Copied(tuple[Any]):
    """Holds a constant result that the caller may change, such as an array, and gives a copy of it to each call."""

    def __getitem__(self, at: Any) -> Any:
        return super().__getitem__(at).copy()


@dataclass
class Results:
    """How the function's value is made of the program's results."""

    structure: pytree.Structure
    # For each leaf: "tensor", "number" (the item of the next result), or a 1-tuple that holds a constant.
    leaves: list[Any]

    @property
    def count(self) -> int:
        return sum(isinstance(leaf, str) for leaf in self.leaves)

    def assemble(self, results: list[Tensor]) -> Any:
        fresh = iter(results)
        leaves = [
            next(fresh) if kind == "tensor" else next(fresh).item() if kind == "number" else kind[0]
            for kind in self.leaves
        ]
        return pytree.unflatten(self.structure, leaves)


@dataclass
class Trace:
    program: _core.Executable
    signature: Signature
    results: Results
    # By position: the hidden tensors as they were traced, and None for those that each call supplies.
    hidden: list[Tensor | None]
    labels: list[str]
    # None if it was loaded from a file.
    function: Callable[..., Any] | None = None
    modes: tuple[bool, _core.DType | None] = (False, None)
    default_device: Device = field(default_factory=get_default_device)
    default_dtype: _core.DType = field(default_factory=get_default_dtype)
    computed: dict[int, Callable[[], Tensor]] = field(default_factory=dict)
    guards: list[tuple[Callable[[], Any], Any, str]] = field(default_factory=list)
    callbacks: list[Callable[..., list[Tensor]]] = field(default_factory=list)
    # Those that calls leave alone, and those that they read and then rebind.
    steady: list[Place] = field(default_factory=list)
    moving: list[Place] = field(default_factory=list)
    rebindings: list[Rebinding] = field(default_factory=list)
    # False if it is good for the call that made it, and for no other.
    is_reusable: bool = True

    @cached_property
    def place_guards(self) -> Guards:
        return Guards(self.steady, self.moving, self.hidden)

    def differences(self, leaves: list[Any], structure: pytree.Structure) -> list[str]:
        """How the Python arguments and the modes of a call do not suit the trace."""
        found = [difference] if (difference := self.signature.difference(leaves, structure)) else []
        if self.modes[0] is not _core.is_grad_enabled():
            found.append(f"grad mode was turned {'off, by no_grad' if self.modes[0] else 'on'}")
        if change := self.autocast_change():
            found.append(change)
        if self.default_device != get_default_device():
            found.append(f"the default device changed from {self.default_device} to {get_default_device()}")
        if self.default_dtype is not get_default_dtype():
            found.append(f"the default dtype changed from {self.default_dtype} to {get_default_dtype()}")
        return found

    def autocast_change(self) -> str | None:
        if (mode := _core.get_autocast()) is self.modes[1]:
            return None
        return f"the autocast mode changed from {self.modes[1] or 'off'} to {mode or 'off'}"

    def state(self, operation: str) -> list[Any]:
        """The tensors by position, arguments aside, for an operation that only lists or stores them.

        Attributes that have changed beyond recognition keep their last tensors.
        """
        if isinstance(tensors := self._hidden_tensors(strict=False), str):
            raise ExecutionError(f"{operation}: {tensors}")
        return tensors

    def _hidden_tensors(self, strict: bool) -> list[Any] | str:
        """The tensors by position, arguments aside, or how Python's state no longer suits the trace."""
        if isinstance(tensors := self.place_guards.tensors(strict), str):
            return tensors
        for question, answer, source in self.guards:
            if not _is_answer(question(), answer):
                return f"{source} changed, and the function reads it as a Python value"
        for position, make in self.computed.items():
            tensors[position] = make()
        return tensors

    def operands(self, leaves: list[Any], is_exact: bool) -> list[Tensor] | Exception:
        """The tensors by position. If not `is_exact`, the program will not check their tape, so this does."""
        tensors = self._hidden_tensors(strict=True)
        if isinstance(tensors, str):
            return ExecutionError(tensors)
        for at, position in self.signature.tensors:
            tensors[position] = leaves[at]
        # One that was loaded from a file passes no gradient.
        if not is_exact and self.function is not None and (mismatch := self.program.check_tape(tensors)):
            return self.error(mismatch)
        return tensors

    def check(self, leaves: list[Any]) -> Exception | None:
        """Why `start` would refuse."""
        tensors = self.operands(leaves, True)
        if isinstance(tensors, Exception):
            return tensors
        mismatch = self.program.check(tensors, self.signature.sizes(leaves))
        return None if mismatch is None else self.error(mismatch)

    def start(
        self, leaves: list[Any], is_exact: bool, kept: list[Any], device: Device | None = None
    ) -> Started | Exception:
        """Starts a run on leaves that suit the signature, or gives the reason not to. `kept` lives until it ends.

        With `is_exact`, the tensors must be on the devices that they were traced on.
        """
        if self.rebindings:
            owners = [rebinding.place.owner for rebinding in self.rebindings]
            return with_claim_on(owners, lambda: self._start_and_rebind(leaves, is_exact, kept, device))
        arguments = self._arguments(leaves, is_exact, kept, device)
        if isinstance(arguments, Exception):
            return arguments
        outcome = self.program.call(*arguments)
        return outcome if isinstance(outcome, tuple) else self.error(outcome)

    def _start_and_rebind(
        self, leaves: list[Any], is_exact: bool, kept: list[Any], device: Device | None
    ) -> Started | Exception:
        """After Ctrl-C, either no run has started, or one has and all the attributes are new."""
        arguments = self._arguments(leaves, is_exact, kept, device)
        if isinstance(arguments, Exception):
            return arguments
        outcomes: list[Any] = []
        values: list[Any] = []

        def rebind() -> None:
            if outcomes and isinstance(outcomes[0], tuple):
                fresh = iter(outcomes[0][0][self.results.count :])
                values[:] = values or [rebinding.new_value(fresh) for rebinding in self.rebindings]
                for rebinding, value in zip(self.rebindings, values, strict=True):
                    rebinding.store(value)

        # No bytecode runs between the call and the append, so no interrupt can come there.
        with_cleanup(lambda: outcomes.extend(starmap(self.program.call, [arguments])), rebind)
        (outcome,) = outcomes
        if not isinstance(outcome, tuple):
            return self.error(outcome)
        return outcome[0][: self.results.count], outcome[1]

    def _arguments(
        self, leaves: list[Any], is_exact: bool, kept: list[Any], device: Device | None
    ) -> tuple[Any, ...] | Exception:
        """Those of `program.call`."""
        tensors = self.operands(leaves, is_exact)
        if isinstance(tensors, Exception):
            return tensors
        host = Host(self.callbacks, kept) if self.callbacks or kept else None
        can_rerun = self.program.has_backward and not self.rebindings
        rerun = (lambda: self._rerun(leaves, tensors)) if can_rerun else None
        return tensors, self.signature.sizes(leaves), is_exact, host, rerun, device

    def _rerun(self, leaves: list[Any], tensors: list[Tensor]) -> list[Tensor]:
        assert self.function is not None
        self.signature.difference(leaves, self.signature.structure)  # This gives the inputs among them their values.
        present = self.operands(leaves, True)
        if isinstance(present, Exception) or not all(map(self._is_same_operand, count(), present, tensors)):
            raise ExecutionError(
                "jit: a second derivative, or a gradient of one result by another, runs the function again, but what "
                "it reads has changed since the call; take the derivative first"
            )
        args, kwargs = unflatten_call(self.signature.structure, leaves)
        results = zip(pytree.leaves(self.function(*args, **kwargs)), self.results.leaves, strict=True)
        return [leaf if kind == "tensor" else _as_result(leaf) for leaf, kind in results if isinstance(kind, str)]

    def _is_same_operand(self, position: int, new: Tensor, old: Tensor) -> bool:
        """The tensor for a Python number is made anew if a call with another number has come in between."""
        if position in self.computed and new is not old:
            return repr(new.tolist()) == repr(old.tolist())
        return _core.handle_id(new) == _core.handle_id(old)

    def error(self, mismatch: _core.Mismatch) -> Exception:
        return mismatch.error("" if mismatch.position is None else f"{self.labels[mismatch.position]} ")


def _is_answer(found: Any, expected: Any) -> bool:
    return found == expected if type(expected) is list else same_value(found, expected)


def _as_result(number: float) -> Tensor:
    return _core.full((), number, _core.DTYPES["int64" if isinstance(number, int) else "float64"])


class Host:
    """What a run holds on to."""

    def __init__(self, callbacks: list[Callable[..., list[Tensor]]], kept: list[Any]) -> None:
        self._callbacks, self._kept = callbacks, kept

    def __call__(self, number: int, arguments: list[Tensor], results: list[Any]) -> list[Tensor]:
        if number >= len(self._callbacks):
            raise InvalidValueError(f"the executable has no host callback {number}")
        outer, session.current.is_in_callback = session.current.is_in_callback, True
        try:
            return self._callbacks[number](arguments, results)
        finally:
            session.current.is_in_callback = outer
