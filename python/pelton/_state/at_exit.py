"""At exit, an error of asynchronous work that the program never saw is printed, and the process fails."""

import atexit
import os
import sys
from typing import Any

from pelton import _core


def _report_unseen() -> bool:
    """Prints the first unseen error, and tells whether there was one."""
    try:
        _core.raise_unseen_at_exit()
    except Exception as error:
        print("Pelton: the program has ended without reading a result that failed:", file=sys.stderr)
        sys.__excepthook__(type(error), error, error.__traceback__)
        return True
    return False


def _at_exit() -> None:
    if _report_unseen():
        _core.fail_at_exit()


def _at_exit_of_worker() -> None:
    if _report_unseen():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


def _watch_worker(util: Any) -> None:
    util.Finalize(None, _at_exit_of_worker, exitpriority=-sys.maxsize)


def _watch_workers() -> None:
    """A forked worker of `multiprocessing` runs no `atexit` function, but only the finalizers that it has made."""
    if util := sys.modules.get("multiprocessing.util"):
        util.register_after_fork(util, _watch_worker)
        if util.process.parent_process():
            _watch_worker(util)


def install() -> None:
    atexit.register(_at_exit)
    _watch_workers()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_watch_workers)
