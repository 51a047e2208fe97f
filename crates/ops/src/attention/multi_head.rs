//! The arithmetic of `nn.MultiheadAttention`, up to its output projection.

use pelton_tensor::mode::{self, Mode};

use super::{Scoring, Window, split_heads};
use crate::prelude::*;

const NAME: &str = "MultiheadAttention";

/// `inputs` has the query, the key and the value, or one tensor that is all three. The parameters and the masks have
/// the layer's names and meanings. Gives the joined heads, and then the weights unless `averages_weights` is `None`.
pub fn multi_head_attention(
    inputs: Vec<Tensor>,
    [in_proj_weight, q_proj_weight, k_proj_weight, v_proj_weight, in_proj_bias, bias_k, bias_v]: [Option<Tensor>; 7],
    heads: usize,
    [has_batch_first, has_zero_key, is_causal]: [bool; 3],
    [attn_mask, key_padding_mask]: [Option<Tensor>; 2],
    dropout: Operand<'_>,
    averages_weights: Option<bool>,
) -> Result<(Tensor, Option<Tensor>)> {
    let weights = [q_proj_weight, k_proj_weight, v_proj_weight];
    let projected = project(&inputs, in_proj_weight, weights, in_proj_bias, has_batch_first)?;
    let is_batched = inputs[0].rank() == 3;
    let swapped = |x: &Tensor| if is_batched && !has_batch_first { x.swap_axes(0, 1) } else { Ok(x.clone()) };
    let [query, key, value] = projected.map(|x| split_heads(&swapped(&x?)?.with_rank(3)?, Some(heads)));
    let (mut query, mut key, mut value) = (query?, key?, value?);
    let ([batch, heads, queries, width], keys) = (query.sizes("the query")?, key.shape()[2].clone());

    let mut masks = Vec::new();
    if let Some(mask) = attn_mask {
        let shape = [&batch * &heads, queries.clone(), keys.clone()];
        check_shape(NAME, "attn_mask", &mask, &[&shape[1..], &shape])?;
        masks.push(if mask.rank() == 2 { mask } else { mask.reshape([&batch, &heads, &queries, &keys])? });
    }
    if let Some(mask) = key_padding_mask {
        check_shape(NAME, "key_padding_mask", &mask, &[&[batch.clone(), keys.clone()][usize::from(!is_batched)..]])?;
        masks.push(mask.reshape([&batch, &Size::ONE, &Size::ONE, &keys])?);
    }
    // The learned key and the zero key come first. Under a causal mask as many queries come first and are thrown away,
    // so that every other query sees those keys, and the mask need not be written out.
    let extra = usize::from(bias_k.is_some()) + usize::from(has_zero_key);
    let (skipped, position) = (if is_causal { extra } else { 0 }, Shape::from([batch, heads, Size::ONE, width]));
    for (x, learned) in [(&mut key, bias_k), (&mut value, bias_v)].into_iter().filter(|_| extra > 0) {
        let learned = learned.map(|one| one.astype(x.dtype())?.reshape(&position[1..])?.broadcast_to(position.clone()));
        let zero = has_zero_key.then(|| zeros(x.dtype(), position.clone()));
        *x = concat(&learned.into_iter().chain(zero).chain([Ok(x.clone())]).collect::<Result<Vec<_>>>()?, 2)?;
    }
    query = query.pad_axis(2, skipped, Size::ZERO, 0.into())?;
    for mask in &mut masks {
        let (dtype, is_bool) = (mask.dtype(), mask.dtype() == DType::Bool);
        ensure!(is_bool || dtype.is_float(), DType, "{NAME}: a mask must be bool or floating-point, not {dtype}");
        let added = if averages_weights.is_some() { query.dtype().widened() } else { dtype };
        let visible = if is_bool { mask.not()? } else { mask.astype(added)? };
        *mask = visible.pad_axis(mask.rank() - 1, extra, Size::ZERO, is_bool.into())?;
    }

    let window = Window { after: is_causal.then_some(0), ..Window::default() };
    // Only the weights can be dropped with a probability that a trace keeps open, since the kernel needs a constant.
    // The kernel refuses the NaN that stands for such a probability.
    let fixed = if let Operand::Number(Scalar::Float(probability)) = dropout { Some(probability) } else { None };
    let scoring =
        Scoring { window, masks, dropout: fixed.unwrap_or(f64::NAN), trusts_scores: true, ..Scoring::default() };
    let kept = |x: Tensor| x.part(2, skipped, &queries);
    let joined = |y: Tensor| swapped(&y.swap_axes(1, 2)?)?.reshape(inputs[0].shape().clone());
    let Some(averages) = averages_weights else {
        return Ok((joined(kept(scoring.attend_broadcasting([&query, &key, &value])?)?)?, None));
    };
    // As in the fused kernel, the scores and the weights of half-precision operands are float32.
    let _mode = Mode { grad: mode::is_grad_enabled(), autocast: None }.enter();
    let [.., weights] = scoring.stages(&query.widened()?, &key.widened()?)?;
    let mut weights =
        if fixed == Some(0.0) { kept(weights)? } else { crate::dropout::dropout(&kept(weights)?, dropout)? };
    let y = joined(weights.matmul(&value.widened()?)?.astype(value.dtype())?)?;
    if extra > 0 {
        // The layer reports the extra keys last.
        weights = concat(&[weights.part(3, extra, keys)?, weights.part(3, Size::ZERO, extra)?], 3)?;
    }
    let weights = if averages { weights.mean(Axes::one(1), false)? } else { weights }.astype(value.dtype())?;
    Ok((y, Some(if is_batched { weights } else { weights.at(0, 0usize)? })))
}

