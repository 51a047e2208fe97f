//! One head's operands, and what both passes do with a tile of them.

use std::ops::Range;

use pelton_runtime::memory::{OutOfMemory, Scratch};

use super::{Dropout, Element, Mask, Sizes};
use pelton_gemm::{Matrix, spans};
use pelton_simd::{MOST_LANES, Vector, prefetch};

/// The most queries that meet a tile of keys at once: a multiple of the heights of the product's register tiles.
pub const STRIP: usize = 48;
/// The steps in which a causal pass follows the diagonal. Tiles and blocks are multiples of it, so that they line up.
pub const STAIR: usize = MOST_LANES;
/// So few queries read the keys and values in place.
pub const FEW_QUERIES: usize = 4;
/// The elements of a tile of keys, which should stay in L1.
const TILE_ELEMENTS: usize = 8 << 10;
const LONGEST_EXPECTED: usize = 128;
pub const LONGEST_TILE: usize = 256;

#[inline]
pub fn padded(len: usize) -> usize {
    len.next_multiple_of(MOST_LANES)
}

/// The keys of one tile.
pub fn tile_len<T: Element>(sizes: Sizes) -> usize {
    let fitting = TILE_ELEMENTS * T::NUMBERS / padded(sizes.key_width.max(sizes.value_width).max(1));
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
pub fn pack<'a, T: Element>(from: Matrix<T>, to: &'a mut [f32]) -> Matrix<'a, T> {
    let to = bytemuck::cast_slice_mut(to);
    T::kernel().pack(from, to, padded(from.cols));
    Matrix::row_major(to, from.rows, from.cols, padded(from.cols))
}

/// Asks for the rows of a short head that comes next. They lie too far apart for the processor to foresee them, and
/// waiting for them would take a good part of that head's time.
pub fn expect<T>(operands: &[Matrix<T>]) {
    for operand in operands.iter().filter(|operand| operand.rows <= LONGEST_EXPECTED) {
        for row in 0..operand.rows {
            let start = operand.data.as_ptr().wrapping_add(row * operand.row_stride);
            (0..operand.cols).step_by(MOST_LANES).for_each(|col| prefetch::<2>(start.wrapping_add(col)));
        }
    }
}

pub fn take_rows<T: Copy>(of: Matrix<T>, rows: Range<usize>) -> Matrix<T> {
    of.block(rows, 0..of.cols)
}

/// The rows of a factor from [`Element::summed_over_rows`] that hold these positions. The first begins an element.
pub fn take_positions<T: Element>(of: Matrix<T>, positions: Range<usize>) -> Matrix<T> {
    debug_assert!(positions.start.is_multiple_of(T::NUMBERS));
    take_rows(of, positions.start / T::NUMBERS..positions.end.div_ceil(T::NUMBERS))
}

/// The numbers in each row of an operand.
pub fn width_of<T: Element>(operand: Matrix<T>) -> usize {
    operand.cols * T::NUMBERS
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
pub struct Head<'a, T, Keys = T> {
    pub query: Matrix<'a, T>,
    pub key: Matrix<'a, Keys>,
    pub value: Matrix<'a, Keys>,
    /// Its place among all heads, which is that of `head` in the batch's `item`.
    pub index: usize,
    pub item: usize,
    pub head: usize,
    pub masks: &'a [Mask<'a>],
    pub dropout: Option<Dropout>,
    pub scale: f32,
    pub causal: bool,
}

impl<T, Keys> Head<'_, T, Keys> {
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
