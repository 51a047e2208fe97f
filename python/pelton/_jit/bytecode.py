"""What a function's bytecode says about the state that it may use.

An instruction that is not recognised here counts as a use of the whole value. So a new version of Python can only make
the guards wider than they need to be.
"""

import dis
from collections.abc import Sequence
from enum import Enum, auto
from functools import lru_cache
from itertools import dropwhile, pairwise
from types import CodeType
from typing import Any, NamedTuple


class Step(NamedTuple):
    """`.key` or `[key]`, with a constant key."""

    is_attribute: bool
    key: Any


class Use(Enum):
    WHOLE = auto()
    ASSIGN = auto()
    # `value[...]`, with a key that is worked out.
    INDEX = auto()
    # `len(value)`, or `value is None`.
    OUTLINE = auto()
    # `value.get(key)`, where the key is the last step.
    GET = auto()


class Path(NamedTuple):
    """What the code does with a value: it takes some steps, and uses what it finds there."""

    steps: tuple[Step, ...] = ()
    use: Use = Use.WHOLE


class Summary(NamedTuple):
    # Each has a variable's name.
    globals: list[tuple[str, Path]]
    cells: list[tuple[str, Path]]
    # By the offset of the instruction that loads an attribute: its name, and what follows.
    attributes: dict[int, tuple[str, Path]]
    # All that could name an attribute.
    names: frozenset[str]
    # Those that it asks for with `getattr` or `hasattr`, and so may find missing.
    probes: frozenset[str]
    # Whether it may use an attribute whose name it works out, as in `getattr(config, name)`.
    computes_names: bool
    # With the number of dots in front.
    imports: list[tuple[str, int]]
    # Whether it asks something like `type(x) is float`.
    tests_number_types: bool
    # Whether it asks if two objects are one, neither being a constant.
    compares_identities: bool
    # Whether it names `Parameter`, and so may ask which class of tensor it has.
    tests_tensor_classes: bool
    # The offsets of the statements that only print or log, as `print(f"step {count}")` does.
    reports: tuple[range, ...]


_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_CELL_LOADS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_CALLS = ("PRECALL", "CALL")
_LONGEST_KEY = 40
_REPORTING_METHODS = frozenset(
    ("print", "write", "log", "debug", "info", "warn", "warning", "error", "set_description", "set_postfix_str")
)


