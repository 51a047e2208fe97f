"""A module whose batch is divided among devices."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

from pelton import _core
from pelton._core import Device, Tensor
from pelton._messages import type_name
from pelton._state.modes import no_grad
from pelton._utils import log, pytree
from pelton.errors import DTypeError, InvalidValueError
from pelton.nn import Module
from pelton.parallel import _batches
from pelton.parallel._batches import Batch
from pelton.parallel._partial_loss import Term, are_alike, is_plain_mean, terms_of, whole_loss, with_partial_losses
from pelton.parallel._shards import map_parts

# For each 0-d result, by its place among the leaves: each part's terms, or None where those are unknown.
_Scalars: TypeAlias = dict[int, list[Any]]


class DataParallel(Module):
    """Runs `module` on a part of the batch on each device, and gives what it would for the whole batch.

    Results with rows are joined, and Pelton's losses are weighed, also in sums. A module that returns any other 0-d
    tensor, or does anything else with a loss, gets the whole batch on the first device. Each part has its own batch
    statistics and random masks, and the first one updates the buffers.
    """

    def __init__(self, module: Module, devices: Iterable[Device | str]) -> None:
        super().__init__()
        if not isinstance(module, Module):
            raise DTypeError(f"DataParallel: needs a Module, not {type_name(module)}")
        self.module, self.devices = module, _batches.device_list("DataParallel", devices)
        # For each kind of call that has been tried, whether its parts add up to the whole.
        self._splits: dict[Any, bool] = {}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        batch = Batch("DataParallel", (args, kwargs))
        kind = None if _core.is_tracing() else (batch.structure, batch.rows, self.module.training)
        if batch.may_hold_a_shared_mask() or self._splits.get(kind) is False:
            return _Run(self.module, batch, self.devices[:1]).result()
        restore = _saved_state(self.module)
        split = _Run(self.module, batch, [each for at, each in enumerate(self.devices) if at == 0 or batch.rows > at])
        if len(split.rows) == 1 or (split.has_terms() and (split.is_evident() or self._adds_up(split, batch, kind))):
            return split.result()
        restore()
        if kind is not None:
            self._splits[kind] = False
        log.info("parallel", "DataParallel cannot weigh a loss or a 0-d result, and runs on %s alone", self.devices[0])
        return _Run(self.module, batch, self.devices[:1]).result()

    def _adds_up(self, split: "_Run", batch: Batch, kind: Any) -> bool:
        """Compares the parts with a trial on the whole batch, once for each kind of call, which no hook sees."""
        if kind is not None and kind not in self._splits:
            restore, trial = _saved_state(self.module), _replica(self.module, {}, with_hooks=False)
            try:
                # A module may fail without its hooks. Any other failure comes again when it runs on one device.
                with no_grad(), suppress(Exception):
                    self._splits[kind] = split.adds_up_to(_Run(trial, batch, self.devices[:1]))
            finally:
                restore()
        return self._splits.get(kind, False)


class _Run:
    """One call of a module for each part of a batch."""

    def __init__(self, module: Module, batch: Batch, devices: list[Device]) -> None:
        parts = batch.split(len(devices))
        modules = [module, *(_replica(module, {}) for _ in parts[1:])]
        calls: list[Callable[..., Any]] = [partial(_result_and_terms, each) for each in modules]
        results, terms, strays = zip(*map_parts(calls, parts, devices, True), strict=True)
        self.rows, self._device, self._has_stray_loss = [part.rows for part in parts], batch.device, any(strays)
        self._leaves, self._structure = _batches.by_leaf("DataParallel", results)
        self._scalars: _Scalars = {at: [each.get(at) for each in terms] for at in terms[0]}
        if len(parts) > 1 and any(self._leaves[at][0].dtype.name == "bool" for at in self._scalars):
            raise InvalidValueError("DataParallel: cannot join a 0-d bool; return one for each row")

    def has_terms(self) -> bool:
        """Whether the 0-d results are made of the module's losses and hold them all, in the same way in all parts."""
        return not self._has_stray_loss and all(
            terms is not None and are_alike(terms, parts[0]) for parts in self._scalars.values() for terms in parts
        )

    def is_evident(self) -> bool:
        """Weights that each part has made for itself could follow from its labels."""
        return all(
            is_plain_mean(term, rows) and term.class_weights is first.class_weights
            for parts in self._scalars.values()
            for terms, rows in zip(parts, self.rows, strict=True)
            for term, first in zip(terms, parts[0], strict=True)
        )

    def adds_up_to(self, whole: "_Run") -> bool:
        """Whether the whole batch has the same terms, each over the rows of all parts."""

        def rows(term: Term) -> int:
            return term.input_shape[0] if term.input_shape else 1

        def adds_up(parts: list[list[Term]], terms: list[Term]) -> bool:
            totals = [sum(map(rows, same)) for same in zip(*parts, strict=True)]
            return are_alike(parts[0], terms) and totals == [*map(rows, terms)]

        is_comparable = whole.has_terms() and whole._scalars.keys() == self._scalars.keys()
        return is_comparable and all(adds_up(parts, whole._scalars[at][0]) for at, parts in self._scalars.items())

    def result(self) -> Any:
        remedy = "use pmap, and join the results yourself"
        leaves = [
            whole_loss(self._scalars[at], each[0], self._device)
            if at in self._scalars and len(each) > 1
            else _batches.joined("DataParallel", each, self.rows, self._device, remedy)
            for at, each in enumerate(self._leaves)
        ]
        return pytree.unflatten(self._structure, leaves)


def _result_and_terms(module: Module, /, *args: Any, **kwargs: Any) -> tuple[Any, dict[int, Any], bool]:
    """Also tells whether a loss went anywhere but into a 0-d result, such as an attribute or a stack of losses."""
    result, count = with_partial_losses(module, *args, **kwargs)
    leaves = enumerate(pytree.leaves(result))
    scalars = {at: terms_of(leaf) for at, leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim == 0}
    return result, scalars, len({term.call for terms in scalars.values() for term in terms or ()}) < count


def _replica(module: Module, known: dict[int, Module], with_hooks: bool = True) -> Module:
    """The same tensors in modules of its own, so that the attributes that `forward` sets are no other shard's."""
    if not issubclass(type(module), Module):
        # It is compiled.
        return module
    if id(module) not in known:
        twin = known[id(module)] = object.__new__(type(module))
        children = {name: _replica(child, known, with_hooks) for name, child in module._members("module")}
        vars(twin).update(vars(module) | children, _roles=dict(module._roles), _transient=set(module._transient))
        vars(twin)["_hooks"] = module._hooks if with_hooks else []
    return known[id(module)]


def _saved_state(module: Module) -> Callable[[], None]:
    """A function that puts the module's attributes and buffers back as they are now."""
    modules = [each for each in module.modules() if issubclass(type(each), Module)]
    tables = [(table, dict(table)) for each in modules for table in (vars(each), each._roles)]
    buffers = [(buffer, _core.snapshot(buffer)) for buffer in module.buffers()]

    @no_grad()
    def restore() -> None:
        for present, saved in tables:
            present.clear()
            present.update(saved)
        for buffer, value in buffers:
            buffer.copy_(value)

    return restore
