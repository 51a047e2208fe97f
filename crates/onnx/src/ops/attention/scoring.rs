//! Attention on `(batch, heads, length, width)`, with all that the operators add to it.

use pelton_tensor::ops::Attention;

use crate::ops::chunks::{Chunk, Chunked};
use crate::ops::prelude::*;

/// With fewer queries at a time, reading the keys would take longer than the arithmetic.
const FEWEST_QUERIES: i64 = 128;

/// How many heads of queries share one of keys.
fn sharers(heads: &Size, own: &Size) -> Result<Size> {
    let each = heads.floor_div(own);
    ensure!(
        each.is_valid() && (&each * own).may_equal(heads),
        Value,
        "{heads} heads of queries cannot share {own} heads of keys"
    );
    Ok(each)
}

/// Repeats the heads of keys or values for the queries that share each.
pub fn shared_by(x: &Tensor, heads: &Size) -> Result<Tensor> {
    x.repeat_each(1, sharers(heads, &x.shape()[1])?)
}

/// The heads that share keys take turns as one long run of queries, so that a cache is read once, in place.
struct Runs {
    groups: Size,
    /// The heads in a group, and the queries of a head.
    run: [Size; 2],
}

impl Runs {
    fn new(query: &Tensor, key: &Tensor) -> Result<Self> {
        let groups = key.shape()[1].clone();
        Ok(Self { run: [sharers(&query.shape()[1], &groups)?, query.shape()[2].clone()], groups })
    }

    /// For queries, or what broadcasts to their heads and their length.
    fn joined(&self, x: &Tensor) -> Result<Tensor> {
        if self.run[0] == Size::ONE || x.shape()[1..3] == [Size::ONE; 2] {
            return Ok(x.clone());
        }
        let x = match x.shape()[1] == Size::ONE {
            true => x.unsqueeze(2)?,
            false => x
                .broadcast_to(x.shape().with(1, &self.groups * &self.run[0]))?
                .split_axis(1, &[self.groups.clone(), self.run[0].clone()])?,
        };
        x.broadcast_to(x.shape().spliced(2..4, &self.run))?.merge_axes(2..4)
    }

    fn parted(&self, y: &Tensor) -> Result<Tensor> {
        if self.run[0] == Size::ONE { Ok(y.clone()) } else { y.split_axis(2, &self.run)?.merge_axes(1..3) }
    }
}

/// `x @ shared`, where several heads of `x` may share one of the other factor.
fn times_shared(x: &Tensor, shared: &Tensor) -> Result<Tensor> {
    let runs = Runs::new(x, shared)?;
    runs.parted(&runs.joined(x)?.matmul(shared)?)
}

/// Lets query `i` see the keys from `before` ahead of `i + offset` to `after` past it.
#[derive(Clone, Default)]
pub struct Window {
    /// None for zero.
    pub offset: Option<Tensor>,
    pub before: Option<i64>,
    pub after: Option<i64>,
}

impl Window {
    fn is_bounded(&self) -> bool {
        self.before.or(self.after).is_some()
    }

    /// Whether query `i` sees just the keys `0..=i`, for which the kernel needs no mask.
    fn is_causal(&self) -> bool {
        self.offset.is_none() && (self.before, self.after) == (None, Some(0))
    }

    /// Whether each of some queries sees each key. None if all do.
    fn mask(&self, queries: &Chunk, keys: &Size) -> Result<Option<Tensor>> {
        if !self.is_bounded() {
            return Ok(None);
        }
        let places = queries.positions()?.along_axis(2, 4)?;
        let places = self.offset.as_ref().map_or(Ok(places.clone()), |offset| places.add(offset))?;
        // No sequence is longer than this, and the sums cannot overflow.
        let (keys, bounded) = (arange(keys)?, |reach: i64| reach.min(1 << 30));
        let bounds = [
            self.before.map(|reach| keys.ge(places.sub(bounded(reach))?)),
            self.after.map(|reach| keys.le(places.add(bounded(reach))?)),
        ];
        bounds.into_iter().flatten().reduce(|first, second| first?.and(second?)).transpose()
    }
}

#[derive(Clone, Default)]
pub struct Scoring {
    pub scale: Option<f64>,
    /// Zero for none.
    pub softcap: f64,
    pub window: Window,
    /// Each has four axes. They stay apart, since their sum can be far larger than all of them.
    pub masks: Vec<Tensor>,
    /// For each head, the score of one more key, whose value is zero.
    pub sink: Option<Tensor>,
}

impl Scoring {
    /// A bool mask is true where a query may look, and any other is added to the scores.
    pub fn mask(&mut self, mask: &Tensor) -> Result<()> {
        ensure!(mask.rank() <= 4, Value, "a mask must have at most 4 dimensions, not shape {}", mask.shape());
        mask.with_rank(4).map(|mask| self.masks.push(mask))
    }

