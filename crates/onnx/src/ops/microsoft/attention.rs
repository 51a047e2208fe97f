//! Attention whose queries, keys and values have the same heads.

use pelton_ops::attention::{Scoring, Window, after_past, join_heads, split_heads};

use super::plus_bias;
use crate::ops::movement::cut;
use crate::ops::prelude::*;
use crate::ops::product::times_weight;
use crate::ops::quantized::Quantized;
use crate::ops::quantized::real_product;

pub const OPERATORS: &[Operator] = &[
    op("Attention", 2..=7, attention).giving(2),
    op("MultiHeadAttention", 1..=10, multi_head).giving(4),
    op("QAttention", 5..=9, quantized).giving(2),
];

/// The factor of the scores. A scale of zero asks for the default, as a missing one does.
pub fn scale(a: &Attributes<'_>) -> Option<f64> {
    a.float("scale").filter(|&scale| scale != 0.0)
}

/// The attributes that these operators share.
struct Heads {
    count: usize,
    scale: Option<f64>,
    /// This is added to the score of a masked key.
    hiding: f64,
    is_causal: bool,
}

impl Heads {
    fn read(a: &Attributes<'_>) -> Self {
        Self {
            count: a.required("num_heads", Attributes::count).max(1),
            scale: scale(a),
            hiding: a.float_or("mask_filter_value", -10000.0),
            is_causal: a.flag("unidirectional"),
        }
    }

    /// Splits the query, the key and the value into heads, and attends. Gives the output, all keys, all values and, if
    /// the node wants them, the scores.
    fn attend(&self, c: &Call<'_>, operands: &[Tensor], optional: [Option<Tensor>; 4]) -> Result<Vec<Tensor>> {
        let ([past_keys, past_values, mask, bias], split) = (optional, |x| split_heads(x, Some(self.count)));
        let offset = match &past_keys {
            Some(past) => past.sizes::<4>("the past")?[2].clone(),
            None => Size::ZERO,
        };
        let (query, keys) = (split(&operands[0])?, after_past(past_keys, split(&operands[1])?)?);
        let values = after_past(past_values, split(&operands[2])?)?;
        let mut scoring = Scoring { scale: self.scale, ..Scoring::default() };
        if let Some(mask) = &mask {
            let is_seen = seen_keys(mask, &query.shape()[0], &keys.shape()[2])?;
            scoring.mask(&is_seen.choose(query.number(0)?, self.hiding)?)?;
        }
        bias.iter().try_for_each(|bias| scoring.mask(bias))?;
        // A lone query is the latest, whether the earlier keys came as the past or not.
        if self.is_causal && query.shape()[2] != Size::ONE {
            let is_square = offset == Size::ZERO && query.shape()[2] == keys.shape()[2];
            let offset = || integer(&query.shape()[2])?.eq(1)?.choose(integer(&keys.shape()[2])?, integer(offset)?);
            scoring.window =
                Window { offset: (!is_square).then(offset).transpose()?, after: Some(0), ..Window::default() };
        }
        let y = join_heads(&scoring.attend(&query, &keys, &values)?);
        let scores = c.context.wants(3).then(|| Ok(scoring.stages(&query, &keys)?[2].clone()));
        [y, Ok(keys), Ok(values)].into_iter().chain(scores).collect()
    }

    /// Attends where the query, the key and the value lie side by side, and the past has keys and values in one tensor.
    fn attend_packed(
        &self,
        c: &Call<'_>,
        packed: &Tensor,
        widths: Option<&[Size]>,
        [past, mask, bias]: [Option<Tensor>; 3],
    ) -> Result<Vec<Tensor>> {
        let [.., all] = packed.sizes::<3>("the input")?;
        let parts = cut(packed, 2, widths.unwrap_or(&vec![all.floor_div(&3usize.into()); 3]))?;
        let half = |at: usize| past.as_ref().map(|past| past.at(0, at)).transpose();
        let results = self.attend(c, &parts, [half(0)?, half(1)?, mask, bias])?;
        [Ok(results[0].clone())].into_iter().chain(c.context.wants(1).then(|| stack(&results[1..3], 0))).collect()
    }
}

