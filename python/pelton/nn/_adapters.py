"""What a layer does with the low-rank adapters that `pelton.add_lora` has given its weights."""

import math
from typing import TYPE_CHECKING, NamedTuple

from pelton._core import Device, DType, Tensor

if TYPE_CHECKING:
    from pelton.nn._module import Module

# The adapter of the weight `w` is the two parameters `w.lora_A` and `w.lora_B` of the same module.
SUFFIXES = (".lora_A", ".lora_B")


class Matrix(NamedTuple):
    """A weight that can take an adapter."""

    name: str
    outputs: int
    inputs: int
    dtype: DType
    device: Device
    # The other names by which a pattern can choose it.
    aliases: tuple[str, ...] = ()


def matrices(module: "Module", *names: str) -> list[Matrix]:
    """Those of these weights that the module has. The first axis of each is that of its outputs."""
    weights = {name: weight for name in names if (weight := getattr(module, name)) is not None}
    return [Matrix(name, x.shape[0], math.prod(x.shape[1:]), x.dtype, x.device) for name, x in weights.items()]


def factors(module: "Module", name: str) -> tuple[Tensor, Tensor]:
    """`down` and `up`, where the weight's update is `up @ down`."""
    down, up = (getattr(module, name + suffix) for suffix in SUFFIXES)
    scale = module._lora_scales[name]
    return down, up if scale == 1 else up * scale


def merged(module: "Module", name: str) -> Tensor:
    """The weight with its update, if it has an adapter."""
    weight: Tensor = getattr(module, name)
    if name not in module._lora_scales:
        return weight
    down, up = factors(module, name)
    return weight + (up @ down).reshape(weight.shape).astype(weight.dtype)
