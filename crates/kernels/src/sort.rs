//! Sorting and searching in NumPy's order: NaN is the largest, and the two zeros are equal.

use bytemuck::Pod;
use pelton_runtime::memory::{OutOfMemory, Scratch};
use pelton_runtime::{DisjointSlice, pool};

use crate::lines::Lines;

/// Elements that one pool task sorts.
const GRAIN: usize = 1 << 11;

pub trait Ordered: Pod + Sync {
    /// An integer that sorts as the element does, and is no wider.
    fn key(self) -> u64;
}

macro_rules! ordered_integers {
    ($($int:ty)+) => {$(
        impl Ordered for $int {
            #[inline(always)]
            fn key(self) -> u64 {
                self.abs_diff(Self::MIN).into()
            }
        }
    )+};
}

macro_rules! ordered_floats {
    ($($float:ty: $signed:ty),+) => {$(
        impl Ordered for $float {
            #[inline(always)]
            fn key(self) -> u64 {
                let magnitude = self.abs().to_bits() as $signed;
                let signed = if self < 0.0 { -magnitude } else { magnitude };
                if self.is_nan() { <$signed>::MAX } else { signed }.key()
            }
        }
    )+};
}

ordered_integers!(i8 i16 i32 i64 u8 u16 u32 u64);
ordered_floats!(f32: i32, f64: i64);

/// The positions that sort each line stably, laid out like `x`.
pub fn arg_sort<T: Ordered>(x: &[T], shape: Lines, descending: bool, out: &mut [i64]) -> Result<(), OutOfMemory> {
    assert_eq!([x.len(), out.len()], [shape.elements(); 2]);
    let flip = if descending { u64::MAX } else { 0 };
    let keys =
        |line: usize| x[shape.start(line)..].iter().step_by(shape.columns).map(move |&x| x.key() ^ flip).zip(0..);
    // A key with its position below it is unique, so a fast unstable sort of plain integers gives the stable order.
    if size_of::<T>() <= 4 && u32::try_from(shape.len).is_ok() {
        let pack = |line, packed: &mut [u64]| {
            packed.iter_mut().zip(keys(line)).for_each(|(packed, (key, at))| *packed = key << 32 | at);
        };
        sort_lines(shape, &pack, |packed| i64::from(packed as u32), out)
    } else {
        let pack = |line, packed: &mut [u128]| {
            let pairs = packed.iter_mut().zip(keys(line));
            pairs.for_each(|(packed, (key, at))| *packed = u128::from(key) << 64 | u128::from(at));
        };
        sort_lines(shape, &pack, |packed| packed as i64, out)
    }
}

fn sort_lines<Packed: Pod + Ord + Send>(
    shape: Lines,
    pack: &(dyn Fn(usize, &mut [Packed]) + Sync),
    position: fn(Packed) -> i64,
    out: &mut [i64],
) -> Result<(), OutOfMemory> {
    if out.is_empty() {
        return Ok(());
    }
    let out = DisjointSlice::new(out);
    let room = || Scratch::new(shape.len);
    pool::for_each_range_in(shape.count(), GRAIN / shape.len, room, |lines, packed| {
        for line in lines {
            pack(line, packed);
            packed.sort_unstable();
            for (&packed, at) in packed.iter().zip((shape.start(line)..).step_by(shape.columns)) {
                // SAFETY: the element belongs to the task's own line.
                unsafe { out.slice(at..at + 1)[0] = position(packed) };
            }
        }
    })
}

/// The place of each value in `sorted`, before or after its equals.
pub fn search_sorted<T: Ordered>(sorted: &[T], values: &[T], after_equals: bool, out: &mut [i64]) {
    for (out, value) in out.iter_mut().zip(values) {
        let key = value.key();
        *out = sorted.partition_point(|other| (other.key() < key) | (after_equals & (other.key() == key))) as i64;
    }
}
