"""A compiled program that can be held, inspected and run."""

import operator
import os
import traceback
from collections.abc import Sequence
from typing import Any

import numpy as np

from pelton import _core, providers
from pelton._array.creation import asarray
from pelton._core import Device, Tensor, Token
from pelton._io import files, serialization
from pelton._jit import sharding, storage
from pelton._jit.arguments import flatten_call
from pelton._jit.sharding import ShardedToken
from pelton._jit.trace import Started, Trace
from pelton._messages import type_name
from pelton._state.devices import DeviceLike, default_device, device_or_default
from pelton._utils import pytree
from pelton._utils.weak import WeakTable
from pelton.errors import DTypeError, Error, ExecutionError, InvalidValueError, UnsupportedError

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_REMEDY = "compile it again, or call the compiled function, which traces again by itself"
_LIVE: "WeakTable[Executable, None]" = WeakTable()


def live_executables() -> list["Executable"]:
    """The executables that exist and have not been deleted, those in the caches of compiled functions included."""
    return _LIVE.keys()


def load_executable(path: files.Path, device: DeviceLike = None) -> "Executable":
    """Reads what `Executable.save` wrote, for any device. It has state of its own there, and passes no gradient."""
    path = files.as_path(path, "load_executable(path)")
    with default_device(device_or_default(device)), files.reading(path, "load_executable"):
        return Executable(storage.load(path))


