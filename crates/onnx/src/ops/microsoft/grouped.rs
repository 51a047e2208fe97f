//! A decoder's attention, whose queries share keys in a cache, and its rotary positions.

use pelton_ops::attention::{Scoring, SlidingCache, Window, join_heads, split_heads, write_cache};
use pelton_ops::rotary::rotate;

use super::attention::scale;
use super::rows_at;
use crate::ops::movement::cut;
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] =
    &[op("GroupQueryAttention", 7..=17, grouped).giving(4), op("RotaryEmbedding", 4..=4, rotary_embedding)];

fn rotary_embedding(a: &Attributes<'_>) -> Lowering {
    let [heads, turned] = ["num_heads", "rotary_embedding_dim"].map(|name| a.int(name).filter(|&count| count > 0));
    let is_interleaved = a.flag("interleaved");
    a.require(turned.is_none() || heads.is_some(), "rotary_embedding_dim needs num_heads");
    a.support(a.float_or("scale", 1.0) == 1.0, "a scale other than 1");
    // This attribute only allows a sequence that is longer than the caches, which is always allowed here.
    a.accept("is_packed_batching");
    one(move |c| {
        let (given, positions) = (c.tensor(0)?, c.tensor(1)?);
        given.check_rank_from(3, "the input")?;
        let [_, all_pairs] = c.tensor(2)?.sizes("cos_cache")?;
        let pairs = turned.map_or(all_pairs, |turned| (turned / 2).into());
        let heads = match heads {
            None if given.rank() == 3 => Some(trace::specialize(&given.shape()[2].floor_div(&(&pairs * 2)))?),
            heads => heads,
        };
        let x = split_heads(&given, heads.map(|heads| heads as usize))?;
        let positions = if positions.rank() < 2 {
            arange(&x.shape()[2])?.add(positions.scalar()?)?.unsqueeze(0)?
        } else {
            positions
        };
        let table = |input| rows_at(&c.tensor(input)?, &positions)?.part(2, Size::ZERO, &pairs);
        let y = rotate(&x, &table(2)?, &table(3)?, is_interleaved)?;
        if given.rank() == 3 { join_heads(&y) } else { Ok(y) }
    })
}

struct Grouped {
    /// The numbers of heads of the query, the key and the value.
    heads: [usize; 3],
    /// What the attributes say of the scores. Each run adds what its inputs say.
    scoring: Scoring,
    /// Whether the softmax has one more score, which is zero, unless an input gives that score.
    is_smooth: bool,
    /// If the operator rotates queries and keys, whether their pairs are interleaved.
    rotation: Option<bool>,
    /// If the cache forgets old tokens, how many of the latest it must keep.
    kept: Option<i64>,
}

fn grouped(a: &Attributes<'_>) -> Lowering {
    let [query_heads, key_heads] = ["num_heads", "kv_num_heads"].map(|name| a.required(name, Attributes::count).max(1));
    // The size of a local window counts the query's own key.
    let before = a.int("local_window_size").filter(|&len| len > 0).map(|len| len - 1);
    let window = Window { before, after: a.flag_or("causal", true).then_some(0), ..Window::default() };
    a.require(window.after.is_some() || before.is_none(), "a local window must be causal");
    let is_sliding = a.flag("sliding_window_cache");
    let grouped = Grouped {
        heads: [query_heads, key_heads, key_heads],
        scoring: Scoring { scale: scale(a), softcap: a.float_or("softcap", 0.0), window, ..Scoring::default() },
        is_smooth: a.int("smooth_softmax") == Some(1),
        rotation: a.flag("do_rotary").then_some(a.flag("rotary_interleaved")),
        kept: before.map(|before| before + 1).filter(|_| is_sliding),
    };
    a.require(!is_sliding || before.is_some(), "sliding_window_cache needs local_window_size");
    a.support(!(is_sliding && a.has_input(10)), "attention_bias with sliding_window_cache");
    a.require(a.has_input(1) == a.has_input(2), "key and value go together");
    a.require(a.has_input(3) == a.has_input(4), "past_key and past_value go together");
    ["qk_output", "kv_cache_bit_width"].into_iter().for_each(|name| a.refuse_flag(name));
    ["k_quant_type", "v_quant_type"].into_iter().for_each(|name| a.choice(name, &[("NONE", ())]));
    (12..)
        .zip(["k_scale", "v_scale", "q_norm_weight", "k_norm_weight"])
        .for_each(|(at, name)| a.refuse_input(at, name));
    // These attributes have a meaning only with the weights of the norms.
    ["qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"].into_iter().for_each(|name| a.accept(name));
    several(move |c| grouped.run(c))
}

