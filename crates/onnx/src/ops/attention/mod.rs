//! Attention, and rotary positions.

use super::chunks::scan_in_stretches;
use super::prelude::*;

mod scoring;

use self::scoring::shared_by;
pub use self::scoring::{Scoring, Window};

pub const OPERATORS: &[Operator] = &[
    op("Attention", 3..=7, attention).giving(4),
    op("LinearAttention", 3..=6, linear_attention).giving(3),
    op("RotaryEmbedding", 3..=4, rotary_embedding),
];

/// From `(batch, length, heads * width)` to `(batch, heads, length, width)`, unless it is so already.
pub fn split_heads(x: &Tensor, heads: Option<usize>) -> Result<Tensor> {
    if x.rank() == 4 {
        return Ok(x.clone());
    }
    let (heads, [.., all]) = (
        heads.filter(|&heads| heads > 0).ok_or_else(|| error!(Value, "it needs the number of heads"))?.into(),
        x.sizes::<3>("an input")?,
    );
    let width = all.floor_div(&heads);
    x.split_axis(2, &[heads, width])?.swap_axes(1, 2)
}

pub fn join_heads(x: &Tensor) -> Result<Tensor> {
    x.swap_axes(1, 2)?.merge_axes(2..4)
}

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
        let cached = |new: usize, past: usize| {
            let parts = c.optional(past)?.into_iter().chain([split_heads(&c.tensor(new)?, key_heads)?]);
            concat(&parts.collect::<Vec<_>>(), 2)
        };
        let dtype = if precision == Some(DType::F64) { DType::F64 } else { given.dtype() };
        let (query, keys, values) = (split_heads(&given, query_heads)?.astype(dtype)?, cached(1, 4)?, cached(2, 5)?);
        let (key, len) = (keys.astype(dtype)?, &keys.shape()[2]);
        let lens = c.optional(6)?.map(|lens| lens.along_axis(0, 4)).transpose()?;
        let offset = match (c.optional(4)?, &lens) {
            (Some(past), _) => Some(integer(&past.shape()[2])?),
            (None, lens) => lens.as_ref().map(|lens| lens.sub(query.shape()[2].clone())).transpose()?,
        };
        let window = Window { offset, before, after: if is_causal { Some(0) } else { after } };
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
        lens.iter().try_for_each(|lens| scoring.mask(&arange(len)?.lt(lens)?))?;

        let y = scoring.attend(&query, &key, &values)?.astype(given.dtype())?;
        let scores = c.context.wants(3).then(|| scoring.stages(&query, &key)?[stage as usize].astype(given.dtype()));
        [if given.rank() == 3 { join_heads(&y) } else { Ok(y) }, Ok(keys.clone()), Ok(values)]
            .into_iter()
            .chain(scores)
            .collect()
    })
}

/// Turns pairs among the first features of `(batch, heads, length, width)`. The tables are `(batch, length, pairs)`.
pub fn rotate(x: &Tensor, cos: &Tensor, sin: &Tensor, is_interleaved: bool) -> Result<Tensor> {
    let ([.., pairs], width) = (cos.sizes::<3>("the cosines")?, &x.shape()[3]);
    let (cos, sin, turned) = (cos.unsqueeze(1)?, sin.unsqueeze(1)?, &pairs * 2);
    let (sizes, axis) = if is_interleaved { ([pairs, 2usize.into()], 4) } else { ([2usize.into(), pairs], 3) };
    let halves = x.part(3, Size::ZERO, &turned)?.split_axis(3, &sizes)?;
    let (a, b) = (halves.at(axis, 0usize)?, halves.at(axis, 1usize)?);
    let halves = stack(&[a.mul(&cos)?.sub(b.mul(&sin)?)?, a.mul(&sin)?.add(b.mul(&cos)?)?], axis)?;
    let y = halves.merge_axes(3..5)?;
    if turned == *width { Ok(y) } else { concat(&[y, x.part(3, &turned, width - &turned)?], 3) }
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
    let ((decays, corrects), scale) = (a.choice("update_rule", &rules), a.float_or("scale", 0.0));
    // It tunes a parallel form, whose results are the same.
    a.accept("chunk_size");
    several(move |c| {
        ensure!(
            (c.get(4).is_some(), c.get(5).is_some()) == (decays, corrects),
            Value,
            "its decay and beta do not suit its update_rule"
        );
        // Each becomes (time, batch, heads, width, 1).
        let by_step = |input: usize, own: usize, heads: usize| {
            let x = c.tensor(input)?;
            x.sizes::<3>("an input")?;
            shared_by(&split_heads(&x, Some(own))?, &heads.into())?.move_axis(2, 0)?.unsqueeze(4)
        };
        let (heads, dtype) = (query_heads.max(state_heads), c.tensor(0)?.dtype());
        let mut sequences = vec![
            by_step(0, query_heads, heads)?,
            by_step(1, key_heads, state_heads)?,
            by_step(2, state_heads, state_heads)?,
        ];
        sequences.extend(decays.then(|| by_step(4, state_heads, state_heads)?.exp()).transpose()?);
        sequences.extend(c.optional(5)?.map(|beta| beta.swap_axes(0, 1)?.unsqueeze(3)?.unsqueeze(4)).transpose()?);
        let shape: Shape = sequences[1].shape()[1..4].iter().chain([&sequences[2].shape()[3]]).collect();
        let past = c.optional(3)?.map_or_else(|| zeros(dtype, shape.clone()), |past| past.reshape(shape.clone()))?;
        let scale = if scale == 0.0 { (trace::specialize(&shape[2])? as f64).powf(-0.5) } else { scale };
        let read = |state: &Tensor, with: &Tensor| with.transposed()?.matmul(state);
        let wants_states = c.context.wants(2);
        let results = scan_in_stretches(&sequences, past, move |state, items| {
            let state = if decays { state[0].mul(&items[3])? } else { state[0].clone() };
            let mut value = items[2].transposed()?;
            if corrects {
                value = value.sub(read(&state, &items[1])?)?.mul(&items[items.len() - 1])?;
            }
            let state = state.add(items[1].mul(value)?)?;
            let output = read(&shared_by(&state, &heads.into())?, &items[0])?.mul(scale)?.merge_axes(1..4)?;
            Ok([state.clone(), output].into_iter().chain(wants_states.then_some(state)).collect())
        })?;
        let states = results.get(2).map(|states| states.swap_axes(0, 1));
        [results[1].swap_axes(0, 1)?.astype(dtype), Ok(results[0].clone())].into_iter().chain(states).collect()
    })
}
