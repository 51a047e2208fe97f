"""The operations of the layers, as functions that take their weights as arguments."""

import typing as _typing

from pelton._utils.lacking import lacking as _lacking
from pelton.nn._activations import *
from pelton.nn._attention import multi_head_attention_forward as multi_head_attention_forward
from pelton.nn._attention import scaled_dot_product_attention as scaled_dot_product_attention
from pelton.nn._blocks import channel_shuffle as channel_shuffle
from pelton.nn._blocks import fold as fold
from pelton.nn._blocks import pixel_shuffle as pixel_shuffle
from pelton.nn._blocks import pixel_unshuffle as pixel_unshuffle
from pelton.nn._blocks import unfold as unfold
from pelton.nn._convolution import conv1d as conv1d
from pelton.nn._convolution import conv2d as conv2d
from pelton.nn._convolution import conv3d as conv3d
from pelton.nn._convolution import conv_transpose1d as conv_transpose1d
from pelton.nn._convolution import conv_transpose2d as conv_transpose2d
from pelton.nn._convolution import conv_transpose3d as conv_transpose3d
from pelton.nn._ctc import ctc_loss as ctc_loss
from pelton.nn._distances import cosine_similarity as cosine_similarity
from pelton.nn._distances import normalize as normalize
from pelton.nn._distances import pairwise_distance as pairwise_distance
from pelton.nn._distances import pdist as pdist
from pelton.nn._dropout import alpha_dropout as alpha_dropout
from pelton.nn._dropout import dropout as dropout
from pelton.nn._dropout import dropout1d as dropout1d
from pelton.nn._dropout import dropout2d as dropout2d
from pelton.nn._dropout import dropout3d as dropout3d
from pelton.nn._dropout import feature_alpha_dropout as feature_alpha_dropout
from pelton.nn._embedding import embedding as embedding
from pelton.nn._embedding import embedding_bag as embedding_bag
from pelton.nn._embedding import one_hot as one_hot
from pelton.nn._interpolation import affine_grid as affine_grid
from pelton.nn._interpolation import grid_sample as grid_sample
from pelton.nn._interpolation import interpolate as interpolate
from pelton.nn._interpolation import upsample as upsample
from pelton.nn._interpolation import upsample_bilinear as upsample_bilinear
from pelton.nn._interpolation import upsample_nearest as upsample_nearest
from pelton.nn._linear import bilinear as bilinear
from pelton.nn._linear import linear as linear
from pelton.nn._losses import *
from pelton.nn._margin_losses import *
from pelton.nn._normalization import *
from pelton.nn._padding import pad as pad
from pelton.nn._pooling import *

# Type checkers take `X as X` for an export. Programs get the same names as `__all__`.
if not _typing.TYPE_CHECKING:
    __all__ = [name for name in dir() if not name.startswith("_")]
    __getattr__ = _lacking("torch.nn.functional")
