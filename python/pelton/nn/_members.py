"""A module's members of one role as a dict, which is how PyTorch keeps them."""

from collections.abc import Iterator, MutableMapping
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

if TYPE_CHECKING:
    from pelton.nn._module import Module

Role: TypeAlias = Literal["parameter", "buffer", "module"]


class Members(MutableMapping[str, Any]):
    """It writes through, and checks nothing: programs put computed tensors in the place of parameters this way."""

    def __init__(self, module: "Module", role: Role) -> None:
        self._module, self._role = module, role

    def __getitem__(self, name: str) -> Any:
        if self._module._roles.get(name) != self._role:
            raise KeyError(name)
        return getattr(self._module, name)

    def __setitem__(self, name: str, value: Any) -> None:
        self._module._put_member(name, value, self._role)

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        delattr(self._module, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._module._slots(self._role))

    def __len__(self) -> int:
        return len(self._module._slots(self._role))

    def __repr__(self) -> str:
        return repr(dict(self))
