//! Walking over slices a vector at a time, in safe code and with a masked tail.

use std::marker::PhantomData;
use std::ops::Range;

use crate::{MOST_LANES, Vector, prefetch};

/// How many numbers ahead of a load or store the memory is prefetched. The processor's own prefetcher falls behind on
/// data that is not in the L2 cache.
const LOOKAHEAD: usize = 512;

/// The positions that one vector covers in a range: `LANES` of them, or fewer at its end.
#[derive(Clone, Copy)]
pub struct Lanes<V> {
    start: usize,
    count: usize,
    /// The range's end, at least `start + count`. Slices are checked against this, so that the check leaves the loop.
    end: usize,
    vector: PhantomData<V>,
}

impl<V: Vector> Lanes<V> {
    /// The whole vectors that fit in a range.
    #[inline(always)]
    pub fn whole(range: Range<usize>) -> impl Iterator<Item = Self> {
        let Range { start, end } = range;
        let at = move |index| Self { start: start + index * V::LANES, count: V::LANES, end, vector: PhantomData };
        (0..range.len() / V::LANES).map(at)
    }

    /// The positions that [`Lanes::whole`] leaves over, if there are any.
    #[inline(always)]
    pub fn tail(range: Range<usize>) -> Option<Self> {
        let count = range.len() % V::LANES;
        (count > 0).then_some(Self { start: range.end - count, count, end: range.end, vector: PhantomData })
    }

    /// Reads these positions of a slice. The lanes beyond the count are zero.
    #[inline(always)]
    pub fn load(self, from: &[f32]) -> V {
        assert!(self.end <= from.len());
        // SAFETY: the slice covers the range.
        unsafe { self.read(from.as_ptr()) }
    }

    #[inline(always)]
    pub fn store(self, to: &mut [f32], value: V) {
        assert!(self.end <= to.len());
        // SAFETY: the slice covers the range.
        unsafe { self.write(to.as_mut_ptr(), value) }
    }

    /// # Safety
    /// These positions are readable, counted from `run`.
    #[inline(always)]
    pub unsafe fn read(self, run: *const f32) -> V {
        self.look_ahead(run);
        // SAFETY: as the caller promises, and `count` is at most `LANES`.
        unsafe { V::read(run.add(self.start), self.count) }
    }

    /// # Safety
    /// These positions are writable, counted from `run`.
    #[inline(always)]
    pub unsafe fn write(self, run: *mut f32, value: V) {
        self.look_ahead(run);
        // SAFETY: as in `read`.
        unsafe { value.write(run.add(self.start), self.count) }
    }

    /// Prefetches only for vectors as wide as a cache line, since narrower ones would ask for each line several times.
    #[inline(always)]
    fn look_ahead(self, run: *const f32) {
        for line in 0..V::LANES / MOST_LANES {
            prefetch::<1>(run.wrapping_add(self.start + line * MOST_LANES + LOOKAHEAD));
        }
    }

    /// Returns `value` with `filler` in the lanes beyond the count.
    #[inline(always)]
    pub fn pad(self, value: V, filler: f32) -> V {
        if self.count == V::LANES { value } else { V::select(V::first(self.count), value, V::splat(filler)) }
    }
}

/// `for_lanes!(V, range, |at| ...)` runs the body on each of the [`Lanes`] that cover the range. The body is compiled
/// twice, so that only the tail pays for being partial.
#[macro_export]
macro_rules! for_lanes {
    ($vector:ty, $range:expr, |$at:ident| $body:expr) => {{
        let range = $range;
        for $at in $crate::Lanes::<$vector>::whole(range.clone()) {
            $body;
        }
        if let Some($at) = $crate::Lanes::<$vector>::tail(range) {
            $body;
        }
    }};
}
