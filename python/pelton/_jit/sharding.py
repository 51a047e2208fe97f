"""One executable on several devices at once."""

from collections.abc import Iterator, Sequence
from typing import Any

from pelton import _core
from pelton._core import Device, Tensor, Token
from pelton._failures import restated
from pelton._jit.trace import Host, Trace
from pelton.errors import UnsupportedError


class ShardedToken:
    """The end of all shards' runs. As a sequence, it has the `Token` of each."""

    def __init__(self, tokens: list[Token], devices: list[Device]) -> None:
        self._tokens, self._devices = tokens, devices

    def is_ready(self) -> bool:
        """Whether every shard has ended, well or not."""
        return all(token.is_ready() for token in self._tokens)

    def wait(self) -> None:
        """Waits for every shard. If any has failed, the error lists each failure, and has them as `failures`."""
        failures = dict(_core.shard_failures(self._tokens))
        if not failures:
            return
        lines = [f"shard {shard} on {self._devices[shard]}: {error}" for shard, error in failures.items()]
        cause = min(failures.values(), key=lambda error: "was given up" in str(error))
        error = restated(cause, "\n  ".join([f"{len(failures)} of {len(self)} shards failed:", *lines]))
        error.failures = failures  # type: ignore[attr-defined]
        raise error

    def __len__(self) -> int:
        return len(self._devices)

    def __getitem__(self, shard: int) -> Token:
        return self._tokens[shard]

    def __iter__(self) -> Iterator[Token]:
        return iter(self._tokens)


def start(
    trace: Trace, shards: Sequence[list[Any]], devices: list[Device], kept: list[Any]
) -> tuple[list[list[Tensor]], ShardedToken]:
    """`shards` has the leaves of each call. The results go by output, and then by device."""
    if trace.rebindings:
        raise UnsupportedError("it changes state, an attribute of a module, so its shards would race")
    calls = []
    for leaves, device in zip(shards, devices, strict=True):
        if isinstance(tensors := trace.operands(leaves, False), Exception):
            raise tensors
        calls.append((tensors, trace.signature.sizes(leaves), device))
    first, second = _core.execute_sharded(trace.program, calls, Host(trace.callbacks, kept))
    if isinstance(second, _core.Mismatch):
        error = trace.error(second)
        raise type(error)(f"in shard {first}, {error}")
    assert not isinstance(first, int)
    return [[*output] for output in zip(*first, strict=True)], ShardedToken(second, devices)