impl Grouped {
    /// The query, the key and the value, each as `(batch, heads, length, width)`.
    fn operands(&self, c: &Call<'_>) -> Result<[Tensor; 3]> {
        if c.get(1).is_none() {
            let packed = split_heads(&c.tensor(0)?, Some(self.heads.iter().sum()))?;
            let parts = cut(&packed, 1, &self.heads.map(Size::from))?;
            return Ok(std::array::from_fn(|at| parts[at].clone()));
        }
        let split = |input: usize| split_heads(&c.tensor(input)?, Some(self.heads[input]));
        Ok([split(0)?, split(1)?, split(2)?])
    }

    fn run(&self, c: &Call<'_>) -> Result<Vec<Tensor>> {
        let [mut query, mut key, value] = self.operands(c)?;
        let ([batch, _, len, _], total) = (query.sizes("the query")?, c.size(6)?);
        // `ends` and `starts` say where each row's new tokens lie in the cache. A prompt may be padded on the right.
        let ends = c.tensor(5)?.reshape([&batch, &Size::ONE])?.check_indices(total.clone(), false)?.add(1)?;
        let counts = c.optional(16)?.map_or_else(|| ends.minimum(len.clone()), |counts| counts.along_axis(0, 2))?;
        let starts = ends.sub(&counts)?;
        let places = starts.add(arange(&len)?)?;

        if let Some(is_interleaved) = self.rotation {
            // Of a prompt's positions, only the very first counts. With query_seqlens, no step is taken for a prompt.
            let given = |ids: Tensor| match c.get(16) {
                Some(_) => Ok(ids),
                None => integer(&total - &len)?.eq(0)?.choose(places.add(ids.flat()?.at(0, 0usize)?)?, ids),
            };
            // Padding may lie past the end of the tables.
            let positions = c.optional(9)?.map_or(Ok(places.clone()), given)?.unless(&arange(&len)?.ge(&counts)?, 0)?;
            let (cos, sin) = (rows_at(&c.tensor(7)?, &positions)?, rows_at(&c.tensor(8)?, &positions)?);
            let turned = |x: &Tensor| {
                let own = |table: &Tensor| table.part(1, Size::ZERO, &x.shape()[2]);
                rotate(x, &own(&cos)?, &own(&sin)?, is_interleaved)
            };
            (query, key) = (turned(&query)?, turned(&key)?);
        }
        let sink = c.optional(11)?.or(self.is_smooth.then(|| query.number(0)).transpose()?);
        let mut scoring = Scoring { sink, ..self.scoring.clone() };
        if let Some((kept, past)) = self.kept.zip(c.optional(3)?)
            && let Some(cache) = SlidingCache::of(&past, kept, &total, &starts, &ends)?
        {
            let (keys, values) =
                (cache.staged(&past.widened()?, &key)?, cache.staged(&c.tensor(4)?.widened()?, &value)?);
            let place = |position: &Tensor| cache.place(position)?.along_axis(0, 4).map(Some);
            (scoring.window.offset, scoring.window.lengths) = (place(&starts)?, place(&ends)?);
            let mixed = join_heads(&scoring.attend(&query, &keys, &values)?)?;
            return Ok(vec![mixed, cache.evicted(&keys)?, cache.evicted(&values)?]);
        }
        let cached = |new: &Tensor, input: usize| write_cache(c.optional(input)?, new, &places, &ends, &total);
        let (keys, values) = (cached(&key, 3)?, cached(&value, 4)?);
        // The kernel reads only as far as `ends`, in the cache's own dtype. With the whole cache, no size changes from
        // one token to the next.
        let is_whole = scoring.sink.is_none() && c.get(10).is_none() && keys.dtype() != DType::F64;
        let used =
            |cache: &Tensor| if is_whole { Ok(cache.clone()) } else { cache.part(2, Size::ZERO, &total)?.widened() };
        let query = if is_whole { query.in_dtype_of(&keys)? } else { query };
        // If the new tokens are all that there can be, they start at zero.
        scoring.window.offset = (total != len || c.get(16).is_some()).then(|| starts.along_axis(0, 4)).transpose()?;
        scoring.window.lengths = Some(ends.along_axis(0, 4)?);
        if let Some(bias) = c.optional(10)? {
            scoring.mask(&bias.part(3, Size::ZERO, &total)?)?;
        }
        Ok(vec![join_heads(&scoring.attend(&query, &used(&keys)?, &used(&values)?)?)?, keys, values])
    }
}
