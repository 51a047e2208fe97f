"""Layers and the means to build models from them, with PyTorch's names, defaults and state dict keys."""

import typing as _typing

from pelton.nn import functional as functional
from pelton.nn import init as init
from pelton.nn import utils as utils
from pelton.nn._activation_layers import *
from pelton.nn._attention import MultiheadAttention as MultiheadAttention
from pelton.nn._containers import *
from pelton.nn._convolution import Conv1d as Conv1d
from pelton.nn._convolution import Conv2d as Conv2d
from pelton.nn._convolution import Conv3d as Conv3d
from pelton.nn._convolution import ConvTranspose1d as ConvTranspose1d
from pelton.nn._convolution import ConvTranspose2d as ConvTranspose2d
from pelton.nn._convolution import ConvTranspose3d as ConvTranspose3d
from pelton.nn._distances import CosineSimilarity as CosineSimilarity
from pelton.nn._distances import PairwiseDistance as PairwiseDistance
from pelton.nn._dropout import Dropout as Dropout
from pelton.nn._dropout import Dropout1d as Dropout1d
from pelton.nn._dropout import Dropout2d as Dropout2d
from pelton.nn._dropout import Dropout3d as Dropout3d
from pelton.nn._interpolation import Upsample as Upsample
from pelton.nn._linear import Embedding as Embedding
from pelton.nn._linear import Linear as Linear
from pelton.nn._loss_layers import *
from pelton.nn._module import Module as Module
from pelton.nn._normalization_layers import *
from pelton.nn._parameter import Parameter as Parameter
from pelton.nn._pooling_layers import *
from pelton.nn._recurrent import *
from pelton.nn._shapes import Flatten as Flatten
from pelton.nn._shapes import Identity as Identity
from pelton.nn._shapes import Unflatten as Unflatten
from pelton.nn._transformer import TransformerEncoder as TransformerEncoder
from pelton.nn._transformer import TransformerEncoderLayer as TransformerEncoderLayer

# Type checkers take `X as X` for an export. Programs get the same names as `__all__`.
if not _typing.TYPE_CHECKING:
    __all__ = [name for name in dir() if not name.startswith("_")]
