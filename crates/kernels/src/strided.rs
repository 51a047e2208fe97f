//! Drives an elementwise loop over operands with any strides, on the pool.
//!
//! The loop itself sees only contiguous runs that do not overlap. An operand that is not contiguous over a tile is
//! staged through a small buffer, so each function is compiled once, whatever the layouts.

use std::mem::MaybeUninit;

use pelton_runtime::pool;
use smallvec::SmallVec;

pub const MOST_INPUTS: usize = 3;
/// The output comes first.
const LANES: usize = MOST_INPUTS + 1;
/// In elements: all staged operands together stay in the first-level cache.
const TILE: usize = 1024;
/// A tile spans several rows if they are shorter than this, or if an operand is transposed.
const SHORT_ROW: usize = 32;
/// Elements in one pool task.
const GRAIN: usize = 16 * TILE;

/// Computes `len` outputs from `len` elements of each input.
pub type Run<'a> = &'a (dyn Fn(*mut u8, [*const u8; MOST_INPUTS], usize) + Sync);

/// Elements of 1, 2, 4 or 8 bytes in memory.
#[derive(Clone, Copy)]
pub struct Strided<'a> {
    pub start: *mut u8,
    pub element_bytes: usize,
    /// In elements, one for each axis.
    pub strides: &'a [isize],
}

#[derive(Clone, Copy)]
struct Axis {
    len: usize,
    /// In bytes.
    strides: [isize; LANES],
}

const UNIT_AXIS: Axis = Axis { len: 1, strides: [0; LANES] };

/// Calls `run` so that it computes each element of `output` once.
///
/// # Safety
/// Every operand must be aligned and valid at each index below `dims`. No two indices of the output may share an
/// element, and nothing else may use it, except an input that is the very same elements in the same places.
pub unsafe fn map(dims: &[usize], output: Strided<'_>, inputs: &[Strided<'_>], run: Run<'_>) {
    if dims.contains(&0) {
        return;
    }
    let operands: SmallVec<[_; LANES]> = std::iter::once(output).chain(inputs.iter().copied()).collect();
    let plan = Plan::new(dims, &operands);
    // SAFETY: as the caller promises; the tiles partition the output.
    pool::for_each_range(plan.tiles(), GRAIN / (plan.tile_rows * plan.tile_columns), |tiles| unsafe {
        plan.run(tiles, run)
    });
}

struct Plan {
    outer: SmallVec<[Axis; 2]>,
    rows: Axis,
    columns: Axis,
    tile_rows: usize,
    tile_columns: usize,
    lanes: usize,
    starts: [*mut u8; LANES],
    element_bytes: [usize; LANES],
    /// Whether `run` can use the operand's own memory.
    direct: [bool; LANES],
}

// SAFETY: threads use the pointers only for tiles of their own.
unsafe impl Sync for Plan {}

