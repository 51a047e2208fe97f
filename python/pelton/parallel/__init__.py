"""More than one device in one process: shards of a batch, and the stages of a pipeline."""

from pelton.parallel._cut import stage
from pelton.parallel._data_parallel import DataParallel
from pelton.parallel._pipeline import Pipeline
from pelton.parallel._shards import cpu_devices, pmap

__all__ = ["DataParallel", "Pipeline", "cpu_devices", "pmap", "stage"]