    /// Takes the queries in chunks wherever it would otherwise have to hold a number for each query and each key.
    pub fn attend(&self, query: &Tensor, key: &Tensor, value: &Tensor) -> Result<Tensor> {
        let ([batch, heads, len, _], [_, groups, keys, _]) = (query.sizes("the query")?, key.sizes("the key")?);
        value.sizes::<4>("the value")?;
        let value = value.astype(query.dtype())?;
        // Heads that share keys each need a copy of a mask that differs by query.
        let spreads_mask = groups != heads && self.masks.iter().any(|mask| mask.shape()[1..3] != [Size::ONE; 2]);
        let needs_window = self.window.is_bounded() && !self.window.is_causal();
        if self.suits_kernel() && query.dtype() != DType::F64 && !spreads_mask && !needs_window {
            return self.attend_chunk([query, key, &value], &Chunk::whole(&len));
        }
        let operands: Vec<_> = [query, key, &value].into_iter().chain(&self.masks).chain(&self.sink).cloned().collect();
        let scoring = self.clone();
        let queries = Chunked { axis: 2, len: &len, elements_each: batch * heads * keys, shortest: FEWEST_QUERIES };
        queries.map(&operands, move |operands, chunk| {
            let (masks, sink) = operands[3..].split_at(scoring.masks.len());
            let scoring = Self { masks: masks.into(), sink: sink.first().cloned(), ..scoring.clone() };
            scoring.attend_chunk([&operands[0], &operands[1], &operands[2]], chunk)
        })
    }

    /// The scores, the capped ones, those with the bias, and the probabilities.
    pub fn stages(&self, query: &Tensor, key: &Tensor) -> Result<[Tensor; 4]> {
        self.stages_of(query, key, &Chunk::whole(&query.shape()[2]))
    }

    fn suits_kernel(&self) -> bool {
        self.softcap <= 0.0 && self.sink.is_none() && !self.masks.iter().any(Tensor::requires_grad)
    }

    /// The masks for a chunk of queries, and last that of the window, unless the kernel applies it.
    fn masks_of(&self, chunk: &Chunk, key: &Tensor, with_window: bool) -> Result<Vec<Tensor>> {
        let window = with_window.then(|| self.window.mask(chunk, &key.shape()[2]).transpose()).flatten();
        self.masks.iter().map(|mask| chunk.of(mask, 2)).chain(window).collect()
    }

    fn attend_chunk(&self, [query, key, value]: [&Tensor; 3], chunk: &Chunk) -> Result<Tensor> {
        if !self.suits_kernel() {
            return times_shared(&self.stages_of(query, key, chunk)?[3], value);
        }
        let (query, causal) = (chunk.of(query, 2)?, self.window.is_causal() && chunk.is_whole());
        let (masks, heads) = (self.masks_of(chunk, key, !causal)?, &query.shape()[1]);
        let kernel = |masks: Vec<Tensor>| Attention {
            masks: masks.into_iter().map(Into::into).collect(),
            scale: self.scale,
            causal,
            ..Attention::default()
        };
        if causal || key.shape()[1] != value.shape()[1] {
            return kernel(masks).apply([&query, &shared_by(key, heads)?, &shared_by(value, heads)?]);
        }
        let runs = Runs::new(&query, key)?;
        let masks = masks.iter().map(|mask| runs.joined(mask)).collect::<Result<_>>()?;
        runs.parted(&kernel(masks).apply([&runs.joined(&query)?, key, value])?)
    }

    fn stages_of(&self, query: &Tensor, key: &Tensor, chunk: &Chunk) -> Result<[Tensor; 4]> {
        let scale = self
            .scale
            .map_or_else(|| trace::specialize(&query.shape()[3]).map(|width| (width as f64).powf(-0.5)), Ok)?;
        let scores = times_shared(&chunk.of(query, 2)?, &key.transposed()?)?.mul(scale)?;
        let capped =
            if self.softcap > 0.0 { scores.div(self.softcap)?.tanh()?.mul(self.softcap)? } else { scores.clone() };
        let masked = |scores: Tensor, mask: &Tensor| match mask.dtype() {
            DType::Bool => mask.choose(scores, f64::NEG_INFINITY),
            _ => scores.add(mask),
        };
        let biased = self.masks_of(chunk, key, true)?.iter().try_fold(capped.clone(), masked)?;
        let is_blind = biased.ne(f64::NEG_INFINITY)?.reduce(Reduction::Sum, Axes::one(3), true)?.eq(0)?;
        let mut rivals = biased.unless(&is_blind, 0)?;
        if let Some(sink) = &self.sink {
            let column =
                sink.astype(rivals.dtype())?.along_axis(1, 4)?.broadcast_to(rivals.shape().with(3, Size::ONE))?;
            rivals = concat(&[rivals, column], 3)?;
        }
        let probabilities = rivals.softmax(3, false)?.part(3, Size::ZERO, &biased.shape()[3])?.unless(&is_blind, 0)?;
        Ok([scores, capped, biased, probabilities])
    }
}
