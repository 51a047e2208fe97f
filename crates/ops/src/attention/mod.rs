//! Attention. This file has PyTorch's forms of it, and [`Scoring`] computes those and ONNX's.

mod cache;
mod heads;
mod linear;
mod multi_head;
mod scoring;

use pelton_ir::Composite;
use pelton_tensor::ops::attention_scale;

pub use self::cache::{SlidingCache, after_past, write_cache};
use self::heads::shared_by;
pub use self::heads::{join_heads, split_heads};
pub use self::linear::LinearAttention;
pub use self::multi_head::multi_head_attention;
pub use self::scoring::{Scoring, Window};
use crate::prelude::*;

pub const OPERATIONS: &[Operation] = &[
    operation!(attention(operands, mask, dropout, is_causal, scale, shares_heads)),
    operation!(attention_kernel(operands, mask, seed, dropout, is_causal, scale)),
    operation!(multi_head_attention(inputs, parameters, heads, flags, masks, dropout, averages_weights)),
];

/// Scaled dot-product attention of a query, a key and a value, which are `(..., length, width)`. With `shares_heads`,
/// each head of the key and of the value serves a run of the query's heads.
pub fn attention(
    operands: [Tensor; 3],
    mask: Option<Tensor>,
    dropout: f64,
    is_causal: bool,
    scale: Option<f64>,
    shares_heads: bool,
) -> Result<Tensor> {
    /// Up to this many queries, a mask is smaller than the keys that it covers.
    const FEW_QUERIES: i64 = 64;
    let attend = |mask: Option<Tensor>, operands: [&Tensor; 3]| {
        let window = Window { after: is_causal.then_some(0), ..Window::default() };
        Scoring { scale, dropout, window, masks: Vec::from_iter(mask), ..Scoring::default() }
            .attend_broadcasting(operands)
    };
    let [query, key, value] = operands.each_ref();
    if !shares_heads {
        return attend(mask, [query, key, value]);
    }
    let heads = |x: &Tensor| x.shape()[x.rank() - 3].clone();
    let has_heads = |x: &Tensor, count: Size| trace::are_equal(&[heads(x)], &[count]);
    for x in [key, value] {
        ensure!(
            x.rank().min(query.rank()) >= 3
                && trace::decide(&heads(x), trace::Relation::Zero) != Some(true)
                && has_heads(query, heads(query).floor_div(&heads(x)) * heads(x)),
            Value,
            "scaled_dot_product_attention: enable_gqa needs (..., heads, length, width), where the heads of {} divide \
             those of the query {}",
            x.shape(),
            query.shape()
        );
    }
    // Reading the shared heads in place may copy the mask for each group. For a large mask, copying the heads is cheaper.
    let is_small = |mask: &Tensor| {
        let has_few_rows = || mask.shape()[mask.rank() - 2].constant().is_some_and(|rows| rows <= FEW_QUERIES);
        mask.rank() < 3 || (has_heads(mask, Size::ONE) || has_heads(mask, heads(query))) && has_few_rows()
    };
    if !(has_heads(key, heads(value)) && mask.as_ref().is_none_or(is_small)) {
        return attend(mask, [query, &shared_by(key, &heads(query))?, &shared_by(value, &heads(query))?]);
    }
    // The axis of heads becomes two: the groups, and the heads in a group, along which the keys broadcast.
    let in_groups = |x: &Tensor| match x.rank() {
        ..3 => Ok(x.clone()),
        rank if has_heads(x, Size::ONE) => x.unsqueeze(rank - 2),
        rank => x.split_axis(rank - 3, &[heads(key), heads(x).floor_div(&heads(key))]),
    };
    let y =
        attend(mask.as_ref().map(in_groups).transpose()?, [&in_groups(query)?, &in_groups(key)?, &in_groups(value)?])?;
    y.merge_axes(y.rank() - 4..y.rank() - 2)
}

/// One call of the fused kernel, for a front end that records its own backward pass. From a query, a key and a value
/// of `(batch, heads, length, width)`, it gives the result and the log-sum-exp of each query's scores. From the
/// result's gradient followed by those five, it gives the three gradients. The same `seed` drops the same weights.
pub fn attention_kernel(
    mut operands: Vec<Tensor>,
    mask: Option<Tensor>,
    seed: Option<Tensor>,
    dropout: f64,
    is_causal: bool,
    scale: Option<f64>,
) -> Result<Vec<Tensor>> {
    ensure!(seed.is_some() || dropout == 0.0, Unsupported, "dropout inside the attention kernel");
    let is_backward = operands.len() > 3;
    let [query, key, value, ..] = &mut operands[usize::from(is_backward)..] else {
        bail!(Value, "attention: needs a query, a key and a value");
    };
    let ([_, heads, _, width], [_, groups, ..]) = (query.sizes("the query")?, key.sizes::<4>("the key")?);
    (*key, *value) = (shared_by(key, &heads)?, shared_by(value, &heads)?);
    let dtype = query.dtype().widened();
    let number = |value: f64| Tensor::full(TensorType::scalar(dtype), value);
    let fill = mask.as_ref().filter(|mask| mask.dtype() == DType::Bool).map(|_| number(f64::NEG_INFINITY));
    operands.extend(mask.into_iter().chain(fill.transpose()?));
    if let Some(seed) = seed {
        operands.extend([seed.astype(DType::U64)?, number(1.0 - dropout)?]);
    }
    let (scale, causal) = (attention_scale(scale, &width)?, is_causal);
    let kernel =
        if is_backward { Composite::AttentionGrad { scale, causal } } else { Composite::Attention { scale, causal } };
    let mut results = Tensor::composite(kernel, &Vec::from_iter(&operands))?.into_vec();
    for grad in results.iter_mut().skip(1).filter(|_| is_backward && groups != heads) {
        *grad = grad.split_axis(1, &[groups.clone(), heads.floor_div(&groups)])?.fold(Reduction::Sum, 2)?;
    }
    Ok(results)
}
