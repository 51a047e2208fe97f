//! Drives an elementwise loop over operands with any strides, on the pool.
//!
//! The loop itself sees only contiguous runs that do not overlap. An operand that is not contiguous over a tile is
//! staged through a small buffer, so each function is compiled once, whatever the layouts.

use std::mem::MaybeUninit;

use pelton_runtime::pool;
use smallvec::SmallVec;

use crate::tiling::{Limits, Staged, Tiling};

pub const MOST_INPUTS: usize = 3;
/// The output comes first.
const LANES: usize = MOST_INPUTS + 1;
/// In elements: all staged operands together stay in the first-level cache.
const TILE: usize = 1024;
const LIMITS: Limits = Limits { elements: TILE, short_row: 32, may_transpose: true };
/// Elements in one pool task.
const GRAIN: usize = 16 * TILE;

/// Computes `len` outputs from `len` elements of each input.
pub type InnerLoop<'a> = &'a (dyn Fn(*mut u8, [*const u8; MOST_INPUTS], usize) + Sync);

/// Elements of 1, 2, 4 or 8 bytes in memory.
#[derive(Clone, Copy)]
pub struct Strided<'a> {
    pub start: *mut u8,
    pub element_bytes: usize,
    /// In elements, one for each axis.
    pub strides: &'a [isize],
}

/// Calls `run` so that it computes each element of `output` once.
///
/// # Safety
/// Every operand must be aligned and valid at each index below `dims`. No two indices of the output may share an
/// element, and nothing else may use it, except an input that is the very same elements in the same places.
pub unsafe fn map(dims: &[usize], output: Strided<'_>, inputs: &[Strided<'_>], run: InnerLoop<'_>) {
    if dims.contains(&0) {
        return;
    }
    let lanes: SmallVec<[_; LANES]> = std::iter::once(output).chain(inputs.iter().copied()).collect();
    let tiling = Tiling::<LANES>::new(dims, &memory_order(output), &lanes, LIMITS);
    let is_direct = |lane: usize| tiling.is_contiguous(lane) && (lane == 0 || lanes[lane].start != output.start);
    let direct: SmallVec<[_; LANES]> = (0..lanes.len()).map(is_direct).collect();
    // SAFETY: as the caller promises; the tiles partition the output.
    pool::for_each_range(tiling.tiles(), GRAIN / tiling.tile_len(), |tiles| unsafe {
        run_tiles(&tiling, &direct, tiles, run)
    });
}

/// Copies elements of one size, without staging them.
///
/// # Safety
/// As for [`map`], but the two must not overlap.
pub unsafe fn copy(dims: &[usize], output: Strided<'_>, input: Strided<'_>) {
    assert_eq!(output.element_bytes, input.element_bytes);
    if dims.contains(&0) {
        return;
    }
    let tiling =
        Tiling::<LANES>::new(dims, &memory_order(output), &[output, input], Limits { short_row: TILE, ..LIMITS });
    pool::for_each_range(tiling.tiles(), GRAIN / tiling.tile_len(), |tiles| {
        // SAFETY: as the caller promises; the tiles partition the output.
        tiling.for_each(tiles, |tile| unsafe { tile.copy(1, 0) });
    });
}

fn memory_order(operand: Strided<'_>) -> SmallVec<[usize; 6]> {
    let mut order: SmallVec<[_; 6]> = (0..operand.strides.len()).collect();
    order.sort_unstable_by_key(|&axis| std::cmp::Reverse(operand.strides[axis].abs()));
    order
}

