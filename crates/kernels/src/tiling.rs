//! Cuts the index space of several strided operands into tiles of rows and columns.

use std::mem::MaybeUninit;
use std::ops::Range;

use smallvec::SmallVec;

use crate::strided::Strided;
use pelton_gemm::{Matrix, Term};
use pelton_simd::vectorized;

/// The most rows of a tile that reads an operand across its memory order.
const TRANSPOSED_ROWS: usize = 32;

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    /// The elements of a tile, at least `TRANSPOSED_ROWS`.
    pub elements: usize,
    /// A tile spans several rows if they are no longer than this.
    pub short_row: usize,
    /// Whether tiles may follow a transposed operand. If not, they cover consecutive positions, in order.
    pub may_transpose: bool,
}

#[derive(Clone, Copy)]
struct Axis<const OPERANDS: usize> {
    len: usize,
    /// In bytes.
    strides: [isize; OPERANDS],
}

pub(crate) struct Tiling<const OPERANDS: usize> {
    outer: SmallVec<[Axis<OPERANDS>; 2]>,
    rows: Axis<OPERANDS>,
    columns: Axis<OPERANDS>,
    tile_rows: usize,
    tile_columns: usize,
    starts: [*mut u8; OPERANDS],
    element_bytes: [usize; OPERANDS],
}

// SAFETY: it only computes addresses; whoever uses them answers for that.
unsafe impl<const OPERANDS: usize> Sync for Tiling<OPERANDS> {}

