"""Scaled dot-product attention, and the layer that projects into its heads."""

import math
from collections.abc import Sequence

from pelton import _core
from pelton._array import dtypes
from pelton._array.dtypes import HALVES
from pelton._array.manipulation import concat
from pelton._core import Device, DType, Tensor, where
from pelton._state.modes import autocast
from pelton._tracing.numbers import is_host_number, is_open, larger
from pelton._transforms import checkpoint
from pelton.errors import DTypeError, InvalidValueError
from pelton.nn import init
from pelton.nn._arguments import check_positive, check_probability, check_shape, in_dtype_of, widened
from pelton.nn._dropout import dropout
from pelton.nn._linear import Linear
from pelton.nn._module import Module
from pelton.nn._parameter import Parameter, new_parameter

_SDPA = "scaled_dot_product_attention"
# Up to this many queries, a mask is smaller than the keys that it covers.
_FEW_QUERIES = 64
_CHUNK_SCORES = 1 << 22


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
    check_probability(_SDPA, "dropout_p", dropout_p)
    if scale is not None and is_host_number(scale) and query.dtype not in HALVES and _core.get_autocast() is None:
        # The kernel takes a constant, while this scale is an input of a trace. A 16-bit query would be rounded.
        query, scale = query * scale, 1.0
    masks = [] if attn_mask is None else [attn_mask]
    if enable_gqa:
        if _can_share_heads(query, key, value, attn_mask):
            groups = key.shape[-3]
            query, key, value, *masks = (_in_groups(x, groups) for x in (query, key, value, *masks))
            grouped = _attend(query, key, value, masks, scale, is_causal, dropout_p)
            return grouped.flatten(-4, -3)
        key, value = _repeat_heads(key, query), _repeat_heads(value, query)
    return _attend(query, key, value, masks, scale, is_causal, dropout_p)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, masks: list[Tensor], scale: float | None, causal: bool, dropout_p: float
) -> Tensor:
    """The kernel takes neither float64 nor a mask that trains. Such attention holds its scores, so a long one takes
    the queries in chunks, which the backward pass computes again."""
    rows = _queries_at_once(query, key, masks)
    if rows is None:
        return _core.attention(query, key, value, masks, scale, causal, dropout_p)

    def chunk(start: int, query: Tensor, key: Tensor, value: Tensor, masks: list[Tensor]) -> Tensor:
        query = query[..., start : start + rows, :]
        masks = [x[..., start : start + rows, :] if x.ndim > 1 and x.shape[-2] > 1 else x for x in masks]
        if causal:
            masks.append(_core.arange(query.shape[-2])[:, None] + start >= _core.arange(key.shape[-2]))
        return _core.attention(query, key, value, masks, scale, False, dropout_p)

    starts = range(0, query.shape[-2], rows)
    return concat([checkpoint(chunk, start, query, key, value, masks) for start in starts], axis=-2)


