"""Runs each test that it is sent in a process of its own, which ends as any Python program does.

The processes are forked from this one, which has only imported Pelton: importing takes longer than most tests.
"""

import faulthandler
import gc
import importlib
import os
import pickle
import signal
import sys
import time
import traceback
import warnings
from contextlib import suppress

import pytest  # noqa: F401

import pelton  # noqa: F401

LIMIT_SECONDS = float(os.environ.get("PELTON_TEST_LIMIT", "120"))


def outcome(pid):
    signal.setitimer(signal.ITIMER_REAL, LIMIT_SECONDS)
    try:
        return f"exit status {os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])}"
    except TimeoutError:
        os.killpg(pid, signal.SIGUSR1)
        time.sleep(1)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        return f"still running after {LIMIT_SECONDS} seconds"
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)


def time_out(*_):
    raise TimeoutError


def run(module, name, arguments, folder):
    os.setsid()
    os.chdir(folder)
    with open(os.devnull) as nothing, open("output", "ab") as output:
        for descriptor, target in enumerate((nothing, output, output)):
            os.dup2(target.fileno(), descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
    try:
        getattr(importlib.import_module(module), name)(**arguments)
    except AssertionError as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        for variable, value in frame.f_locals.items():
            error.add_note(f"    {variable} = {value!r:.200}")
        raise


def serve():
    signal.signal(signal.SIGALRM, time_out)
    # Or each process would spend most of its time in collecting, and so copying, what is imported here.
    gc.freeze()
    while sys.stdin.buffer.peek(1):
        request = pickle.load(sys.stdin.buffer)
        if (pid := os.fork()) == 0:
            return run(*request)
        print(outcome(pid), flush=True)


if __name__ == "__main__":
    serve()
