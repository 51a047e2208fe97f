"""Layers and the means to build models from them, with PyTorch's names, defaults and state dict keys."""

import importlib as _importlib
import typing as _typing

from pelton._utils.lacking import lacking as _lacking
from pelton.nn import _above, _recurrent
from pelton.nn import functional as functional
from pelton.nn import init as init
from pelton.nn import parameter as parameter
from pelton.nn import utils as utils
from pelton.nn._activation_layers import *
from pelton.nn._adaptive import AdaptiveLogSoftmaxWithLoss as AdaptiveLogSoftmaxWithLoss
from pelton.nn._attention import MultiheadAttention as MultiheadAttention
from pelton.nn._blocks import ChannelShuffle as ChannelShuffle
from pelton.nn._blocks import Fold as Fold
from pelton.nn._blocks import PixelShuffle as PixelShuffle
from pelton.nn._blocks import PixelUnshuffle as PixelUnshuffle
from pelton.nn._blocks import Unfold as Unfold
from pelton.nn._containers import *
from pelton.nn._convolution import Conv1d as Conv1d
from pelton.nn._convolution import Conv2d as Conv2d
from pelton.nn._convolution import Conv3d as Conv3d
from pelton.nn._convolution import ConvTranspose1d as ConvTranspose1d
from pelton.nn._convolution import ConvTranspose2d as ConvTranspose2d
from pelton.nn._convolution import ConvTranspose3d as ConvTranspose3d
from pelton.nn._ctc import CTCLoss as CTCLoss
from pelton.nn._distances import CosineSimilarity as CosineSimilarity
from pelton.nn._distances import PairwiseDistance as PairwiseDistance
from pelton.nn._dropout import AlphaDropout as AlphaDropout
from pelton.nn._dropout import Dropout as Dropout
from pelton.nn._dropout import Dropout1d as Dropout1d
from pelton.nn._dropout import Dropout2d as Dropout2d
from pelton.nn._dropout import Dropout3d as Dropout3d
from pelton.nn._dropout import FeatureAlphaDropout as FeatureAlphaDropout
from pelton.nn._embedding import Embedding as Embedding
from pelton.nn._embedding import EmbeddingBag as EmbeddingBag
from pelton.nn._interpolation import Upsample as Upsample
from pelton.nn._interpolation import UpsamplingBilinear2d as UpsamplingBilinear2d
from pelton.nn._interpolation import UpsamplingNearest2d as UpsamplingNearest2d
from pelton.nn._lazy import *
from pelton.nn._linear import Bilinear as Bilinear
from pelton.nn._linear import Linear as Linear
from pelton.nn._loss_layers import *
from pelton.nn._margin_layers import *
from pelton.nn._module import Module as Module
from pelton.nn._normalization_layers import *
from pelton.nn._padding import *
from pelton.nn._parameter import Buffer as Buffer
from pelton.nn._parameter import Parameter as Parameter
from pelton.nn._parameter import UninitializedBuffer as UninitializedBuffer
from pelton.nn._parameter import UninitializedParameter as UninitializedParameter
from pelton.nn._pooling_layers import *
from pelton.nn._recurrent import *
from pelton.nn._shapes import Flatten as Flatten
from pelton.nn._shapes import Identity as Identity
from pelton.nn._shapes import Unflatten as Unflatten
from pelton.nn._transformer import *

# Type checkers take `X as X` for an export. Programs get the same names as `__all__`.
if not _typing.TYPE_CHECKING:
    __all__ = [name for name in dir() if not name.startswith("_")]
    __all__ += ["DataParallel", "SyncBatchNorm"]

    # For `isinstance`.
    RNNBase, RNNCellBase = _recurrent._Layers, _recurrent._Cell

    def __getattr__(name: str) -> object:
        if name in ("attention", "common_types", "modules", "parallel"):
            return _importlib.import_module(f"{__name__}.{name}")
        return _above.from_above(name) if name in __all__ else _lacking("torch.nn")(name)
