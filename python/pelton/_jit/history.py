"""What a compiled function has learned from its earlier traces."""

from collections.abc import Hashable
from dataclasses import dataclass, field


@dataclass
class History:
    # By the key of a place: the axes that a trace saw change, for each tensor there.
    growth: dict[Hashable, list[set[int]]] = field(default_factory=dict)
    # By the key of a place or the name of an argument: the leaves that are numbers, and have changed.
    changing: dict[Hashable, set[int]] = field(default_factory=dict)
    # Those of them that the function cannot be traced with as inputs.
    fixed: set[Hashable] = field(default_factory=set)
    # Whether the formula of some size has become too long, so that no size can stay open.
    has_fixed_sizes: bool = False
    # Whether the function may ask if a tensor is a `Parameter`.
    tests_tensor_classes: bool = False

    def note_change(self, key: Hashable, leaf: int) -> None:
        self.changing.setdefault(key, set()).add(leaf)

    def inputs(self, key: Hashable) -> set[int]:
        """The leaves that are to be inputs. Each costs a little at every call, so a long list of them is not."""
        leaves = self.changing.get(key, set())
        return set() if key in self.fixed or len(leaves) > _MOST_INPUTS_IN_ONE_PLACE else leaves


_MOST_INPUTS_IN_ONE_PLACE = 256
