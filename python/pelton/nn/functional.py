"""The operations of the layers, as functions that take their weights as arguments."""

import typing as _typing

from pelton.nn._activations import celu as celu
from pelton.nn._activations import elu as elu
from pelton.nn._activations import gelu as gelu
from pelton.nn._activations import glu as glu
from pelton.nn._activations import hardsigmoid as hardsigmoid
from pelton.nn._activations import hardswish as hardswish
from pelton.nn._activations import hardtanh as hardtanh
from pelton.nn._activations import leaky_relu as leaky_relu
from pelton.nn._activations import log_softmax as log_softmax
from pelton.nn._activations import logsigmoid as logsigmoid
from pelton.nn._activations import mish as mish
from pelton.nn._activations import prelu as prelu
from pelton.nn._activations import relu as relu
from pelton.nn._activations import relu6 as relu6
from pelton.nn._activations import selu as selu
from pelton.nn._activations import sigmoid as sigmoid
from pelton.nn._activations import silu as silu
from pelton.nn._activations import softmax as softmax
from pelton.nn._activations import softplus as softplus
from pelton.nn._activations import softsign as softsign
from pelton.nn._activations import tanh as tanh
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
from pelton.nn._losses import binary_cross_entropy as binary_cross_entropy
from pelton.nn._losses import binary_cross_entropy_with_logits as binary_cross_entropy_with_logits
from pelton.nn._losses import cosine_embedding_loss as cosine_embedding_loss
from pelton.nn._losses import cross_entropy as cross_entropy
from pelton.nn._losses import huber_loss as huber_loss
from pelton.nn._losses import kl_div as kl_div
from pelton.nn._losses import l1_loss as l1_loss
from pelton.nn._losses import margin_ranking_loss as margin_ranking_loss
from pelton.nn._losses import mse_loss as mse_loss
from pelton.nn._losses import nll_loss as nll_loss
from pelton.nn._losses import smooth_l1_loss as smooth_l1_loss
from pelton.nn._losses import triplet_margin_loss as triplet_margin_loss
from pelton.nn._normalization import batch_norm as batch_norm
from pelton.nn._normalization import group_norm as group_norm
from pelton.nn._normalization import instance_norm as instance_norm
from pelton.nn._normalization import layer_norm as layer_norm
from pelton.nn._normalization import rms_norm as rms_norm
from pelton.nn._pooling import adaptive_avg_pool1d as adaptive_avg_pool1d
from pelton.nn._pooling import adaptive_avg_pool2d as adaptive_avg_pool2d
from pelton.nn._pooling import adaptive_avg_pool3d as adaptive_avg_pool3d
from pelton.nn._pooling import adaptive_max_pool1d as adaptive_max_pool1d
from pelton.nn._pooling import adaptive_max_pool2d as adaptive_max_pool2d
from pelton.nn._pooling import adaptive_max_pool3d as adaptive_max_pool3d
from pelton.nn._pooling import avg_pool1d as avg_pool1d
from pelton.nn._pooling import avg_pool2d as avg_pool2d
from pelton.nn._pooling import avg_pool3d as avg_pool3d
from pelton.nn._pooling import max_pool1d as max_pool1d
from pelton.nn._pooling import max_pool2d as max_pool2d
from pelton.nn._pooling import max_pool3d as max_pool3d
from pelton.nn._shapes import pad as pad

# Type checkers take `X as X` for an export. Programs get the same names as `__all__`.
if not _typing.TYPE_CHECKING:
    __all__ = [name for name in dir() if not name.startswith("_")]