impl<const OPERANDS: usize> Tiling<OPERANDS> {
    /// `order` has the axes from the outermost to the innermost. None of them is empty.
    #[inline]
    pub fn new(dims: &[usize], order: &[usize], operands: &[Strided<'_>], limits: Limits) -> Self {
        assert!(operands.len() <= OPERANDS);
        let unit = Axis { len: 1, strides: [0; OPERANDS] };
        let element_bytes =
            std::array::from_fn(|operand| operands.get(operand).map_or(0, |operand| operand.element_bytes));
        let mut outer = merged_axes::<OPERANDS>(dims, order, operands);
        let columns = outer.pop().unwrap_or(unit);
        let bytes = |operand: usize| element_bytes[operand] as isize;
        let transposed = (0..operands.len())
            .filter(|&operand| limits.may_transpose && columns.strides[operand].abs() > bytes(operand))
            .find_map(|operand| outer.iter().position(|axis| axis.strides[operand] == bytes(operand) && axis.len >= 4));
        let rows = transposed.map(|axis| outer.remove(axis)).or_else(|| outer.pop()).unwrap_or(unit);
        let least_rows = if transposed.is_some() { rows.len.min(TRANSPOSED_ROWS) } else { 1 };
        let tile_columns = columns.len.min(limits.elements / least_rows);
        let spans_rows = transposed.is_some() || columns.len <= limits.short_row;
        let tile_rows = if spans_rows { rows.len.min(limits.elements / tile_columns) } else { 1 };
        let starts =
            std::array::from_fn(|operand| operands.get(operand).map_or(std::ptr::null_mut(), |operand| operand.start));
        Self { outer, rows, columns, tile_rows, tile_columns, starts, element_bytes }
    }

    pub fn tiles(&self) -> usize {
        let per_plane = self.rows.len.div_ceil(self.tile_rows) * self.columns.len.div_ceil(self.tile_columns);
        self.outer.iter().fold(per_plane, |count, axis| count * axis.len)
    }

    /// The elements of the largest tile.
    pub fn tile_len(&self) -> usize {
        self.tile_rows * self.tile_columns
    }

    /// Whether each tile of the operand is one run in memory.
    pub fn is_contiguous(&self, operand: usize) -> bool {
        let (bytes, Self { rows, columns, .. }) = (self.element_bytes[operand] as isize, self);
        (columns.len == 1 || columns.strides[operand] == bytes)
            && (self.tile_rows == 1
                || (self.tile_columns == columns.len && rows.strides[operand] == bytes * columns.len as isize))
    }

    #[inline(always)]
    pub fn for_each(&self, tiles: Range<usize>, mut visit: impl FnMut(&Tile<'_, OPERANDS>)) {
        let (across, down) = (self.columns.len.div_ceil(self.tile_columns), self.rows.len.div_ceil(self.tile_rows));
        let mut column = tiles.start % across * self.tile_columns;
        let mut row = tiles.start / across % down * self.tile_rows;
        let mut plane = tiles.start / across / down;
        let mut corners = self.plane_corners(plane);
        for _ in tiles {
            if row >= self.rows.len {
                (row, plane) = (0, plane + 1);
                corners = self.plane_corners(plane);
            }
            let shape = [self.tile_rows.min(self.rows.len - row), self.tile_columns.min(self.columns.len - column)];
            visit(&Tile { tiling: self, plane_corners: &corners, row, column, shape });
            column += self.tile_columns;
            if column >= self.columns.len {
                (column, row) = (0, row + self.tile_rows);
            }
        }
    }

    fn plane_corners(&self, mut plane: usize) -> [*mut u8; OPERANDS] {
        let mut corners = self.starts;
        for axis in self.outer.iter().rev() {
            let index = (plane % axis.len) as isize;
            plane /= axis.len;
            corners = std::array::from_fn(|operand| corners[operand].wrapping_offset(index * axis.strides[operand]));
        }
        corners
    }
}

/// The axes in order, with neighbours merged wherever all operands allow it.
fn merged_axes<const OPERANDS: usize>(
    dims: &[usize],
    order: &[usize],
    operands: &[Strided<'_>],
) -> SmallVec<[Axis<OPERANDS>; 2]> {
    let mut merged = SmallVec::<[Axis<OPERANDS>; 2]>::new();
    for &axis in order.iter().filter(|&&axis| dims[axis] > 1) {
        let stride = |operand: &Strided<'_>| operand.strides[axis] * operand.element_bytes as isize;
        let inner =
            Axis { len: dims[axis], strides: std::array::from_fn(|operand| operands.get(operand).map_or(0, stride)) };
        match merged.last_mut() {
            Some(outer)
                if (0..operands.len()).all(|at| outer.strides[at] == inner.strides[at] * inner.len as isize) =>
            {
                *outer = Axis { len: outer.len * inner.len, ..inner };
            }
            _ => merged.push(inner),
        }
    }
    merged
}

pub(crate) struct Tile<'a, const OPERANDS: usize> {
    tiling: &'a Tiling<OPERANDS>,
    plane_corners: &'a [*mut u8; OPERANDS],
    row: usize,
    column: usize,
    /// Rows and columns.
    pub shape: [usize; 2],
}

/// Which tile a stage holds, so that a broadcast operand is staged once.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Staged(usize, [usize; 2]);

impl<const OPERANDS: usize> Tile<'_, OPERANDS> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.shape[0] * self.shape[1]
    }

    /// Where the tile lies in an operand's own memory.
    #[inline(always)]
    pub fn home(&self, operand: usize) -> Patch {
        let strides = [self.tiling.rows.strides[operand], self.tiling.columns.strides[operand]];
        let offset = self.row as isize * strides[0] + self.column as isize * strides[1];
        (self.plane_corners[operand].wrapping_offset(offset), strides)
    }

    /// Copies the tile into one run, unless that holds it already.
    ///
    /// # Safety
    /// The operand must be readable, and the stage writable for the tile's length and apart from it.
    #[inline(always)]
    pub unsafe fn gather(&self, operand: usize, stage: *mut u8, staged: &mut Staged) {
        let home = self.home(operand);
        let wanted = Staged(home.0.addr(), self.shape);
        if std::mem::replace(staged, wanted) != wanted {
            // SAFETY: as the caller promises.
            unsafe { copy_tile(self.tiling.element_bytes[operand], self.shape, home, self.run_at(operand, stage)) };
        }
    }