@lru_cache(maxsize=4096)
def summarize(code: CodeType) -> Summary:
    program = [one for one in dis.get_instructions(code) if one.opname not in ("EXTENDED_ARG", "NOP")]
    globals_, cells, attributes, imports, probes = [], [], {}, [], set()
    names = {constant for constant in code.co_consts if isinstance(constant, str) and constant.isidentifier()}
    tests_number_types = computes_names = compares_identities = False
    for at, one in enumerate(program):
        name = one.argval
        if one.opname in _GLOBAL_LOADS:
            globals_.append((name, _path_after(program, at)))
            if name in ("getattr", "hasattr", "setattr"):
                probe = _constant_name(program[at + 1 : at + _LONGEST_KEY])
                computes_names |= probe is None
                if probe is not None and program[at + 1].argval != "self":
                    probes.add(probe)
            elif name in ("vars", "globals", "attrgetter", "eval"):
                computes_names = True
            elif name == "id":
                compares_identities = True
            elif name == "type":
                tests_number_types |= any(later.argval in ("float", "int") for later in program[at : at + 10])
        elif one.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            globals_.append((name, Path((), Use.ASSIGN)))
        elif one.opname in _CELL_LOADS and name in code.co_freevars:
            cells.append((name, _path_after(program, at)))
        elif one.opname in ("STORE_DEREF", "DELETE_DEREF") and name in code.co_freevars:
            cells.append((name, Path((), Use.ASSIGN)))
        elif one.opname in _ATTRIBUTE_LOADS:
            attributes[one.offset] = (name, _path_after(program, at))
            names.add(name)
        elif one.opname in ("STORE_ATTR", "DELETE_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            names.add(name)
        elif one.opname == "IS_OP":
            compares_identities |= program[at - 1].opname not in _CONSTANTS
        elif one.opname == "IMPORT_NAME":
            imports.append((name, program[at - 2].argval if program[at - 2].opname in _CONSTANTS else 0))
    # A pattern such as `case Config(mode=...)` has its names in a tuple.
    names.update(item for each in code.co_consts if type(each) is tuple for item in each if isinstance(item, str))
    computes_names |= not names.isdisjoint(("__dict__", "attrgetter"))
    globals_, cells = ([*dict.fromkeys(uses)] for uses in (globals_, cells))
    return Summary(
        globals_,
        cells,
        attributes,
        frozenset(names),
        frozenset(probes),
        computes_names,
        imports,
        tests_number_types,
        compares_identities,
        "Parameter" in (*code.co_names, *code.co_freevars),
        tuple(filter(None, (_report_at(program, at) for at in range(len(program))))),
    )


def _report_at(program: Sequence[dis.Instruction], start: int) -> range | None:
    """If this instruction loads `print` or a logger's method: the offsets up to the end of that statement."""
    first = program[start]
    is_print = first.opname in _GLOBAL_LOADS and first.argval == "print"
    if not is_print and not (first.opname in _ATTRIBUTE_LOADS and first.argval in _REPORTING_METHODS):
        return None
    for before, one in pairwise(program[start:]):
        if one.opname in ("POP_TOP", "RETURN_VALUE") and before.opname.startswith("CALL"):
            # `x = np.log(...)` and `return np.log(...)` use the result, and so are no reports.
            return range(first.offset, one.offset) if is_print or one.opname == "POP_TOP" else None
        if one.opname.startswith(("STORE", "RETURN", "YIELD", "POP", "FOR_ITER", "JUMP")):
            break
    return None


def _constant_name(arguments: Sequence[dis.Instruction]) -> str | None:
    """The name, if these arguments of `getattr` are a variable or its attribute, a string, and perhaps one more."""
    name, *rest = dropwhile(lambda one: one.opname in _ATTRIBUTE_LOADS, arguments[1:])
    is_last = any(one.opname in _CALLS and one.arg == count for count, one in enumerate(rest[:2], 2))
    return name.argval if is_last and name.opname in _CONSTANTS and isinstance(name.argval, str) else None


def _path_after(program: Sequence[dis.Instruction], start: int) -> Path:
    """Follows the value that the instruction at `start` loads. Code never ends with a load, so one always follows."""
    steps, at = list[Step](), start + 1
    while True:
        one = program[at]
        if one.opname in _ATTRIBUTE_LOADS and one.argval == "get" and _takes_a_constant_key(program[at + 1 : at + 4]):
            return Path((*steps, Step(False, program[at + 1].argval)), Use.GET)
        if one.opname in _ATTRIBUTE_LOADS:
            steps.append(Step(True, one.argval))
            at += 1
        elif _is_key(one) and _is_subscript(program[at + 1]):
            steps.append(Step(False, one.argval))
            at += 2
        elif one.opname == "STORE_ATTR":
            return Path((*steps, Step(True, one.argval)), Use.ASSIGN)
        elif _is_key(one) and program[at + 1].opname == "STORE_SUBSCR":
            return Path((*steps, Step(False, one.argval)), Use.ASSIGN)
        elif one.opname.endswith("_NONE") or (one.opname in _CALLS and one.arg == 1 and _follows_len(program, start)):
            return Path(tuple(steps), Use.OUTLINE)
        else:
            return Path(tuple(steps), Use.INDEX if _is_indexed(program[at : at + _LONGEST_KEY]) else Use.WHOLE)


def _is_key(one: dis.Instruction) -> bool:
    return one.opname in _CONSTANTS and type(one.argval) in (str, int)


def _is_subscript(one: dis.Instruction) -> bool:
    return one.opname == "BINARY_SUBSCR" or (one.opname == "BINARY_OP" and one.argrepr == "[]")


def _takes_a_constant_key(following: Sequence[dis.Instruction]) -> bool:
    """Whether these instructions finish `get("key")` or `get("key", constant)`."""
    count = 2 if len(following) == 3 and following[1].opname in _CONSTANTS else 1
    return _is_key(following[0]) and following[count].opname in _CALLS and following[count].arg == count


def _follows_len(program: Sequence[dis.Instruction], start: int) -> bool:
    """For an attribute, the load of its owner comes in between."""
    before = program[start - 2 if program[start].opname in _ATTRIBUTE_LOADS and start >= 2 else start - 1]
    return before.opname == "LOAD_GLOBAL" and before.argval == "len"


def _is_indexed(following: Sequence[dis.Instruction]) -> bool:
    """Whether these instructions build a key above the value on the stack, and then subscript the value with it."""
    depth = 0
    for one in following:
        if (depth == 1 and _is_subscript(one)) or (depth == 2 and one.opname == "BINARY_SLICE"):
            return True
        if one.opcode in dis.hasjrel or one.opname in ("COPY", "SWAP"):
            return False
        depth += dis.stack_effect(one.opcode, one.arg)
        if depth < 1:
            return False
    return False