/// From a mask in any of its forms to flags that broadcast to `(batch, heads, queries, keys)`.
fn seen_keys(mask: &Tensor, batch: &Size, len: &Size) -> Result<Tensor> {
    match mask.rank() {
        1 => {
            // The mask says where each row's keys end, and then perhaps where they begin.
            let bounds = |start: &Size| mask.part(0, start, batch)?.along_axis(0, 4);
            let is_seen = arange(len)?.lt(bounds(&Size::ZERO)?)?;
            let excess = &mask.shape()[0] - batch * 2;
            let has_starts = mask.shape()[0] != *batch && trace::holds(&excess, trace::Relation::Zero)?;
            if has_starts { is_seen.and(arange(len)?.ge(bounds(batch)?)?) } else { Ok(is_seen) }
        }
        2 => mask.gt(0)?.unsqueeze(1)?.unsqueeze(1),
        3 => mask.gt(0)?.unsqueeze(1),
        _ => bail!(Unsupported, "a mask of shape {} is not supported; it must have 1 to 3 dimensions", mask.shape()),
    }
}

fn refuse_variants(a: &Attributes<'_>) {
    a.refuse_flag("do_rotary");
    a.refuse_flag("past_present_share_buffer");
}

fn attention(a: &Attributes<'_>) -> Lowering {
    let heads = Heads::read(a);
    let widths = a.counts("qkv_hidden_sizes", 1).map(|widths| widths.into_iter().collect::<Shape>());
    a.require(widths.as_ref().is_none_or(|widths| widths.len() == 3), "qkv_hidden_sizes must have 3 elements");
    refuse_variants(a);
    a.refuse_input(6, "past_sequence_length");
    // This attribute has a meaning only with do_rotary.
    a.accept("rotary_embedding_dim");
    several(move |c| {
        let packed = plus_bias(times_weight(&c.tensor(0)?, c.value(1)?, false)?, c, 2)?;
        let widths = widths.as_ref().map(|widths| &widths[..]);
        heads.attend_packed(c, &packed, widths, [c.optional(4)?, c.optional(3)?, c.optional(5)?])
    })
}

fn quantized(a: &Attributes<'_>) -> Lowering {
    let heads = Heads::read(a);
    refuse_variants(a);
    several(move |c| {
        let product =
            real_product([&Quantized::read(c, 0, 6)?, &Quantized::read(c, 1, 7)?], [c.tensor(3)?, c.tensor(4)?])?;
        heads.attend_packed(c, &plus_bias(product, c, 2)?, None, [c.optional(8)?, c.optional(5)?, None])
    })
}

fn multi_head(a: &Attributes<'_>) -> Lowering {
    let heads = Heads::read(a);
    a.require(a.has_input(6) == a.has_input(7), "past_key and past_value go together");
    a.refuse_input(8, "past_sequence_length");
    a.refuse_input(9, "cache_indirection");
    several(move |c| {
        let mut parts = Vec::new();
        for x in (0..3).filter_map(|input| c.optional(input).transpose()) {
            match x? {
                // A packed input is (batch, length, heads, 2 or 3, width).
                x if x.rank() == 5 => {
                    for at in 0..trace::specialize(&x.shape()[3])?.min(4) {
                        parts.push(x.at(3, at)?.merge_axes(2..4)?);
                    }
                }
                x => parts.push(x),
            }
        }
        ensure!(parts.len() == 3, Value, "it needs a query, a key and a value, apart or packed");
        let mut start = Size::ZERO;
        // Keys and values that are already split into heads come from an earlier run, and include their bias.
        for part in parts.iter_mut().filter(|part| part.rank() == 3) {
            let width = part.shape()[2].clone();
            if let Some(bias) = c.optional(3)? {
                *part = part.add(bias.part(0, &start, &width)?)?;
            }
            start = start + width;
        }
        heads.attend(c, &parts, [c.optional(6)?, c.optional(7)?, c.optional(4)?, c.optional(5)?])
    })
}
