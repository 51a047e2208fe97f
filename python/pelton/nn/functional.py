"""The operations of the layers, as functions that take their weights as arguments."""

import typing as _typing

from pelton.nn._activations import *
from pelton.nn._attention import scaled_dot_product_attention as scaled_dot_product_attention
from pelton.nn._convolution import conv1d as conv1d
from pelton.nn._convolution import conv2d as conv2d
from pelton.nn._convolution import conv3d as conv3d
from pelton.nn._convolution import conv_transpose1d as conv_transpose1d
from pelton.nn._convolution import conv_transpose2d as conv_transpose2d
from pelton.nn._convolution import conv_transpose3d as conv_transpose3d
from pelton.nn._distances import cosine_similarity as cosine_similarity
from pelton.nn._distances import normalize as normalize
from pelton.nn._distances import pairwise_distance as pairwise_distance
from pelton.nn._dropout import dropout as dropout
from pelton.nn._dropout import dropout1d as dropout1d
from pelton.nn._dropout import dropout2d as dropout2d
from pelton.nn._dropout import dropout3d as dropout3d
from pelton.nn._interpolation import interpolate as interpolate
from pelton.nn._linear import embedding as embedding
from pelton.nn._linear import linear as linear
from pelton.nn._linear import one_hot as one_hot
from pelton.nn._losses import *
from pelton.nn._normalization import *
from pelton.nn._pooling import *
from pelton.nn._shapes import pad as pad

# Type checkers take `X as X` for an export. Programs get the same names as `__all__`.
if not _typing.TYPE_CHECKING:
    __all__ = [name for name in dir() if not name.startswith("_")]