/// `direct` tells for each lane whether `run` can use the operand's own memory.
unsafe fn run_tiles(tiling: &Tiling<LANES>, direct: &[bool], tiles: std::ops::Range<usize>, run: InnerLoop<'_>) {
    #[repr(align(64))]
    struct Stage([MaybeUninit<u64>; TILE]);
    let mut stages = [const { Stage([MaybeUninit::uninit(); TILE]) }; LANES];
    let stages = stages.each_mut().map(|stage| stage.0.as_mut_ptr().cast::<u8>());
    let mut staged = [Staged::default(); LANES];
    tiling.for_each(tiles, |tile| {
        let mut runs = stages;
        for (lane, &is_direct) in direct.iter().enumerate() {
            if is_direct {
                runs[lane] = tile.home(lane).0;
            } else if lane > 0 {
                // SAFETY: the tile lies within the operand, and has at most `TILE` elements.
                unsafe { tile.gather(lane, stages[lane], &mut staged[lane]) };
            }
        }
        run(runs[0], std::array::from_fn(|input| runs[input + 1].cast_const()), tile.len());
        if !direct[0] {
            // SAFETY: as above; `run` has filled the stage.
            unsafe { tile.scatter(0, stages[0]) };
        }
    });
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    /// A buffer length, a starting offset and strides that visit the axes in `order`, each with a step.
    fn layout(dims: &[usize], order: &[usize], steps: &[isize]) -> (usize, usize, Vec<isize>) {
        let (mut len, mut start, mut strides) = (1, 0, vec![0; dims.len()]);
        for &axis in order {
            strides[axis] = steps[axis] * len as isize;
            start += if steps[axis] < 0 { (dims[axis] - 1) * strides[axis].unsigned_abs() } else { 0 };
            len *= (dims[axis] * steps[axis].unsigned_abs()).max(1);
        }
        (len, start, strides)
    }

    fn place(mut flat: usize, dims: &[usize], mut at: usize, strides: &[isize]) -> usize {
        for (len, stride) in dims.iter().zip(strides) {
            (flat, at) = (flat / len, at.wrapping_add_signed((flat % len) as isize * stride));
        }
        at
    }

    fn strided<'a, T>(data: &mut [T], start: usize, strides: &'a [isize]) -> Strided<'a> {
        Strided { start: data.as_mut_ptr().wrapping_add(start).cast(), element_bytes: size_of::<T>(), strides }
    }

    fn cases() -> impl Strategy<Value = (Vec<usize>, [Vec<usize>; 2], Vec<isize>, Vec<isize>)> {
        let dims = prop::collection::vec(prop::sample::select(vec![1, 2, 5, 32, 33, 1025]), 0..4);
        dims.prop_filter("too large", |dims| dims.iter().product::<usize>() < 200_000).prop_flat_map(|dims| {
            let order = || Just((0..dims.len()).collect::<Vec<_>>()).prop_shuffle();
            let steps = |choices: Vec<isize>| prop::collection::vec(prop::sample::select(choices), dims.len());
            (Just(dims.clone()), [order(), order()], steps(vec![1, 1, 1, 2, -1]), steps(vec![1, 1, 0, 2, -1]))
        })
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Config::default() })]

        #[test]
        fn adds_in_place_like_an_index_loop((dims, orders, output_steps, input_steps) in cases()) {
            let (len, start, strides) = layout(&dims, &orders[0], &output_steps);
            let (other_len, other_start, other_strides) = layout(&dims, &orders[1], &input_steps);
            let mut data: Vec<u64> = (0..len as u64).collect();
            let mut other: Vec<u32> = (0..other_len as u32).map(|at| at * 3 + 1).collect();
            let mut expected = data.clone();
            for flat in 0..dims.iter().product() {
                let term = other[place(flat, &dims, other_start, &other_strides)];
                expected[place(flat, &dims, start, &strides)] += u64::from(term);
            }
            let (output, input) = (strided(&mut data, start, &strides), strided(&mut other, other_start, &other_strides));
            // SAFETY: the layouts lie within their buffers, and `run` gets runs of these types.
            unsafe {
                map(&dims, output, &[output, input], &|out, [a, b, _], len| {
                    (0..len).for_each(|at| *out.cast::<u64>().add(at) = *a.cast::<u64>().add(at) + u64::from(*b.cast::<u32>().add(at)));
                });
            }
            prop_assert!(data == expected);
        }

        #[test]
        fn copies_like_an_index_loop((dims, orders, output_steps, input_steps) in cases()) {
            let (len, start, strides) = layout(&dims, &orders[0], &output_steps);
            let (other_len, other_start, other_strides) = layout(&dims, &orders[1], &input_steps);
            // These are signalling NaNs, whose bits must survive.
            let mut other: Vec<u32> = (0..other_len as u32).map(|at| 0x7f80_0001 + at).collect();
            let (mut data, mut expected) = (vec![0u32; len], vec![0; len]);
            for flat in 0..dims.iter().product() {
                expected[place(flat, &dims, start, &strides)] = other[place(flat, &dims, other_start, &other_strides)];
            }
            // SAFETY: the layouts lie within their buffers.
            unsafe { copy(&dims, strided(&mut data, start, &strides), strided(&mut other, other_start, &other_strides)) };
            prop_assert!(data == expected);
        }
    }
}
