"""Carrying an exception from a worker to the program, which can catch it as what it was."""

import pickle
import traceback
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple


class Failure(NamedTuple):
    """An exception as a worker sends it."""

    report: str
    # From the most faithful form to the least, since a class that the worker has may be missing in the loader.
    pickles: list[bytes]

    @classmethod
    def of(cls, error: Exception, worker: int) -> "Failure":
        pickles = []
        for form in _forms(error):
            with suppress(Exception):
                if str(pickle.loads(pickled := pickle.dumps(form))) == str(error):
                    pickles.append(pickled)
        return cls(f"In DataLoader worker {worker}:\n{''.join(traceback.format_exception(error)).rstrip()}", pickles)

    def error(self) -> Exception:
        error = Exception()
        for pickled in self.pickles:
            with suppress(Exception):
                error = pickle.loads(pickled)
                break
        if error.args == (str(error),):
            error.args = (f"{error}\n\n{self.report}",)
        else:
            # Its class words the message, as KeyError and OSError do.
            error.add_note(f"\n{self.report}")
        return error


def _forms(error: Exception) -> Iterator[object]:
    """Many exceptions do not survive pickling: their `__init__` takes other arguments, or their class is local."""
    yield error
    for kind in type(error).__mro__:
        if issubclass(kind, Exception):
            yield _Bare(kind, error.args, vars(error))
            yield _Bare(kind, (str(error),), {})


class _Bare:
    """It unpickles as an exception whose `__init__` has not run."""

    def __init__(self, *parts: Any) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return _bare, self._parts


def _bare(kind: type[Exception], args: tuple[Any, ...], attributes: dict[str, Any]) -> Exception:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error
