"""Reading the data in a pickle, without importing, calling or changing anything that it names.

`pickle.Unpickler` is not used, even with `find_class` overridden: a few bytes make it allocate gigabytes, set the
attributes of a function, or overflow the C stack while it hashes a key.
"""

import pickletools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any

from pelton.errors import InvalidValueError

_MAX_DEPTH = 64
_MOST_KEY_PARTS = 64
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERALS = {
    "INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE",
    "BINUNICODE8", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8",
}  # fmt: skip
_EMPTY = {"EMPTY_TUPLE": tuple, "EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": set}


class Deferred:
    """Stands for a value that can be made only when the whole pickle has been read."""

    def take_state(self, state: Any) -> None:
        raise InvalidValueError("it is corrupt: it sets the state of an object that has none")

    def make(self) -> Any:
        raise NotImplementedError


class Allowance:
    """Bounds the items and bytes that a file has copied, since a small one can ask for one copy again and again."""

    def __init__(self, units: int) -> None:
        self._left = units

    def spend(self, units: int) -> None:
        self._left -= units
        if self._left < 0:
            raise InvalidValueError("it would unpack to far more than its own size")


def key(value: Any) -> Any:
    """The value as a key of a dict or a set. Only what is quick to hash, and hard to make collide, is accepted."""
    parts = value if isinstance(value, tuple) and len(value) <= _MOST_KEY_PARTS else (value,)
    for part in parts:
        if not isinstance(part, str | bytes | float | None) and not (isinstance(part, int) and abs(part) < 1 << 64):
            raise InvalidValueError(f"it has a key of type {type(part).__name__}, which is too large or no plain data")
    return value


def keyed(pairs: Iterable[Any]) -> list[tuple[Any, Any]]:
    return [(key(name), value) for name, value in pairs]


def read(file: Any, size: int, names: Mapping[str, Any], persistent: Callable[[Any], Any]) -> Any:
    """Reads one pickle from a file of `size` bytes. `names` has all that it may refer to, and our stand-in for each."""
    machine = _Machine(names, persistent, Allowance(8 * size))
    for opcode, argument, _ in pickletools.genops(file):
        machine.run(opcode.name, argument)
    (value,) = machine.stack
    return value


class _Machine:
    """Runs the opcodes that binary pickles of plain data have."""

    def __init__(self, names: Mapping[str, Any], persistent: Callable[[Any], Any], allowance: Allowance) -> None:
        self.stack: list[Any] = []
        self._marked: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._names, self._persistent, self._allowance = names, persistent, allowance

    def run(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "MARK":
                self._marked.append(stack)
                self.stack = []
            case "APPEND" | "APPENDS" | "SETITEM" | "SETITEMS" | "ADDITEMS":
                items = self._since_mark() if opcode.endswith("S") else self._pop(1 if opcode == "APPEND" else 2)
                _add(self.stack[-1], items)
            case "BUILD":
                state = stack.pop()
                self._charge(state if isinstance(state, tuple) else ())
                _set_state(stack[-1], state)
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                value = self._value(opcode, argument)
                self.stack.append(value)

    def _value(self, opcode: str, argument: Any) -> Any:
        """What an opcode pushes."""
        if opcode in _LITERALS:
            return argument
        match opcode:
            case "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "TUPLE":
                return tuple(self._since_mark())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop(int(opcode[-1])))
            case "FROZENSET":
                return frozenset(map(key, self._since_mark()))
            case "BINSTRING" | "SHORT_BINSTRING":  # These are Python 2's.
                return argument.encode("latin-1").decode()
            case "GLOBAL":
                return self._find(argument.replace(" ", ".", 1))
            case "STACK_GLOBAL":
                return self._find(".".join(self._pop(2)))
            case "BINPERSID":
                return self._persistent(self.stack.pop())
            case "REDUCE":
                # Only `_find` puts anything on the stack that can be called.
                function, arguments = self._pop(2)
                self._charge(arguments)
                return function(*arguments)
        if opcode in _CONSTANTS:
            return _CONSTANTS[opcode]
        if opcode in _EMPTY:
            return _EMPTY[opcode]()
        raise InvalidValueError(f"its pickle has the instruction {opcode}, which tensors and plain data do not need")

    def _charge(self, arguments: Any) -> None:
        """A stand-in takes time and memory in proportion to its arguments."""
        self._allowance.spend(len(arguments) + sum(len(each) for each in arguments if isinstance(each, Sized)))

    def _find(self, name: str) -> Any:
        if name not in self._names:
            raise InvalidValueError(
                f"it holds {name[:200]!r}, and only dense, real tensors and plain data are read, so that no code runs; "
                "in PyTorch, save a state_dict() or convert that object"
            )
        return self._names[name]

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _since_mark(self) -> list[Any]:
        items, self.stack = self.stack, self._marked.pop()
        return items


def _add(container: Any, items: list[Any]) -> None:
    if isinstance(container, dict):
        for name, value in keyed(zip(items[::2], items[1::2], strict=True)):
            container[name] = value
    elif isinstance(container, set):
        container.update(map(key, items))
    else:
        list.extend(container, items)


def _set_state(target: Any, state: Any) -> None:
    if isinstance(target, Deferred):
        target.take_state(state)
    elif isinstance(target, OrderedDict) and isinstance(state, dict) and state.keys() == {"_metadata"}:
        vars(target).update(state)
    else:
        raise InvalidValueError(f"it sets attributes of a {type(target).__name__}, which is no plain data")


def finished(root: Any) -> Any:
    """The value with everything that was deferred made. What the pickle shares stays shared."""
    done: dict[int, Any] = {}

    def finish(value: Any, depth: int) -> Any:
        if isinstance(value, int | float | str | None):
            return value
        if depth > _MAX_DEPTH:
            raise InvalidValueError(f"it contains itself, or is nested more than {_MAX_DEPTH} deep")
        if id(value) not in done:
            done[id(value)] = rebuilt(value, depth + 1)
        return done[id(value)]

    def rebuilt(value: Any, depth: int) -> Any:
        if isinstance(value, Deferred):
            return value.make()
        if isinstance(value, list | tuple):
            return type(value)([finish(item, depth) for item in value])
        if isinstance(value, dict):
            twin = type(value)({name: finish(item, depth) for name, item in value.items()})
            for name, item in getattr(value, "__dict__", {}).items():
                setattr(twin, name, finish(item, depth))
            return twin
        if callable(value):
            raise InvalidValueError("it holds a class or a function, which is no plain data")
        return value

    return finish(root, 0)
