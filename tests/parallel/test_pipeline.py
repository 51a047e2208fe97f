"""Items through stages: their order, their bounds, and failures."""

import contextvars
import gc
import itertools
import random
import threading
import time

import numpy as np
import pytest

import pelton as pt
from parallel.networks import every_count, in_stages, network
from pelton.parallel import Pipeline, cpu_devices
from twins import assert_same, batch


def stage_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("pelton-stage")]


@every_count
@pytest.mark.parametrize("has_devices", [False, True])
def test_items_of_any_sizes_come_in_order(count, has_devices):
    model, items = network(), [batch(rows, rows)[0] for rows in (3, 1, 8, 0, 5)]
    devices = cpu_devices(count) if has_devices else None
    results = list(Pipeline(in_stages(model, count), devices).map(iter(items)))
    assert_same(results, [model(x) for x in items])
    assert {result.device for result in results} == {devices[-1] if devices else items[0].device}
    assert stage_threads() == []


def test_stages_overlap():
    meeting = threading.Barrier(2, timeout=60)

    def meet_on(items):
        return lambda item: (item in items and meeting.wait(), item)[1]

    assert list(Pipeline([meet_on({1, 2, 3}), meet_on({0, 1, 2})]).map(range(4))) == [0, 1, 2, 3]


def test_a_stage_keeps_state():
    total = pt.zeros(())

    def accumulate(x):
        return total.add_(x).clone()

    results = Pipeline([pt.asarray, accumulate, pt.Tensor.item], in_flight=3).map(map(float, range(50)))
    assert list(results) == list(itertools.accumulate(range(50)))


def test_a_tuple_is_spread_over_several_parameters():
    assert list(Pipeline([lambda a, b: (a + b, a), lambda pair: pair[::-1], divmod]).map([(7, 2)])) == [(0, 7)]


@pytest.mark.parametrize("in_flight", [1, 2, 5])
def test_an_endless_source_is_read_no_further_than_in_flight(in_flight):
    source = itertools.count()
    for result in Pipeline([abs, abs, abs], in_flight=in_flight).map(source):
        if result == 10:
            break
    assert next(source) <= 11 + in_flight
    assert stage_threads() == []


def test_an_abandoned_map_ends_its_threads():
    cycle = [Pipeline([abs, abs]).map(itertools.count())]
    cycle.append(cycle)
    assert next(cycle[0]) == 0
    del cycle
    gc.collect()
    assert stage_threads() == []


def test_an_empty_source():
    assert list(Pipeline([abs]).map([])) == []


def test_each_item_has_its_own_context():
    name = contextvars.ContextVar("name", default=None)

    def first(item):
        assert name.get() is None
        name.set(item)

    assert list(Pipeline([first, lambda _: name.get()], in_flight=4).map(range(9))) == list(range(9))


@every_count
def test_run_loops_exactly(count):
    counts = [0] * count

    def counting(at):
        def stage(x):
            counts[at] += 1
            return x + counts[at]

        return stage

    pipeline, total = Pipeline([counting(at) for at in range(count)]), 0
    for loops in (1, 2, 3, 4, 7, 1, 10):
        total += loops
        assert pipeline.run(pt.asarray(0), loops=loops).item() == count * total
        assert counts == [total] * count


@pytest.mark.parametrize("failing", [0, 1, 2])
def test_a_failure_names_the_stage_and_the_item(failing):
    def stage(at):
        return lambda item: {}[item] if (at, item) == (failing, 3) else item

    pipeline, delivered = Pipeline([stage(at) for at in range(3)], in_flight=4), []
    with pytest.raises(KeyError, match=f"stage {failing} failed on item 3") as caught:
        delivered.extend(pipeline.map(itertools.count()))
    assert isinstance(caught.value, pt.Error)
    assert (delivered, stage_threads()) == ([0, 1, 2], [])
    assert list(pipeline.map([5, 6])) == [5, 6]


