"""Gradient clipping, normalized weights, packed sequences, and other tools for modules."""

from typing import TYPE_CHECKING

from pelton._utils.lacking import lacking
from pelton.nn.utils import parametrizations, parametrize, rnn
from pelton.nn.utils._parameters import parameters_to_vector, skip_init, vector_to_parameters
from pelton.nn.utils.clip_grad import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm
from pelton.nn.utils.spectral_norm import remove_spectral_norm, spectral_norm
from pelton.nn.utils.weight_norm import remove_weight_norm, weight_norm

__all__ = [
    "clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_", "get_total_norm", "parameters_to_vector",
    "parametrizations", "parametrize", "remove_spectral_norm", "remove_weight_norm", "rnn", "skip_init",
    "spectral_norm", "vector_to_parameters", "weight_norm",
]  # fmt: skip

# The old name.
clip_grad_norm = clip_grad_norm_

if not TYPE_CHECKING:
    __getattr__ = lacking("torch.nn.utils")
