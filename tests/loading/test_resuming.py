"""A loader that is given a saved state goes on as the one that saved it would have."""

import io
import multiprocessing
import random
from itertools import islice

import numpy as np
import pytest

import pelton as pt
from loading.samples import Bookmarked, Calling, Shuffled, noisy, plain
from pelton.utils import data
from pelton.utils.data import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


def saved(state):
    pt.save(state, file := io.BytesIO())
    return pt.load(io.BytesIO(file.getvalue()))


def seed(number):
    pt.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


class NumPyOrder:
    def __iter__(self):
        yield from np.random.permutation(9)


LOADERS = {
    "in order": lambda: DataLoader(range(9), 2),
    "shuffled": lambda: DataLoader(range(9), 2, shuffle=True),
    "unbatched": lambda: DataLoader(pt.arange(5), None, shuffle=True),
    "replacement": lambda: DataLoader(range(9), 2, sampler=data.RandomSampler(range(9), True, 8, pt.Generator())),
    "weighted": lambda: DataLoader(range(9), 2, sampler=data.WeightedRandomSampler([1] * 9, 9), drop_last=True),
    "own sampler": lambda: DataLoader(range(9), 2, sampler=NumPyOrder()),
    "stateful sampler": lambda: DataLoader(range(13), 3, sampler=Bookmarked(), num_workers=1),
    "workers": lambda: DataLoader(Calling(13, noisy), 2, shuffle=True, num_workers=2),
    "stream": lambda: DataLoader(Shuffled(), 3, collate_fn=lambda rows: pt.asarray([row[0] for row in rows])),
    "stream with workers": lambda: DataLoader(Shuffled(), 3, num_workers=2),
    "stateful stream": lambda: DataLoader(Bookmarked(), 3),
    "stateful stream with workers": lambda: DataLoader(Bookmarked(), 3, num_workers=2),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_an_epoch_resumes_after_any_batch(kind):
    seed(0)
    loader, batches, states = LOADERS[kind](), [], []
    for batch in loader:
        batches.append(plain(batch))
        states.append(saved(loader.state_dict()))
    assert len(batches) > 3
    for count, state in enumerate(states, 1):
        seed(count)
        (loader := LOADERS[kind]()).load_state_dict(state)
        assert plain(loader) == batches[count:]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_a_run_that_is_resumed_at_every_step_is_the_run_without_a_break(options):
    def make():
        samples = Calling(6, noisy) if options else range(6)
        return DataLoader(samples, 2, shuffle=True, generator=pt.Generator().manual_seed(1), **options)

    loader = make()
    expected, found, state = [plain(loader) for _ in range(3)], [[]], make().state_dict()
    while len(found) < 4:
        (loader := make()).load_state_dict(saved(state))
        if batch := plain(islice(loader, 1)):
            found[-1] += batch
        else:
            found.append([])
        state = loader.state_dict()
    assert found[:3] == expected


def test_resuming_fetches_nothing_twice_and_leaves_the_random_numbers_of_the_process_alone():
    fetched = []
    loader = DataLoader(Calling(9, lambda index: fetched.append(index) or index), 3, shuffle=True)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    before = pt.get_rng_state().tolist()
    list(loader)
    assert (sorted(fetched), pt.get_rng_state().tolist()) == (list(range(9)), before)

    next(iter(stream := DataLoader(Bookmarked(), 10)))
    (resumed := DataLoader(Bookmarked(least=10), 10)).load_state_dict(stream.state_dict())
    assert plain(resumed) == [[10, 11, 12]]


def test_the_epoch_of_a_distributed_sampler_is_restored():
    first, second = (DataLoader(range(20), 2, sampler=data.DistributedSampler(range(20), 2, 1)) for _ in range(2))
    first.sampler.set_epoch(3)
    next(batches := iter(first))
    second.load_state_dict(saved(first.state_dict()))
    assert plain(second) == plain(batches)


def test_batches_that_came_out_of_order_are_not_repeated_whatever_the_number_of_workers():
    gate = multiprocessing.Event()
    samples = Calling(9, lambda index: index if index or gate.wait(60) else None)
    batches = iter(loader := DataLoader(samples, None, num_workers=2, prefetch_factor=1, in_order=False))
    assert list(islice(batches, 3)) == [1, 2, 3]
    gate.set()
    (resumed := DataLoader(samples, None)).load_state_dict(saved(loader.state_dict()))
    assert list(resumed) == [0, 4, 5, 6, 7, 8]


def test_a_state_that_cannot_be_resumed_is_refused():
    class Unseeded:
        def __iter__(self):
            return iter(np.random.default_rng().permutation(1000))

    next(iter(loader := DataLoader(range(1000), 10, sampler=Unseeded())))
    with pytest.raises(ValueError, match=r"'batch_size': 10.* but this one has .*'batch_size': 5"):
        DataLoader(range(1000), 5).load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="not the state_dict of a loader"):
        loader.load_state_dict({"epoch": 1})
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(RuntimeError, match="does not repeat its order"):
        iter(loader)
