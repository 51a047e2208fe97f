"""Finds the cells behind the closure variables of a running function."""

import gc
from types import (
    CellType,
    CodeType,
    FrameType,
    FunctionType,
)

from pelton._jit.bytecode import Summary
from pelton._jit.places import Cell
from pelton._jit.reach import Reach
from pelton._jit.values import MISSING


class Closures:
    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        # By the id of code that is nested in code which has run: the older cells that the outer function passes on.
        self._passed_on: dict[int, dict[tuple[str, int], CellType]] = {}
        # Pairs of ids: of code, and of a cell that it has been followed with.
        self._followed: set[tuple[int, int]] = set()
        self._searched: set[int] = set()

    def note_start(self, code: CodeType) -> None:
        """The functions that this code makes have new cells, apart from those that it passes on."""
        for inner in _nested(code):
            self._passed_on.setdefault(id(inner), {})

    def follow(self, frame: FrameType, summary: Summary) -> None:
        code, cells = frame.f_code, dict(self._passed_on.get(id(frame.f_code), {}))
        for function in self._functions_of(frame):
            pairs = zip(code.co_freevars, function.__closure__ or (), strict=True)
            cells |= {(name, id(cell)): cell for name, cell in pairs}
        for key, cell in cells.items():
            if (id(code), id(cell)) not in self._followed:
                self._followed.add((id(code), id(cell)))
                for inner in _nested(code):
                    if key[0] in inner.co_freevars:
                        self._passed_on[id(inner)][key] = cell
                for name, path in summary.cells:
                    if name == key[0]:
                        self._reach.follow(Cell(cell, name), path)

    def _functions_of(self, frame: FrameType) -> list[FunctionType]:
        """A frame does not tell which function it runs. These have its code, and the same values in their cells."""
        code, variables = frame.f_code, frame.f_locals

        def fits(function: FunctionType) -> bool:
            pairs = zip(code.co_freevars, function.__closure__ or (), strict=True)
            return all(Cell(cell, name).value() is variables.get(name, MISSING) for name, cell in pairs)

        found = [*filter(fits, self._reach.functions.get(id(code), ()))]
        if found or id(code) in self._passed_on or id(code) in self._searched or code.co_freevars == ("__class__",):
            return found
        # The function was held where it could not be seen, as a tensor's hook is. Searching all objects is slow.
        self._searched.add(id(code))
        for function in gc.get_referrers(code):
            if type(function) is FunctionType:
                self._reach.add(function)
        return self._functions_of(frame)


def _nested(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if type(constant) is CodeType]
