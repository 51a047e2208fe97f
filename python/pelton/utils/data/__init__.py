"""Datasets, samplers, and the `DataLoader` that makes batches of them, as in `torch.utils.data`."""

from typing import TYPE_CHECKING

from pelton._utils.lacking import lacking
from pelton.utils.data._utils.collate import default_collate, default_convert
from pelton.utils.data._worker import get_worker_info
from pelton.utils.data.dataloader import DataLoader
from pelton.utils.data.dataset import (
    ChainDataset,
    ConcatDataset,
    Dataset,
    IterableDataset,
    StackDataset,
    Subset,
    TensorDataset,
    random_split,
)
from pelton.utils.data.distributed import DistributedSampler
from pelton.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

__all__ = [
    "BatchSampler", "ChainDataset", "ConcatDataset", "DataLoader", "Dataset", "DistributedSampler", "IterableDataset",
    "RandomSampler", "Sampler", "SequentialSampler", "StackDataset", "Subset", "SubsetRandomSampler", "TensorDataset",
    "WeightedRandomSampler", "default_collate", "default_convert", "get_worker_info", "random_split",
]  # fmt: skip

if not TYPE_CHECKING:
    __getattr__ = lacking("torch.utils.data")