impl Plan {
    fn new(dims: &[usize], operands: &[Strided<'_>]) -> Self {
        let mut outer = merged_axes(dims, operands);
        let columns = outer.pop().unwrap_or(UNIT_AXIS);
        let bytes = |lane: usize| operands[lane].element_bytes as isize;
        let transposed = (1..operands.len())
            .filter(|&lane| columns.strides[lane].abs() > bytes(lane))
            .find_map(|lane| outer.iter().position(|axis| axis.strides[lane] == bytes(lane) && axis.len >= 4));
        let rows = transposed.map(|axis| outer.remove(axis)).or_else(|| outer.pop()).unwrap_or(UNIT_AXIS);
        let tile_columns = columns.len.min(if transposed.is_some() { TILE / rows.len.min(SHORT_ROW) } else { TILE });
        let spans_rows = transposed.is_some() || columns.len <= SHORT_ROW;
        let tile_rows = if spans_rows { rows.len.min(TILE / tile_columns) } else { 1 };
        let mut plan = Self {
            outer,
            rows,
            columns,
            tile_rows,
            tile_columns,
            lanes: operands.len(),
            starts: [std::ptr::null_mut(); LANES],
            element_bytes: [0; LANES],
            direct: [true; LANES],
        };
        for (lane, operand) in operands.iter().enumerate() {
            plan.starts[lane] = operand.start;
            plan.element_bytes[lane] = operand.element_bytes;
            plan.direct[lane] = (columns.len == 1 || columns.strides[lane] == bytes(lane))
                && (tile_rows == 1
                    || (tile_columns == columns.len && rows.strides[lane] == bytes(lane) * columns.len as isize))
                && (lane == 0 || operand.start != operands[0].start);
        }
        plan
    }

    fn tiles(&self) -> usize {
        let per_plane = self.rows.len.div_ceil(self.tile_rows) * self.columns.len.div_ceil(self.tile_columns);
        self.outer.iter().fold(per_plane, |count, axis| count * axis.len)
    }

    unsafe fn run(&self, tiles: std::ops::Range<usize>, run: Run<'_>) {
        #[repr(align(64))]
        struct Stage([MaybeUninit<u64>; TILE]);
        let mut stages = [const { Stage([MaybeUninit::uninit(); TILE]) }; LANES];
        let stages = stages.each_mut().map(|stage| stage.0.as_mut_ptr().cast::<u8>());
        // What each stage holds, so that a broadcast operand is staged once.
        let mut staged = [(std::ptr::null_mut(), 0, 0); LANES];
        let (across, down) = (self.columns.len.div_ceil(self.tile_columns), self.rows.len.div_ceil(self.tile_rows));
        let mut column = tiles.start % across * self.tile_columns;
        let mut row = tiles.start / across % down * self.tile_rows;
        let mut plane = tiles.start / across / down;
        let mut corners = self.plane_corners(plane);
        for _ in tiles {
            let shape = [self.tile_rows.min(self.rows.len - row), self.tile_columns.min(self.columns.len - column)];
            let home = |lane: usize| {
                let strides = [self.rows.strides[lane], self.columns.strides[lane]];
                (corners[lane].wrapping_offset(row as isize * strides[0] + column as isize * strides[1]), strides)
            };
            let stage = |lane: usize| (stages[lane], [shape[1], 1].map(|n| (n * self.element_bytes[lane]) as isize));
            let mut runs = stages;
            for lane in 0..self.lanes {
                let source = home(lane);
                if self.direct[lane] {
                    runs[lane] = source.0;
                } else if lane > 0 && staged[lane] != (source.0, shape[0], shape[1]) {
                    staged[lane] = (source.0, shape[0], shape[1]);
                    // SAFETY: the tile lies within the operand, and has at most `TILE` elements.
                    unsafe { copy_tile(self.element_bytes[lane], shape, source, stage(lane)) };
                }
            }
            run(runs[0], std::array::from_fn(|input| runs[input + 1].cast_const()), shape[0] * shape[1]);
            if !self.direct[0] {
                // SAFETY: as above; `run` has filled the stage.
                unsafe { copy_tile(self.element_bytes[0], shape, stage(0), home(0)) };
            }
            column += self.tile_columns;
            if column >= self.columns.len {
                (column, row) = (0, row + self.tile_rows);
                if row >= self.rows.len {
                    (row, plane) = (0, plane + 1);
                    corners = self.plane_corners(plane);
                }
            }
        }
    }

    fn plane_corners(&self, mut plane: usize) -> [*mut u8; LANES] {
        let mut corners = self.starts;
        for axis in self.outer.iter().rev() {
            let index = (plane % axis.len) as isize;
            plane /= axis.len;
            corners = std::array::from_fn(|lane| corners[lane].wrapping_offset(index * axis.strides[lane]));
        }
        corners
    }
}

/// The axes in the output's memory order, with neighbours merged wherever all operands allow it.
fn merged_axes(dims: &[usize], operands: &[Strided<'_>]) -> SmallVec<[Axis; 2]> {
    let stride =
        |axis: usize, lane| operands.get(lane).map_or(0, |o: &Strided<'_>| o.strides[axis] * o.element_bytes as isize);
    let axis = |axis: usize| Axis { len: dims[axis], strides: std::array::from_fn(|lane| stride(axis, lane)) };
    let mut axes: SmallVec<[Axis; 6]> = (0..dims.len()).filter(|&at| dims[at] > 1).map(axis).collect();
    axes.sort_unstable_by_key(|axis| std::cmp::Reverse(axis.strides[0].abs()));
    let mut merged = SmallVec::<[Axis; 2]>::new();
    for inner in axes {
        match merged.last_mut() {
            Some(outer) if outer.strides == inner.strides.map(|stride| stride * inner.len as isize) => {
                *outer = Axis { len: outer.len * inner.len, ..inner };
            }
            _ => merged.push(inner),
        }
    }
    merged
}

/// A corner, and the strides of rows and of columns in bytes.
type Tile = (*mut u8, [isize; 2]);

unsafe fn copy_tile(element_bytes: usize, shape: [usize; 2], from: Tile, to: Tile) {
    // SAFETY: the caller promises two valid tiles that do not overlap.
    unsafe {
        match element_bytes {
            1 => copy_tile_of::<u8>(shape, from, to),
            2 => copy_tile_of::<u16>(shape, from, to),
            4 => copy_tile_of::<u32>(shape, from, to),
            _ => copy_tile_of::<u64>(shape, from, to),
        }
    }
}

unsafe fn copy_tile_of<T: Copy>([rows, columns]: [usize; 2], (from, reads): Tile, (to, writes): Tile) {
    let adjacent = size_of::<T>() as isize;
    for row in 0..rows as isize {
        // SAFETY: as for `copy_tile`.
        unsafe {
            let (from, to) = (from.offset(row * reads[0]).cast::<T>(), to.offset(row * writes[0]).cast::<T>());
            if writes[1] == adjacent && reads[1] == adjacent {
                to.copy_from_nonoverlapping(from, columns);
            } else if writes[1] == adjacent && reads[1] == 0 {
                std::slice::from_raw_parts_mut(to.cast(), columns).fill(MaybeUninit::new(*from));
            } else {
                (0..columns as isize).for_each(|at| *to.byte_offset(at * writes[1]) = *from.byte_offset(at * reads[1]));
            }
        }
    }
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
            for mut flat in 0..dims.iter().product() {
                let (mut to, mut from) = (start as isize, other_start as isize);
                for axis in 0..dims.len() {
                    let index = (flat % dims[axis]) as isize;
                    (flat, to, from) = (flat / dims[axis], to + index * strides[axis], from + index * other_strides[axis]);
                }
                expected[to as usize] += u64::from(other[from as usize]);
            }
            let output = Strided { start: data.as_mut_ptr().wrapping_add(start).cast(), element_bytes: 8, strides: &strides };
            let input = Strided { start: other.as_mut_ptr().wrapping_add(other_start).cast(), element_bytes: 4, strides: &other_strides };
            // SAFETY: the layouts lie within their buffers, and `run` gets runs of these types.
            unsafe {
                map(&dims, output, &[output, input], &|out, [a, b, _], len| {
                    (0..len).for_each(|at| *out.cast::<u64>().add(at) = *a.cast::<u64>().add(at) + u64::from(*b.cast::<u32>().add(at)));
                });
            }
            prop_assert!(data == expected);
        }
    }
}
