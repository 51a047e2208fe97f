//! Scaled dot-product attention, in tiles, with memory that is linear in the sequence.
//!
//! Results and gradients are written in the order `(batch, position, head, width)`, in which the heads of a position
//! are already side by side. The log-sum-exp is in the order `(batch, head, query)`.

mod backward;
mod cached;
mod decoder;
mod element;
mod forward;
mod head;
mod masks;
mod rounded;

use std::ops::Range;
use std::sync::OnceLock;

use pelton_runtime::memory::OutOfMemory;
use pelton_runtime::{DisjointSlice, pool};

pub use self::cached::Cached;
pub use self::decoder::DecoderAttention;
pub use self::element::Element;
use self::head::Head;
use crate::random::Stream;
use pelton_gemm::Matrix;

/// The multiply-adds of one task: some tens of microseconds.
const TASK_WORK: usize = 1 << 19;

/// A view of shape `(batch, heads, rows, columns)`. Strides may be zero, but except in a mask the last one is 1.
#[derive(Debug, Clone, Copy)]
pub struct Heads<'a, T = f32> {
    pub data: &'a [T],
    pub strides: [usize; 4],
}

/// What is done to the scores.
#[derive(Debug, Clone, Copy)]
pub enum Mask<'a> {
    Added(Heads<'a>),
    /// Replaces a score by `fill` where `visible` is zero.
    Selecting {
        visible: Heads<'a, u8>,
        fill: f32,
    },
    /// Hides all but the keys from a query's first to just before its end. Only the last mask can be one.
    Band([Heads<'a, i64>; 2]),
}

/// A weight is divided by `kept` where its element of a uniform draw is below that, and multiplied by zero elsewhere.
#[derive(Debug, Clone, Copy)]
pub struct Dropout {
    pub stream: Stream,
    pub kept: f32,
}

#[derive(Debug, Clone, Copy)]
pub struct Sizes {
    pub batch: usize,
    pub heads: usize,
    pub queries: usize,
    pub keys: usize,
    /// The width of queries too. Both widths count numbers, and are whole [`Element`]s.
    pub key_width: usize,
    pub value_width: usize,
}

/// `dropout(softmax(masks(scale * query keyᵀ))) value`. A query that sees no key gives zeros, and zero gradients.
///
/// In pairs of bfloat16, the weights and their gradients are rounded before they are multiplied. Only a decoder takes
/// keys and values of another type than the queries.
#[derive(Debug, Clone, Copy)]
pub struct Attention<'a, T = f32, Keys = T> {
    pub sizes: Sizes,
    pub query: Heads<'a, T>,
    pub key: Heads<'a, Keys>,
    pub value: Heads<'a, Keys>,
    /// In the order in which they apply.
    pub masks: &'a [Mask<'a>],
    pub dropout: Option<Dropout>,
    pub scale: f32,
    /// Whether query `i` sees only the keys `0..=i`.
    pub causal: bool,
}

/// Where the backward pass writes.
pub struct Gradients<'a, T = f32> {
    pub query: &'a mut [T],
    pub key: &'a mut [T],
    pub value: &'a mut [T],
}

impl Sizes {
    /// The heads of all items in the batch, which is what `index` counts throughout.
    fn all_heads(self) -> usize {
        self.batch * self.heads
    }

    /// A head's rows of `width` numbers, of which an item of the data holds as many as a `T`.
    fn dense_rows<'a, T: Element, Item>(
        self,
        of: Heads<'a, Item>,
        index: usize,
        rows: usize,
        width: usize,
    ) -> Matrix<'a, Item> {
        assert!(width.is_multiple_of(T::NUMBERS), "a row must consist of whole elements");
        let cols = width / T::NUMBERS;
        assert!(of.strides[3] == 1 || cols <= 1 || rows == 0, "the last axis must be dense");
        let [batch_stride, head_stride, row_stride, _] = of.strides;
        let first = index / self.heads * batch_stride + index % self.heads * head_stride;
        Matrix { data: of.data.get(first..).unwrap_or_default(), rows, cols, row_stride, col_stride: 1 }
    }
}

impl<'a, T: Element, Keys: Copy> Attention<'a, T, Keys> {
    fn head(&self, index: usize) -> Head<'a, T, Keys> {
        self.head_among(index, 1)
    }

    /// A head, where so many `sharers` have the same keys and values.
    fn head_among(&self, index: usize, sharers: usize) -> Head<'a, T, Keys> {
        let sizes @ Sizes { queries, keys, key_width, value_width, .. } = self.sizes;
        let shared = index - index % sizes.heads + index % sizes.heads / sharers;
        Head {
            query: sizes.dense_rows::<T, _>(self.query, index, queries, key_width),
            key: sizes.dense_rows::<T, _>(self.key, shared, keys, key_width),
            value: sizes.dense_rows::<T, _>(self.value, shared, keys, value_width),
            index,
            item: index / sizes.heads,
            head: index % sizes.heads,
            masks: self.masks,
            dropout: self.dropout,
            scale: self.scale,
            causal: self.causal,
        }
    }
}

/// Runs `work` on the pool over ranges of `0..units`, where a unit pairs about `queries` with `keys` in one head.
fn for_each_task<Room: Send>(
    sizes: Sizes,
    units: usize,
    [queries, keys]: [usize; 2],
    make_room: impl Fn() -> Result<Room, OutOfMemory>,
    work: impl Fn(Range<usize>, &mut Room) -> Result<(), OutOfMemory> + Sync,
) -> Result<(), OutOfMemory> {
    // With few queries, the time goes into reading the keys.
    let unit_work = (queries + 8).saturating_mul(keys + 8).saturating_mul(sizes.key_width + sizes.value_width + 8);
    let failure = OnceLock::new();
    pool::for_each_range_in(units, TASK_WORK.div_ceil(unit_work), make_room, |units, room| {
        if let Err(error) = work(units, room) {
            failure.get_or_init(|| error);
        }
    })?;
    failure.into_inner().map_or(Ok(()), Err)
}

/// A result of shape `(batch, positions, heads, width)`, whose rows tasks write side by side.
struct Output<'a, T> {
    data: DisjointSlice<'a, T>,
    heads: usize,
    positions: usize,
    width: usize,
}

impl<'a, T: Element> Output<'a, T> {
    fn new(data: &'a mut [T], sizes: Sizes, positions: usize, width: usize) -> Self {
        let width = width / T::NUMBERS;
        assert_eq!(data.len(), sizes.all_heads() * positions * width);
        Self { data: DisjointSlice::new(data), heads: sizes.heads, positions, width }
    }

    /// # Safety
    /// Nothing else may use these positions of this head while the rows live.
    #[inline(always)]
    unsafe fn rows(&self, index: usize, positions: Range<usize>) -> impl Iterator<Item = &mut [T]> {
        let first = index / self.heads * self.positions * self.heads + index % self.heads;
        positions.map(move |position| {
            let start = (first + position * self.heads) * self.width;
            // SAFETY: as the caller promises.
            unsafe { self.data.slice(start..start + self.width) }
        })
    }
}
