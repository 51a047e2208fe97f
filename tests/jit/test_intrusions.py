"""Python code that runs during a trace, but that the function does not call, is neither guarded nor repeated."""

import gc
import signal
import subprocess
import sys
import time
import weakref

import pytest

import pelton as pt


class Record:
    scale, count, stamp = 2, 0, 0.0


RECORD, COUNT = Record(), 0


def intrude(*arguments):
    global COUNT
    COUNT += 1
    RECORD.count += 1
    RECORD.stamp = time.time()


class Finalized:
    def __del__(self):
        intrude()


def collector(request):
    gc.callbacks.append(intrude)
    request.addfinalizer(lambda: gc.callbacks.remove(intrude))
    return lambda: gc.collect(0)


def handler(request):
    former = signal.signal(signal.SIGTERM, lambda number, frame: intrude())
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, former))
    return lambda: signal.raise_signal(signal.SIGTERM)


def generator():
    try:
        yield
    finally:
        intrude()


def dropping(make, watch):
    """The trace frees an object that it cannot reach, since only the registry of `weakref.finalize` holds it."""

    def prepare(request):
        held = make()
        request.node.kept = watch(held)
        return weakref.finalize(request.node, id, held).detach

    return prepare


@pytest.mark.parametrize(
    "prepare",
    [
        collector,
        handler,
        dropping(Finalized, id),
        dropping(Record, lambda held: weakref.ref(held, intrude)),
        dropping(Record, lambda held: weakref.finalize(held, intrude)),
        dropping(generator, next),
    ],
)
def test_it_happens_once_and_causes_no_trace(prepare, request):
    trigger, before = prepare(request), COUNT

    @pt.jit
    def scaled(x):
        scale = RECORD.scale
        trigger()
        return x * scale

    scaled(pt.ones(()))
    assert before < COUNT == RECORD.count
    intrude()
    stamp = RECORD.stamp
    assert scaled(pt.ones(())).item() == 2 and scaled.traces == 1, scaled.explain()
    assert type(stamp) is float and RECORD.count == COUNT


AUDITED = """
import sys, time, pelton as pt
class Record: scale, count = 2, 0
record = Record()
def audit(event, arguments):
    if event == "test": record.count += 1; record.stamp = time.time()
sys.addaudithook(audit)
scaled = pt.jit(lambda x: (x * record.scale, time.sleep(0), sys.audit("test"))[0])
for _ in range(3): scaled(pt.ones(()))
assert (scaled.traces, record.count) == (1, 1), scaled.explain()
"""


def test_an_audit_hook():
    subprocess.run([sys.executable, "-c", AUDITED], check=True)