def test_a_late_failure_belongs_to_its_stage_and_is_raised_once():
    table = pt.arange(3.0)
    results = Pipeline([pt.asarray, lambda index: table[index], pt.exp]).map([[0], [7], [1]])
    assert next(results).tolist() == [1]
    with pytest.raises(IndexError, match="stage 1 failed on item 1"):
        next(results)
    assert list(results) == []
    pt.sync()


def test_stop_iteration_in_a_stage_is_no_clean_stop():
    with pytest.raises(RuntimeError, match="stage 0 failed on item 0"):
        list(Pipeline([lambda _: next(iter(()))]).map([1]))


def test_the_sources_error_comes_after_the_earlier_results():
    delivered = []
    with pytest.raises(ZeroDivisionError):
        delivered.extend(Pipeline([abs], in_flight=8).map(6 // n for n in (1, 2, 0, 3)))
    assert delivered == [6, 3]


def test_two_maps_share_a_pipeline():
    pipeline = Pipeline([lambda x: x + 1, lambda x: 2 * x])
    assert list(pipeline.map(pipeline.map(range(4)))) == [6, 10, 14, 18]


@pytest.mark.parametrize(
    "call",
    [
        lambda: Pipeline([]),
        lambda: Pipeline([1]),
        lambda: Pipeline(abs),
        lambda: Pipeline([abs], in_flight=0),
        lambda: Pipeline([abs], devices=cpu_devices(2)),
        lambda: Pipeline([abs], devices="cpu"),
        lambda: Pipeline([abs]).run(1, loops=0),
        lambda: Pipeline([abs]).map(3),
        lambda: pt.jit(Pipeline([abs]).run)(pt.ones(1)),
    ],
)
def test_bad_arguments(call):
    with pytest.raises(pt.Error):
        call()


@pytest.mark.parametrize("seed", range(60))
def test_delays_and_failures_never_hang_or_reorder(seed):
    rng = random.Random(seed)
    count, items = rng.randint(1, 4), rng.randint(0, 25)
    places = list(itertools.product(range(items), range(count)))
    delays = {place: rng.choice([0, 0, 0, 1e-4, 2e-3]) for place in places}
    failures = set(rng.sample(places, min(len(places), rng.randint(0, 3))))
    wanted, seen = rng.choice([items, items, rng.randint(0, items)]), [[] for _ in range(count)]

    def stage(at):
        def work(x):
            seen[at].append(item := int(x[0].item()))
            time.sleep(delays[item, at])
            if (item, at) in failures:
                raise ArithmeticError("injected")
            return x + pt.asarray([0, at + 1])

        return work

    pipeline = Pipeline(map(stage, range(count)), rng.choice([None, cpu_devices(count)]), rng.randint(1, 6))
    for _ in range(2):
        delivered, complaint = [], None
        try:
            for result in itertools.islice(pipeline.map(pt.asarray([item, 0]) for item in range(items)), wanted):
                delivered.append(result.tolist())
                time.sleep(rng.choice([0, 0, 1e-3]))
        except ArithmeticError as error:
            complaint = str(error)
        item, at = min(failures, default=(items, None))
        assert delivered == [[each, count * (count + 1) // 2] for each in range(min(item, wanted))]
        assert complaint == (f"stage {at} failed on item {item}: injected" if item < wanted else None)
        assert all(own == list(range(len(own))) for own in seen)
        assert stage_threads() == []
        failures.clear()
        [own.clear() for own in seen]


def test_an_item_keeps_its_values_when_their_owner_goes_on():
    total, buffer = pt.zeros(1), np.zeros(1, np.float32)

    def source():
        for number in range(6):
            buffer[0] = number
            yield buffer

    results = list(Pipeline([lambda x: {"sum": total.add_(x)}, dict], in_flight=6).map(source()))
    assert [result["sum"].item() for result in results] == [0, 1, 3, 6, 10, 15]


def test_with_one_in_flight_the_source_may_wait_for_each_result():
    results = [0]
    for result in Pipeline([lambda n: n + 1, abs], in_flight=1).map(results[at] for at in range(4)):
        results.append(result)
    assert results == [0, 1, 2, 3, 4]
