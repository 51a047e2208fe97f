"""The paths under which PyTorch defines its layers, such as `nn.modules.batchnorm`. Each shows all of `nn`.

They also have the private base classes that programs derive from and test for, such as `_BatchNorm` and `_Loss`.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from pelton import nn
from pelton._utils.lacking import lacking
from pelton.nn import _convolution, _dropout, _lazy, _loading, _loss_layers, _normalization_layers, _pooling_layers
from pelton.nn.modules import utils

__all__ = ["utils"]

_PATHS = (
    "activation", "adaptive", "batchnorm", "channelshuffle", "container", "conv", "distance", "dropout", "flatten",
    "fold", "instancenorm", "lazy", "linear", "loss", "module", "normalization", "padding", "pixelshuffle", "pooling",
    "rnn", "sparse", "transformer", "upsampling",
)  # fmt: skip
_HIDDEN = {
    "LazyModuleMixin": _lazy.LazyModuleMixin,
    "NonDynamicallyQuantizableLinear": nn.Linear,
    "_AdaptiveAvgPoolNd": _pooling_layers._AdaptiveAvgPool,
    "_AdaptiveMaxPoolNd": _pooling_layers._AdaptiveMaxPool,
    "_AvgPoolNd": _pooling_layers._AvgPool,
    "_BatchNorm": _normalization_layers._BatchNorm,
    "_ConvNd": _convolution._Convolution,
    "_ConvTransposeNd": _convolution._ConvTranspose,
    "_DropoutNd": _dropout._Dropout,
    "_IncompatibleKeys": _loading.IncompatibleKeys,
    "_InstanceNorm": _normalization_layers._InstanceNorm,
    "_Loss": _loss_layers._Loss,
    "_MaxPoolNd": _pooling_layers._MaxPool,
    "_NormBase": _normalization_layers._TrackingNorm,
    "_WeightedLoss": _loss_layers._WeightedLoss,
    "_pair": utils._pair,
    "_single": utils._single,
    "_triple": utils._triple,
}


def __getattr__(name: str) -> Any:
    if name in _HIDDEN:
        return _HIDDEN[name]
    return getattr(nn, name) if name[0] != "_" and hasattr(nn, name) else lacking("torch.nn.modules")(name)


for _name in _PATHS:
    _path = globals()[_name] = sys.modules[f"{__name__}.{_name}"] = ModuleType(f"{__name__}.{_name}", __doc__)
    vars(_path).update(__getattr__=__getattr__, __spec__=ModuleSpec(_path.__name__, None))