class Executable:
    """One program, from `compile` or `load_executable`. Calls return at once, and may come from many threads.

    It never traces again. Tensors and settings stay current, and a call for which `jit` would need a new trace raises.
    """

    def __init__(self, trace: Trace, listed: bool = True) -> None:
        self._trace: Trace | None = trace
        self._kept: list[Any] = []
        # The instance, for a method.
        self._leading: tuple[Any, ...] = ()
        frames = traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)
        self._frames = [frame for frame in reversed(frames) if not frame.filename.startswith(_PACKAGE)]
        if listed:
            _LIVE.add(self, None)

    @property
    def _alive(self) -> Trace:
        if self._trace is None:
            raise ExecutionError("this executable has been deleted")
        return self._trace

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Takes arguments like those that it was compiled for, and returns what the function does."""
        trace, args = self._alive, self._leading + args
        if _core.is_tracing() and trace.function is not None:
            return trace.function(*args, **kwargs)
        leaves, structure = flatten_call(args, kwargs)
        if trace.function is None:
            structure = pytree.plain(structure)
        if difference := trace.signature.difference(leaves, structure):
            raise _ArgumentError(f"executable: {difference}; it takes ({', '.join(trace.signature.names)})")
        results, _ = self._start(leaves)
        return trace.results.assemble(results)

    def execute(self, args: Sequence[Any], device: Device | str | None = None) -> list[Tensor]:
        """Takes a flat list of the tensor arguments and dynamic ints, and returns a flat list of tensors.

        It runs where its tensors are, or on `device`, which may be any of `devices`. The arguments are then copied
        there, and so are the results, while state stays where it is.
        """
        return self.execute_with_token(args, device)[0]

    def execute_with_token(self, args: Sequence[Any], device: Device | str | None = None) -> tuple[list[Tensor], Token]:
        """As `execute`, with a token that waits for the run and raises its error, even if it has no outputs."""
        return self._start(self._leaves(args), None if device is None else self._own(device))

    def execute_sharded(
        self, args: Sequence[Sequence[Any]], devices: Sequence[Device | str], with_tokens: bool = False
    ) -> list[list[Tensor]] | tuple[list[list[Tensor]], ShardedToken]:
        """Runs on all `devices` at once: from `args[argument][device]` to `outputs[output][device]`.

        The shards are one group for collectives. With `with_tokens`, it also returns a token for them all.
        """
        if _core.is_tracing():
            raise UnsupportedError("execute_sharded: it cannot become part of a trace; call it outside jit")
        if not all(isinstance(each, list | tuple) for each in (devices, args)) or not all(
            isinstance(shards, list | tuple) for shards in args
        ):
            raise DTypeError("execute_sharded: takes a list of shards for each argument, and a list of devices")
        own, counts = [self._own(device) for device in devices], [len(shards) for shards in args]
        if any(count != len(own) for count in counts):
            raise InvalidValueError(
                f"execute_sharded: each argument needs {len(own)} shards, one for each device, but they have {counts}"
            )
        shards = [self._leaves([each[at] for each in args]) for at in range(len(own))]
        try:
            outputs, token = sharding.start(self._alive, shards, own, self._kept)
        except Error as error:
            raise type(error)(f"execute_sharded: {error}") from None
        return (outputs, token) if with_tokens else outputs

    def _own(self, name: Device | str) -> Device:
        if (device := Device(name)).type != self._home.type:
            raise ExecutionError(f"executable: it runs on {' or '.join(map(str, self.devices))}, not on {device}")
        return device

    def _leaves(self, args: Sequence[Any]) -> list[Any]:
        signature = self._alive.signature
        if not isinstance(args, list | tuple):
            raise DTypeError(f"execute: takes a list of tensors, not {type_name(args)}; write execute([x])")
        integers = dict(signature.integers)
        places = sorted([*integers, *(at for at, _ in signature.tensors)])
        if len(args) != len(places):
            names = ", ".join(signature.names[at] for at in places)
            raise _ArgumentError(f"execute: needs {len(places)} arguments ({names}), but got {len(args)}")
        leaves: list[Any] = [None] * len(signature.names)
        for at, value in signature.frozen:
            leaves[at] = value
        for at, value in zip(places, args, strict=True):
            if at in integers and hasattr(value, "__index__"):
                value = operator.index(value)
            leaves[at] = asarray(value, device=self._home) if isinstance(value, np.ndarray) else value
        if difference := signature.difference(leaves, signature.structure):
            raise _ArgumentError(f"execute: {difference}")
        return leaves

    def _start(self, leaves: list[Any], device: Device | None = None) -> Started:
        if _core.is_tracing():
            raise UnsupportedError("executable: it cannot become part of a trace; call it outside jit")
        trace = self._alive
        if trace.function is not None and (change := trace.autocast_change()):
            raise ExecutionError(f"executable: {change}; {_REMEDY}")
        started = trace.start(leaves, False, self._kept, device)
        if isinstance(started, Exception):
            remedy = f"; {_REMEDY}" if type(started) is ExecutionError else ""
            raise type(started)(f"executable: {started}{remedy}")
        return started

    @property
    def fingerprint(self) -> str:
        """A hash of the computation, which is the same in every process and does not depend on the state's values."""
        return self._alive.program.fingerprint

    def text(self, optimized: bool = True) -> str:
        """The graph, after the passes or as it was traced."""
        return self._alive.program.text(optimized)

    @property
    def state(self) -> list[Tensor]:
        """The tensors that it reads or changes besides its arguments: weights, optimizer state, the random stream."""
        return [tensor for tensor in self._alive.state("executable") if tensor is not None]

    @property
    def devices(self) -> list[Device]:
        """Where it can run: the devices of the provider that it was compiled or loaded for."""
        return providers.get(self._home.type).devices

    @property
    def _home(self) -> Device:
        trace = self._alive
        return trace.default_device if trace.function is None else trace.program.device

    @property
    def placement(self) -> dict[str, dict[str, int]]:
        """By device, how many operations of each name its latest call had there."""
        return self._alive.program.placement

    @property
    def traceback(self) -> str:
        """Where it was made."""
        return "".join(traceback.format_list(self._frames))

    def save(self, path: files.Path) -> None:
        """Writes the program and the present values of its state. An earlier file stays whole if that fails."""
        contents = storage.describe(self._alive, len(self._leading))
        with files.saving(files.as_path(path, "save(path)")) as file:
            _core.write_executable(file, *serialization.flatten(contents))

    def __reduce__(self) -> tuple[Any, ...]:
        """As `save` and `load_executable`, but it shares its tensors with a model that is pickled along with it."""
        return _restore, (storage.describe(self._alive, len(self._leading)), self._home)

    def keep_alive(self, obj: object) -> None:
        """Holds `obj` until this executable is gone and its runs have ended."""
        self._alive  # noqa: B018
        self._kept.append(obj)

    def delete(self) -> None:
        """Lets go of the program and all that it holds. Runs that have started still finish."""
        self._trace, self._kept = None, []
        _LIVE.discard(self)

    def __repr__(self) -> str:
        if self._trace is None:
            return "<Executable, deleted>"
        return f"<Executable({', '.join(self._trace.signature.names)}) {self.fingerprint[:12]}>"


def _restore(contents: dict[str, Any], device: Device) -> Executable:
    """Pickles name this function, so it must stay where it is."""
    with default_device(device):
        return Executable(storage.assemble(**contents))


class _ArgumentError(InvalidValueError, TypeError):
    """Arguments of the wrong number or kind, or with another value than the frozen one."""
