"""`nn.DataParallel`, which takes its devices from where the module is."""

from collections.abc import Sequence
from typing import Any

from pelton._core import Device
from pelton.nn import Module
from pelton.nn._conversions import moved_tree
from pelton.parallel import _data_parallel
from pelton.providers._registry import devices


class DataParallel(Module):
    """`pelton.parallel.DataParallel` on the GPUs of the module's kind: all, or those in `device_ids`.

    With the module on the CPU, with one GPU, or with a `dim` other than 0, it calls the module on the whole batch.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[int | Device | str] | None = None,
        output_device: int | Device | str | None = None,
        dim: int = 0,
    ) -> None:
        super().__init__()
        self.module, self.device_ids, self.output_device, self.dim = module, device_ids, output_device, dim
        # What the splitter has learned about the module's calls.
        self._splits: dict[Any, bool] = {}

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        home = next((tensor.device for tensor in self.module.parameters()), None)
        if home is None or home.type == "cpu":
            return self.module(*inputs, **kwargs)
        group = [_beside(home, each) for each in self.device_ids or ()] or [
            each for each in devices() if each.type == home.type
        ]
        runner = self.module
        if len(group) > 1 and self.dim == 0:
            runner = _data_parallel.DataParallel(self.module, group)
            runner._splits = self._splits
        inputs, kwargs = moved_tree((inputs, kwargs), home)
        return moved_tree(
            runner(*inputs, **kwargs), home if self.output_device is None else _beside(home, self.output_device)
        )


def _beside(home: Device, device: int | Device | str) -> Device:
    return Device(f"{home.type}:{device}" if isinstance(device, int) else device)
