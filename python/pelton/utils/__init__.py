"""What PyTorch keeps in `torch.utils`: data loading, and checkpointing of activations."""

from typing import TYPE_CHECKING

from pelton._utils import lazy
from pelton._utils.lacking import lacking

__all__ = ["checkpoint", "data"]

if TYPE_CHECKING:
    from pelton.utils import checkpoint, data
else:
    _find, __dir__ = lazy.attach(__name__, submodules=__all__, members={})

    def __getattr__(name):
        return _find(name) if name in __all__ else lacking("torch.utils")(name)
