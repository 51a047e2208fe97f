"""Low-rank adaptation (LoRA) of any module."""

import math
from collections.abc import Sequence

from pelton._array.creation import zeros
from pelton._array.random import rand
from pelton.errors import InvalidValueError
from pelton.nn._adapters import SUFFIXES
from pelton.nn._module import Module
from pelton.nn._parameter import Parameter
from pelton.nn._patterns import Patterns


def add_lora(module: Module, rank: int, alpha: float | None = None, match: str | Sequence[str] = "*") -> list[str]:
    """Gives each matching matrix or filter bank a low-rank update, scaled by `alpha / rank`, and gives their names.

    From then on only such updates train. `alpha` is `rank` by default. The results do not change until they do.
    A pattern is a glob, and matches a weight by its name or by that of its layer. Quantized weights stay as they are.
    A subclass of a layer that has a `forward` of its own is left out.
    """
    patterns = Patterns("add_lora", module, match)
    if isinstance(rank, bool) or not isinstance(rank, int) or rank < 1:
        raise InvalidValueError(f"add_lora: the rank must be a whole number above 0, not {rank!r}")
    if alpha is not None and not (isinstance(alpha, int | float) and math.isfinite(alpha)):
        raise InvalidValueError(f"add_lora: alpha must be a finite number, not {alpha!r}")
    chosen = {
        name: (owner, matrix)
        for path, owner in module.named_modules()
        if _applies_adapters(owner)
        for matrix in owner._matrices()
        if matrix.name not in owner._lora_scales and (name := patterns.pick(path, matrix.name, matrix.aliases))
    }
    patterns.check_all_matched("matrix or filter bank that has no adapter yet")

    # Everything that can fail comes first, so that a failure leaves the module as it was.
    adapters: dict[Module, dict[str, list[Parameter]]] = {}
    for owner, (name, outputs, inputs, dtype, device, _) in chosen.values():
        down = (rand(rank, inputs, dtype=dtype, device=device) * 2 - 1) / math.sqrt(max(inputs, 1))
        up = zeros((outputs, rank), dtype=dtype, device=device)
        adapters.setdefault(owner, {})[name] = [Parameter(down), Parameter(up)]
    for owner, own in adapters.items():
        owner._make_room_for_adapters(list(own), rank)
    for name, parameter in module.named_parameters():
        if not name.endswith(SUFFIXES):
            parameter.requires_grad_(False).grad = None
    for owner, own in adapters.items():
        for name, pair in own.items():
            for suffix, parameter in zip(SUFFIXES, pair, strict=True):
                owner._set_member(name + suffix, parameter, "parameter")
        owner._lora_scales = {**owner._lora_scales, **dict.fromkeys(own, 1.0 if alpha is None else alpha / rank)}
    return list(chosen)


def _applies_adapters(module: Module) -> bool:
    """Whether its `forward` is that of the class which lists its matrices. Another may read a weight directly."""
    return "_matrices" in next(
        vars(kind) for kind in type(module).__mro__ if vars(kind).keys() & {"forward", "_matrices"}
    )