    /// Copies one run into the tile.
    ///
    /// # Safety
    /// The operand must be writable, and the stage readable for the tile's length and apart from it.
    #[inline(always)]
    pub unsafe fn scatter(&self, operand: usize, stage: *mut u8) {
        // SAFETY: as the caller promises.
        unsafe {
            copy_tile(self.tiling.element_bytes[operand], self.shape, self.run_at(operand, stage), self.home(operand))
        };
    }

    /// Copies the tile from one operand to another of the same element size.
    ///
    /// # Safety
    /// The first operand must be readable, and the second writable and apart from it.
    #[inline(always)]
    pub unsafe fn copy(&self, from: usize, to: usize) {
        // SAFETY: as the caller promises.
        unsafe { copy_tile(self.tiling.element_bytes[to], self.shape, self.home(from), self.home(to)) };
    }

    #[inline(always)]
    fn run_at(&self, operand: usize, start: *mut u8) -> Patch {
        (start, [self.shape[1], 1].map(|elements| (elements * self.tiling.element_bytes[operand]) as isize))
    }
}

/// Writes `len` copies of an element.
///
/// # Safety
/// Both pointers must be aligned and valid, and apart.
pub(crate) unsafe fn repeat(element_bytes: usize, element: *const u8, to: *mut u8, len: usize) {
    // SAFETY: as the caller promises.
    unsafe { copy_tile(element_bytes, [1, len], (element.cast_mut(), [0, 0]), (to, [0, element_bytes as isize])) }
}

/// A corner, and the strides of rows and of columns in bytes.
pub(crate) type Patch = (*mut u8, [isize; 2]);

unsafe fn copy_tile(element_bytes: usize, shape: [usize; 2], from: Patch, to: Patch) {
    // SAFETY: the caller promises two valid tiles that do not overlap.
    unsafe {
        match element_bytes {
            1 => copy_tile_of::<u8>(shape, from, to),
            2 => copy_tile_of::<u16>(shape, from, to),
            4 => {
                let done = transpose_vectors(shape, from, to);
                let rest = |(corner, strides): Patch| (corner.wrapping_offset(done as isize * strides[1]), strides);
                vectorized(
                    #[inline(always)]
                    || copy_tile_of::<u32>([shape[0], shape[1] - done], rest(from), rest(to)),
                );
            }
            _ => copy_tile_of::<u64>(shape, from, to),
        }
    }
}

/// If a tile of 4-byte elements is read across its rows, copies the columns that fill whole vectors, and counts them.
#[inline(always)]
unsafe fn transpose_vectors([rows, columns]: [usize; 2], (from, reads): Patch, (to, writes): Patch) -> usize {
    if rows < 4 || reads[0] != 4 || reads[1] <= 4 || writes[0] <= 0 || writes[1] != 4 {
        return 0;
    }
    let kernel = f32::kernel();
    let (cols, col_stride) = (columns - columns % kernel.lanes, reads[1] as usize / 4);
    if cols > 0 {
        // SAFETY: as for `copy_tile`. Packing only moves bits, and whole vectors get no padding.
        unsafe {
            let data = std::slice::from_raw_parts(from.cast(), rows + (cols - 1) * col_stride);
            (kernel.pack)(Matrix { data, rows, cols, row_stride: 1, col_stride }, to.cast(), writes[0] as usize / 4);
        }
    }
    cols
}

#[inline(always)]
unsafe fn copy_tile_of<T: Copy>([rows, columns]: [usize; 2], (from, reads): Patch, (to, writes): Patch) {
    const FEW_COLUMNS: usize = 4;
    let adjacent = size_of::<T>() as isize;
    // An inner loop over an image's few channels would spend its time on starting and ending.
    let is_turned = columns <= FEW_COLUMNS && rows > columns && reads[1] != adjacent;
    let turned = |[first, second]: [isize; 2]| if is_turned { [second, first] } else { [first, second] };
    let ([rows, columns], reads, writes) =
        (if is_turned { [columns, rows] } else { [rows, columns] }, turned(reads), turned(writes));
    for row in (0..rows as isize).take_while(|_| columns > 0) {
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