def _queries_at_once(query: Tensor, key: Tensor, masks: list[Tensor]) -> int | None:
    """None for all: where the kernel serves, a size is dynamic, or the scores are not much larger than a mask."""
    if query.dtype is not dtypes.float64 and not any(mask.requires_grad for mask in masks):
        return None
    if min(query.ndim, key.ndim) < 2 or any(is_open(size) for x in (query, key, *masks) for size in x.shape):
        return None
    queries, each = query.shape[-2], math.prod(query.shape[:-2]) * key.shape[-2]
    if any(mask.ndim > 1 and mask.shape[-2] not in (1, queries) for mask in masks):
        return None
    room = max([_CHUNK_SCORES, *(4 * mask.numel() for mask in masks)])
    rows = max(room // max(each, 1), _FEW_QUERIES)
    return rows if rows < queries else None


def _can_share_heads(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Whether to read the shared heads in place. That may copy a mask for each group, which a large one must not be."""
    for x in (key, value):
        if min(x.ndim, query.ndim) < 3 or not x.shape[-3] or query.shape[-3] % x.shape[-3]:
            raise InvalidValueError(
                f"{_SDPA}: enable_gqa needs (..., heads, length, width), where the heads of {x.shape} "
                f"divide those of the query {query.shape}"
            )
    if key.shape[-3] != value.shape[-3]:
        return False
    if mask is None or mask.ndim < 3:
        return True
    # A dynamic number of rows is not compared, which would fix the trace to one answer.
    heads, rows = mask.shape[-3:-1]
    return heads in (1, query.shape[-3]) and isinstance(rows, int) and rows <= _FEW_QUERIES


def _in_groups(x: Tensor, groups: int) -> Tensor:
    """From (..., heads, rows, columns) to (..., groups, heads in a group, rows, columns). One head stays one."""
    if x.ndim < 3:
        return x
    *batch, heads, rows, columns = x.shape
    return x[..., None, :, :] if heads == 1 else x.reshape(*batch, groups, heads // groups, rows, columns)


def _repeat_heads(x: Tensor, query: Tensor) -> Tensor:
    *batch, heads, length, width = x.shape
    wanted = query.shape[-3]
    repeated = _core.broadcast_to(x[..., None, :, :], (*batch, heads, wanted // heads, length, width))
    return repeated.reshape(*batch, wanted, length, width)


def _past(queries: int, keys: int) -> Tensor:
    return _core.arange(queries)[:, None] >= _core.arange(keys)


def _attention_weights(query: Tensor, key: Tensor, masks: Sequence[Tensor]) -> Tensor:
    """The probabilities, which the fused kernel never holds in full."""
    scores = (query * larger(query.shape[-1], 1) ** -0.5) @ key.swapaxes(-1, -2)
    for mask in masks:
        scores = where(mask, scores, -math.inf) if mask.dtype is dtypes.bool else scores + in_dtype_of(mask, scores)
    if not masks or not scores.shape[-1]:
        return _core.softmax(scores, -1, False)
    blind = _core.reduce("max", scores.detach(), -1, True) == -math.inf
    return where(blind, 0, _core.softmax(where(blind, 0, scores), -1, False))


def _with_visible_keys(mask: Tensor, before: int, after: int) -> Tensor:
    widths = [(0, 0)] * (mask.ndim - 1) + [(before, after)]
    return _core.pad(mask, widths, "constant", mask.dtype is dtypes.bool) if before or after else mask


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
        self._check_operands(query, key, value)
        batched = query.ndim == 3
        q, k, v = (self._to_heads(x) for x in self._project(query, key, value))
        masks = self._masks(None if is_causal else attn_mask, key_padding_mask, q, k.shape[2], batched)
        dropout_p, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            mixed, weights = self._attend_with_weights(q, k, v, masks, dropout_p, is_causal)
            weights = in_dtype_of(weights.mean(axis=1) if average_attn_weights else weights, mixed)
            weights = weights if batched else weights[0]
        else:
            mixed = self._attend(q, k, v, masks, dropout_p, is_causal)
        merged = _core.permute_dims(mixed, (0, 2, 1, 3) if self.batch_first else (2, 0, 1, 3))
        return self.out_proj(merged.reshape(query.shape)), weights

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, masks: list[Tensor], dropout_p: float, causal: bool) -> Tensor:
        keys, values = self._extra_positions(k, self.bias_k), self._extra_positions(v, self.bias_v)
        if not keys:
            return _attend(q, k, v, masks, None, causal, dropout_p)
        # The extra keys come first, with as many queries that are thrown away, so that no causal mask is written out.
        extra, k, v = len(keys), _core.concat([*keys, k], 2), _core.concat([*values, v], 2)
        q = _core.pad(q, [(0, 0), (0, 0), (extra, 0), (0, 0)], "constant", 0) if causal else q
        mixed = _attend(q, k, v, [_with_visible_keys(x, extra, 0) for x in masks], None, causal, dropout_p)
        return mixed[:, :, extra:] if causal else mixed

    def _attend_with_weights(
        self, q: Tensor, k: Tensor, v: Tensor, masks: list[Tensor], dropout_p: float, causal: bool
    ) -> tuple[Tensor, Tensor]:
        """As in the fused kernel, the scores and weights of 16-bit operands are float32."""
        keys, values = self._extra_positions(k, self.bias_k), self._extra_positions(v, self.bias_v)
        masks = [*masks, _past(q.shape[2], k.shape[2])] if causal else masks
        if keys:
            k, v = _core.concat([k, *keys], 2), _core.concat([v, *values], 2)
            masks = [_with_visible_keys(mask, 0, len(keys)) for mask in masks]
        with autocast(enabled=False):
            weights = dropout(_attention_weights(widened(q), widened(k), masks), dropout_p)
            return in_dtype_of(weights @ widened(v), v), weights

    def _check_operands(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        axis = 0 if self.batch_first else 1
        if not (
            query.ndim == key.ndim in (2, 3)
            and key.shape[:-1] == value.shape[:-1]
            and (query.shape[-1], key.shape[-1], value.shape[-1]) == (self.embed_dim, self.kdim, self.vdim)
            and (query.ndim == 2 or query.shape[axis] == key.shape[axis])
        ):
            layout = "[batch,] {}, {}" if self.batch_first else "{}, [batch,] {}"
            raise InvalidValueError(
                f"MultiheadAttention: the query, key and value must be ({layout.format('queries', self.embed_dim)}), "
                f"({layout.format('keys', self.kdim)}) and ({layout.format('keys', self.vdim)}), "
                f"not {query.shape}, {key.shape} and {value.shape}"
            )

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        packed, bias = self.in_proj_weight, self.in_proj_bias
        thirds = [slice(start, start + self.embed_dim) for start in range(0, 3 * self.embed_dim, self.embed_dim)]
        if packed is not None and query is key is value:
            together = _core.linear(query, packed, bias)
            return [together[..., third] for third in thirds]
        return [
            _core.linear(
                x,
                getattr(self, f"{letter}_proj_weight") if packed is None else packed[third],
                None if bias is None else bias[third],
            )
            for x, letter, third in zip((query, key, value), "qkv", thirds, strict=True)
        ]

    def _to_heads(self, x: Tensor) -> Tensor:
        """As (batch, heads, length, head_dim)."""
        heads = x.reshape(*x.shape[:-1], self.num_heads, self.head_dim)
        if x.ndim == 2:
            return heads.swapaxes(0, 1)[None]
        return _core.permute_dims(heads, (0, 2, 1, 3) if self.batch_first else (1, 2, 0, 3))

    def _extra_positions(self, x: Tensor, learned: Tensor | None) -> list[Tensor]:
        """The learned position and the zero position, which every query may see."""
        shape = (x.shape[0], self.num_heads, 1, self.head_dim)
        positions = [] if learned is None else [_core.broadcast_to(in_dtype_of(learned, x).reshape(shape[1:]), shape)]
        return [*positions, _core.full(shape, 0, x.dtype, x.device)] if self.add_zero_attn else positions

    def _masks(
        self, attn_mask: Tensor | None, padding: Tensor | None, q: Tensor, keys: int, batched: bool
    ) -> list[Tensor]:
        """As `scaled_dot_product_attention` takes one. They stay apart, as their union would be larger."""
        name, masks = "MultiheadAttention", []
        batch, heads, queries, _ = q.shape
        if attn_mask is not None:
            check_shape(name, "attn_mask", attn_mask, (queries, keys), (batch * heads, queries, keys))
            masks.append(attn_mask if attn_mask.ndim == 2 else attn_mask.reshape(batch, heads, queries, keys))
        if padding is not None:
            check_shape(name, "key_padding_mask", padding, (batch, keys) if batched else (keys,))
            masks.append(padding.reshape(batch, 1, 1, keys))
        for mask in masks:
            if mask.dtype is not dtypes.bool and not mask.dtype.is_floating_point:
                raise DTypeError(f"{name}: a mask must be bool or floating-point, not {mask.dtype.name}")
        return [~mask if mask.dtype is dtypes.bool else mask for mask in masks]
