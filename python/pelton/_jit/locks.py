"""Turns at tracing, and at the attributes of an object."""

import os
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

from pelton._utils.cleanup import with_cleanup

_Result = TypeVar("_Result")


class Locks:
    # A trace intercepts whole classes. No program runs under this lock, since one may wait for another thread's trace.
    tracing = threading.RLock()


# By the id of the object.
_claims: dict[int, "Claim"] = {}


class Claim:
    """A thread's sole right to rebind the attributes of some objects, which it must keep alive."""

    def __init__(self) -> None:
        self.thread, self._keys, self._lasts = threading.get_ident(), list[int](), threading.RLock()

    def hold(self, work: Callable[[], _Result]) -> _Result:
        """Objects can be taken while `work` runs, and are given up when it ends."""
        with self._lasts:
            return with_cleanup(work, self._give_up)

    def try_to_take(self, owners: Iterable[object]) -> "Claim | None":
        """Gives the rival that has one of them, if there is one."""
        for key in map(id, owners):
            self._keys.append(key)
            if (holder := _claims.setdefault(key, self)).thread != self.thread:
                return holder
        return None

    def take(self, owner: object) -> None:
        """Only the thread that traces may wait while it has others, so that no two wait for each other."""
        while rival := self.try_to_take([owner]):
            rival.wait()

    def wait(self) -> None:
        with self._lasts:
            pass

    def _give_up(self) -> None:
        for key in self._keys:
            if _claims.get(key) is self:
                del _claims[key]


def with_claim_on(owners: list[object], work: Callable[[], _Result]) -> _Result:
    """Calls `work` when no other thread has any of `owners`."""
    while True:
        claim = Claim()
        outcome = claim.hold(lambda claim=claim: claim.try_to_take(owners) or (work(),))  # type: ignore[misc]
        if not isinstance(outcome, Claim):
            return outcome[0]
        outcome.wait()


def _forget_other_threads() -> None:
    Locks.tracing = threading.RLock()
    for key, claim in [*_claims.items()]:
        if claim.thread != threading.get_ident():
            del _claims[key]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
