//! One head's operands, and what both passes do with a tile of them.

use std::ops::Range;

use pelton_runtime::memory::{OutOfMemory, Scratch};

use super::{Dropout, Mask, Sizes};
use pelton_gemm::{Matrix, Term, spans};
use pelton_simd::{MOST_LANES, Vector};

/// The most queries that meet a tile of keys at once: a multiple of the heights of the product's register tiles.
pub const STRIP: usize = 48;
/// The steps in which a causal pass follows the diagonal. Tiles and blocks are multiples of it, so that they line up.
pub const STAIR: usize = MOST_LANES;
/// So few queries read the keys and values in place.
pub const FEW_QUERIES: usize = 4;
/// The elements of a tile of keys, which should stay in L1.
const TILE_ELEMENTS: usize = 8 << 10;
pub const LONGEST_TILE: usize = 256;

pub fn padded(len: usize) -> usize {
    len.next_multiple_of(MOST_LANES)
}

/// The keys of one tile.
pub fn tile_len(sizes: Sizes) -> usize {
    let fitting = TILE_ELEMENTS / padded(sizes.key_width.max(sizes.value_width).max(1));
    (fitting / 64 * 64).clamp(64, LONGEST_TILE).min(sizes.keys.max(1).next_multiple_of(STAIR))
}

/// Aligned buffers in one allocation.
pub struct Buffers<const COUNT: usize> {
    memory: Scratch<f32>,
    lens: [usize; COUNT],
}

impl<const COUNT: usize> Buffers<COUNT> {
    pub fn new(lens: [usize; COUNT]) -> Result<Self, OutOfMemory> {
        let lens = lens.map(padded);
        Ok(Self { memory: Scratch::new(lens.iter().sum())?, lens })
    }

    pub fn split(&mut self) -> [&mut [f32]; COUNT] {
        let mut rest = &mut self.memory[..];
        self.lens.map(|len| rest.split_off_mut(..len).expect("the memory holds all the buffers"))
    }
}

/// Copies a matrix into aligned rows, which a product then reads in place however often it is used.
pub fn pack<'a>(from: Matrix<f32>, to: &'a mut [f32]) -> Matrix<'a, f32> {
    f32::kernel().pack(from, to, padded(from.cols));
    Matrix::row_major(to, from.rows, from.cols, padded(from.cols))
}

pub fn take_rows(of: Matrix<f32>, rows: Range<usize>) -> Matrix<f32> {
    of.block(rows, 0..of.cols)
}

/// Whether the vectors that cover so many keys can be taken [`Four`](pelton_simd::Four) at a time.
#[inline(always)]
pub fn comes_in_fours<V: Vector>(keys: usize) -> bool {
    keys.div_ceil(V::LANES).is_multiple_of(4)
}

/// Tells, vector after vector along a row of scores, which lanes a query sees. All rows of a strip can then take the
/// same whole vectors, and their loops have no tails to mispredict.
pub struct Horizon<V>(V);

impl<V: Vector> Horizon<V> {
    #[inline(always)]
    pub fn new(seen: usize) -> Self {
        let lanes: [f32; 4 * MOST_LANES] = std::array::from_fn(|lane| lane as f32);
        Self(V::splat(seen as i32 as f32) - V::load(&lanes))
    }

    #[inline(always)]
    pub fn advance(&mut self) -> V::Mask {
        let visible = V::zero().lt(self.0);
        self.0 = self.0 - V::splat(V::LANES as f32);
        visible
    }
}

#[derive(Clone, Copy)]
pub struct Head<'a> {
    pub query: Matrix<'a, f32>,
    pub key: Matrix<'a, f32>,
    pub value: Matrix<'a, f32>,
    /// Its place among all heads, which is that of `head` in the batch's `item`.
    pub index: usize,
    pub item: usize,
    pub head: usize,
    pub masks: &'a [Mask<'a>],
    pub dropout: Option<Dropout>,
    pub scale: f32,
    pub causal: bool,
}

impl Head<'_> {
    /// How many of `keys` a query sees.
    #[inline(always)]
    pub fn seen(&self, query: usize, keys: &Range<usize>) -> usize {
        if self.causal { (query + 1).saturating_sub(keys.start).min(keys.len()) } else { keys.len() }
    }

    /// Those of `queries` that see `key`.
    pub fn seeing(&self, queries: &Range<usize>, key: usize) -> Range<usize> {
        if self.causal { key.clamp(queries.start, queries.end)..queries.end } else { queries.clone() }
    }

    /// The strips of `queries` that see any of `keys`, each with the keys that it sees.
    pub fn strips(
        &self,
        queries: &Range<usize>,
        keys: Range<usize>,
    ) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let Range { start, end } = self.seeing(queries, keys.start);
        let past_diagonal = if self.causal { keys.end.next_multiple_of(STAIR).clamp(start, end) } else { start };
        spans(start..past_diagonal, STAIR).chain(spans(past_diagonal..end, STRIP)).map(move |strip| {
            let seen = keys.start..keys.start + self.seen(strip.end - 1, &keys);
            (strip, seen)
        })
    }
}
