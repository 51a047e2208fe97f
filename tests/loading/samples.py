"""Datasets for the tests of the loader. They are in a module that a spawned worker can import."""

import random

import numpy as np

import pelton as pt
from pelton.utils import data


class Calling(data.Dataset):
    """Its samples are what a function gives for each index."""

    def __init__(self, count, function):
        self.count, self.function = count, function

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.function(index)


def noisy(index):
    return index, random.random(), np.random.rand(), pt.rand(())


def share(count):
    info = data.get_worker_info()
    return range(count) if info is None else range(info.id, count, info.num_workers)


class Shuffled(data.IterableDataset):
    """A stream whose order is random, and whose first worker has the least to give."""

    def __iter__(self):
        order = [index for index in share(23) if index % 2 or index < 9]
        random.shuffle(order)
        return map(noisy, order)


class Bookmarked(data.IterableDataset):
    """A stream that knows its place, and would fail if it were read again from the start."""

    def __init__(self, least=0):
        self.place, self.least = 0, least

    def __iter__(self):
        for index in share(13)[self.place :]:
            assert index >= self.least
            self.place += 1
            yield index
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def plain(batches):
    if isinstance(batches, pt.Tensor):
        return batches.tolist()
    return [plain(batch) for batch in batches]
