//! Attention and rotary position embedding, whose formulas are in [`pelton_ops`].

use pelton_ops::attention::{LinearAttention, Scoring, Window, after_past, join_heads, split_heads};
use pelton_ops::rotary::rotate;

use super::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("Attention", 3..=7, attention).giving(4),
    op("LinearAttention", 3..=6, linear_attention).giving(3),
    op("RotaryEmbedding", 3..=4, rotary_embedding),
];

fn attention(a: &Attributes<'_>) -> Lowering {
    let (query_heads, key_heads, is_causal) = (a.count("q_num_heads"), a.count("kv_num_heads"), a.flag("is_causal"));
    let (scale, softcap, precision) = (a.float("scale"), a.float_or("softcap", 0.0), a.dtype("softmax_precision"));
    let [before, after] =
        ["left_window_size", "right_window_size"].map(|name| a.int(name).filter(|&reach| reach != -1));
    let stage = a.int_or("qk_matmul_output_mode", 0);
    a.require(
        (0..4).contains(&stage) && before.iter().chain(&after).all(|&reach| reach >= 0),
        "its output mode or window is out of range",
    );
    several(move |c| {
        let given = c.tensor(0)?;
        let cached = |new, past| after_past(c.optional(past)?, split_heads(&c.tensor(new)?, key_heads)?);
        let dtype = if precision == Some(DType::F64) { DType::F64 } else { given.dtype() };
        let (query, keys, values) = (split_heads(&given, query_heads)?.astype(dtype)?, cached(1, 4)?, cached(2, 5)?);
        let (key, len) = (keys.astype(dtype)?, &keys.shape()[2]);
        let lens = c.optional(6)?.map(|lens| lens.along_axis(0, 4)).transpose()?;
        let offset = match (c.optional(4)?, &lens) {
            (Some(past), _) => Some(integer(&past.shape()[2])?),
            (None, lens) => lens.as_ref().map(|lens| lens.sub(query.shape()[2].clone())).transpose()?,
        };
        let window = Window { offset, before, after: if is_causal { Some(0) } else { after }, lengths: lens };
        let mut scoring = Scoring { scale, softcap, window, ..Scoring::default() };
        if let Some(mask) = c.optional(3)? {
            // A short mask hides the keys past its end.
            let (mask, hidden) = match mask.dtype() {
                DType::Bool => (mask, false.into()),
                _ => (mask.astype(dtype)?, f64::NEG_INFINITY.into()),
            };
            let mask = mask.with_rank(4)?;
            scoring.mask(&mask.pad_axis(3, Size::ZERO, len - &mask.shape()[3], hidden)?)?;
        }

        let y = scoring.attend(&query, &key, &values)?.astype(given.dtype())?;
        let scores = c.context.wants(3).then(|| scoring.stages(&query, &key)?[stage as usize].astype(given.dtype()));
        let y = if given.rank() == 3 { join_heads(&y)? } else { y };
        [y, keys, values].into_iter().map(Ok).chain(scores).collect()
    })
}

fn rotary_embedding(a: &Attributes<'_>) -> Lowering {
    let (is_interleaved, turned) = (a.flag("interleaved"), a.int_or("rotary_embedding_dim", 0));
    let heads = a.int("num_heads").and_then(|heads| usize::try_from(heads).ok()).filter(|&heads| heads > 0);
    one(move |c| {
        let given = c.tensor(0)?;
        let x = split_heads(&given, heads)?;
        let pairs = if turned > 0 { turned.into() } else { x.shape()[3].clone() }.floor_div(&2usize.into());
        let table = |input| {
            let table = c.tensor(input)?;
            c.optional(3)?.map_or(Ok(table.clone()), |positions| table.take(&positions, 0))?.part(2, Size::ZERO, &pairs)
        };
        let y = rotate(&x, &table(1)?, &table(2)?, is_interleaved)?;
        if given.rank() == 3 { join_heads(&y) } else { Ok(y) }
    })
}

fn linear_attention(a: &Attributes<'_>) -> Lowering {
    let [query_heads, key_heads] =
        ["q_num_heads", "kv_num_heads"].map(|name| a.required(name, Attributes::count).max(1));
    let state_heads = a.int("v_num_heads").filter(|&heads| heads > 0).map_or(key_heads, |heads| heads as usize);
    let rules =
        [("gated_delta", (true, true)), ("gated", (true, false)), ("delta", (false, true)), ("linear", (false, false))];
    let (rule, scale) = (a.choice("update_rule", &rules), a.float("scale").filter(|&scale| scale != 0.0));
    let attention = LinearAttention { heads: [query_heads, key_heads, state_heads], scale };
    // This attribute tunes a parallel form of the operator, whose results are the same.
    a.accept("chunk_size");
    several(move |c| {
        let given = (c.get(4).is_some(), c.get(5).is_some());
        ensure!(given == rule, Value, "its decay and beta do not suit its update_rule");
        let operands = [c.tensor(0)?, c.tensor(1)?, c.tensor(2)?];
        attention.apply(operands, [c.optional(3)?, c.optional(4)?, c.optional(5)?], c.context.wants(2))
    })
}
