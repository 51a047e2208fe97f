"""A trace refuses what would give another value at each call: other libraries' random numbers, the clock, iterators."""

import datetime
import functools
import itertools
import os
import queue
import random
import secrets
import threading
import time
import types
import uuid
from random import gauss

import numpy as np
import pytest

import pelton as pt

GENERATOR, LEGACY, OWN = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
HELD = {"all": [types.SimpleNamespace(generator=GENERATOR)]}
NORMAL = functools.partial(GENERATOR.normal, 0)
TIMES, CLOCK = [], types.SimpleNamespace(started=0.0)
COUNTER, QUEUE = itertools.count(), queue.Queue()


def imports_inside():
    import random as module

    return module.random()


def imports_numpy_inside():
    from numpy.random import rand

    return rand()


def catches():
    try:
        return random.random()
    except RuntimeError:
        return 0.0


def loops():
    for number in COUNTER:
        return number


DRAWS = [
    lambda: np.random.beta(1, 1),
    lambda: np.random.sample(),
    lambda name="normal": getattr(np.random, name)(),
    lambda: GENERATOR.random(),
    lambda: LEGACY.rand(),
    lambda: OWN.uniform(0, 1),
    lambda: random.choice([1, 2]),
    lambda: gauss(0, 1),
    lambda: NORMAL(),
    lambda: HELD["all"][0].generator.random(),
    lambda generator=GENERATOR: generator.random(),
    lambda: np.random.default_rng().random(),
    lambda: np.random.RandomState().rand(),
    lambda: random.Random().random(),
    lambda: random.SystemRandom().random(),
    lambda: uuid.uuid4().int % 7,
    lambda: os.urandom(1)[0],
    lambda: secrets.token_bytes(1)[0],
    imports_inside,
    imports_numpy_inside,
    catches,
]
CLOCKS = [
    lambda: time.time(),
    lambda clock=time.perf_counter: clock(),
    lambda: time.thread_time_ns() % 7,
    lambda: 2 if time.time() > 0 else 3,
    lambda: time.localtime().tm_sec,
    lambda: int(time.strftime("%S")),
    lambda: datetime.datetime.now().second,
    lambda date=datetime.date: date.today().day,
    lambda: TIMES.append(time.time()) or 1,
    lambda: setattr(CLOCK, "started", time.time()) or 1,
]
ITEMS = [lambda: next(COUNTER), loops, lambda: QUEUE.get_nowait()]


@pytest.mark.parametrize(
    ("source", "message"),
    [(each, "draws a random number.*pt.rand") for each in DRAWS]
    + [(each, "reads the clock") for each in CLOCKS]
    + [(each, "takes an item") for each in ITEMS],
)
def test_it_raises_and_leaves_no_stand_in(source, message):
    with pytest.raises(pt.Error, match=message):
        pt.jit(lambda x: x * source())(pt.ones(()))
    assert type(GENERATOR) is np.random.Generator and np.random.beta.__self__ is np.random.mtrand._rand


def test_a_message_may_show_the_time(capsys):
    @pt.jit
    def double(x):
        start = time.perf_counter()
        print(datetime.datetime.now(), time.strftime("%H"), f"took {time.perf_counter() - start:.2f}")
        return x * 2

    assert [double(pt.ones(())).item() for _ in range(2)] == [2, 2]
    assert capsys.readouterr().out.count("took") == double.traces == 1


def test_a_given_date_is_no_clock():
    def day():
        date = datetime.datetime(2020, 1, 3)
        return date.day * isinstance(date, datetime.date) * time.gmtime(5).tm_sec

    assert pt.jit(lambda x: x * day())(pt.ones(())).item() == 15


def test_a_generator_as_an_argument():
    with pytest.raises(pt.Error, match=r"the argument generator\.random draws"):
        pt.jit(lambda x, generator: x * generator.random())(pt.ones(()), GENERATOR)


def test_a_generator_that_is_seeded_inside_repeats_itself_eagerly_too():
    def function(x):
        return x * np.random.default_rng(1).random() * np.random.RandomState(2).rand() * random.Random(3).random()

    assert pt.jit(function)(pt.ones(())).item() == pytest.approx(function(pt.ones(())).item())


def test_a_host_callback_may_draw():
    spec = pt.Spec((), pt.float64)
    draw = pt.jit(lambda: pt.host_callback(GENERATOR.random, spec) + pt.host_callback(lambda: random.random(), spec))
    assert len({draw().item() for _ in range(3)}) == 3 and draw.traces == 1


def test_another_thread_may_draw():
    drawn = []

    def draw():
        drawn.extend((np.random.rand(), GENERATOR.random()))

    @pt.jit
    def function(x, augments):
        thread = threading.Thread(target=draw)
        thread.start(), thread.join()
        return x * np.random.rand() * GENERATOR.random() if augments else x

    assert function(pt.ones(()), False).item() == 1 and len(drawn) == 2