/// Checks the inputs, and multiplies each by its own weight, or by its third of the packed one.
fn project(
    inputs: &[Tensor],
    packed: Option<Tensor>,
    apart: [Option<Tensor>; 3],
    bias: Option<Tensor>,
    has_batch_first: bool,
) -> Result<[Result<Tensor>; 3]> {
    let weights = apart.each_ref().map(|own| packed.as_ref().or(own.as_ref()));
    let ([query @ key @ value] | [query, key, value], [Some(of_query), Some(of_key), Some(of_value)]) =
        (inputs, weights)
    else {
        bail!(Value, "{NAME}: needs a query, a key and a value, and a weight for each");
    };
    let features = |weight: &Tensor| weight.sizes::<2>("a weight").map(|[_, features]| features);
    let widths = [features(of_query)?, features(of_key)?, features(of_value)?];
    let ([q, k, v], axis) = ([query, key, value].map(Tensor::shape), usize::from(!has_batch_first));
    let fits = matches!([q.len(), k.len(), v.len()], [2, 2, 2] | [3, 3, 3])
        && trace::are_equal(&k[..k.len() - 1], &v[..v.len() - 1])
        && trace::are_equal(&[q, k, v].map(|shape| shape[shape.len() - 1].clone()), &widths)
        && (q.len() == 2 || trace::are_equal(&q[axis..=axis], &k[axis..=axis]));
    if !fits {
        let [a, b, c] = [("queries", 0), ("keys", 1), ("keys", 2)].map(|(rows, at)| match has_batch_first {
            true => format!("([batch,] {rows}, {})", widths[at]),
            false => format!("({rows}, [batch,] {})", widths[at]),
        });
        bail!(Value, "{NAME}: the query, key and value must be {a}, {b} and {c}, not {q}, {k} and {v}");
    }
    let third = |x: &Tensor, axis, at: usize| x.part(axis, &widths[0] * at as i64, &widths[0]);
    if let (Some(packed), [only]) = (&packed, inputs) {
        let all = only.linear(packed, bias.as_ref())?;
        return Ok([0, 1, 2].map(|at| third(&all, all.rank() - 1, at)));
    }
    Ok([(0, query, of_query), (1, key, of_key), (2, value, of_value)].map(|(at, x, weight)| {
        let weight = if packed.is_some() { third(weight, 0, at)? } else { weight.clone() };
        x.linear(&weight, bias.as_ref().map(|bias| third(bias, 0, at)).transpose()?.as_ref())
    }))
}
