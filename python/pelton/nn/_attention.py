"""Scaled dot-product attention, and the layer that projects into its heads."""

from pelton import _core
from pelton._array.dtypes import HALVES
from pelton._core import Device, DType, Tensor, ops
from pelton._tracing.numbers import is_host_number
from pelton.errors import InvalidValueError
from pelton.nn import _adapters, init
from pelton.nn._arguments import check_positive, check_probability
from pelton.nn._linear import Linear
from pelton.nn._module import Module
from pelton.nn._parameter import Parameter, new_parameter

_PROJECTIONS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(query @ key.mT * scale + mask) @ value`, for operands of (..., length, width).

    A bool mask is true where a query may look. What it or `is_causal` hides has no bearing on the weights, even if it
    is NaN, and a query that may look nowhere gives zeros. `scale` defaults to `1 / sqrt(width)`. With `enable_gqa`,
    each head of the key and value serves a run of the query's heads.
    """
    check_probability("scaled_dot_product_attention", "dropout_p", dropout_p)
    if scale is not None and is_host_number(scale) and query.dtype not in HALVES and _core.get_autocast() is None:
        # The kernel takes a constant, while this scale is an input of a trace. A 16-bit query would be rounded.
        query, scale = query * scale, 1.0
    return ops.attention((query, key, value), attn_mask, dropout_p, is_causal, scale, bool(enable_gqa))


class MultiheadAttention(Module):
    """Attention in `num_heads` learned subspaces, over (length, batch, width), or batch first, or without a batch."""

    in_proj_weight: Parameter | None
    q_proj_weight: Parameter | None
    k_proj_weight: Parameter | None
    v_proj_weight: Parameter | None
    in_proj_bias: Parameter | None
    bias_k: Parameter | None
    bias_v: Parameter | None

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Device | str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        check_positive("MultiheadAttention", embed_dim=embed_dim, num_heads=num_heads)
        check_probability("MultiheadAttention", "dropout", dropout)
        if embed_dim % num_heads:
            raise InvalidValueError(f"MultiheadAttention: num_heads={num_heads} must divide embed_dim={embed_dim}")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = embed_dim if kdim is None else kdim, embed_dim if vdim is None else vdim
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first
        packed = self.kdim == self.vdim == embed_dim
        for name, shape, wanted in [
            ("in_proj_weight", (3 * embed_dim, embed_dim), packed),
            ("q_proj_weight", (embed_dim, embed_dim), not packed),
            ("k_proj_weight", (embed_dim, self.kdim), not packed),
            ("v_proj_weight", (embed_dim, self.vdim), not packed),
            ("in_proj_bias", (3 * embed_dim,), bias),
            ("bias_k", (1, 1, embed_dim), add_bias_kv),
            ("bias_v", (1, 1, embed_dim), add_bias_kv),
        ]:
            self.register_parameter(name, new_parameter(shape, device, dtype) if wanted else None)
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for name, parameter in self.named_parameters():
            if name.endswith("proj_weight"):
                init.xavier_uniform_(parameter)
            elif name.startswith("bias_"):
                init.xavier_normal_(parameter)
            elif name.endswith("bias"):
                init.zeros_(parameter)

    def _matrices(self) -> list[_adapters.Matrix]:
        return _adapters.matrices(self, *_PROJECTIONS)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Gives the output and the attention weights. `need_weights=False` gives None for those, and is faster.

        Here a bool mask is true where a query may *not* look. `is_causal` says that `attn_mask` is the causal mask,
        which may then be left out.
        """
        dropout = self.dropout if self.training else 0.0
        check_probability("MultiheadAttention", "dropout", dropout)
        projections = [_adapters.merged(self, name) for name in _PROJECTIONS]
        mixed, weights = ops.multi_head_attention.several(
            (query,) if query is key is value else (query, key, value),
            (*projections, self.in_proj_bias, self.bias_k, self.bias_v),
            self.num_heads,
            (bool(self.batch_first), bool(self.add_zero_attn), bool(is_causal)),
            (None if is_causal else attn_mask, key_padding_mask),
            dropout if need_weights and dropout else float(dropout),
            bool(average_attn_weights) if need_weights else None,
        )
        return self.out_proj(mixed), weights
