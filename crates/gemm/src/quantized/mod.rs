//! Products with a weight that is quantized in blocks: `y = x Wᵀ`, where each row of `W` is codes of 2, 4 or 8 bits, with
//! a scale for each block of them. The weight is never expanded as a whole.
//!
//! | rows of `x` | method | where |
//! |---|---|---|
//! | any, if the caller allows rounding | `x` is rounded to 8 bits by blocks, and integer tiles multiply it by the codes | `integers` |
//! | up to 8 | tiles decode the codes in registers | `floats` |
//! | more, and all products `x W` | pieces of `W` are decoded into cache, and the float32 kernel multiplies those | `floats` |

mod floats;
pub(crate) mod integers;
mod panel;

use std::ops::Range;

use pelton_runtime::memory::{OutOfMemory, Scratch};
use pelton_runtime::{DisjointSlice, pool};

pub use self::integers::Kernel;
use self::integers::RoundedRows;
pub(crate) use self::panel::Panel;
pub use self::panel::Part;
use crate::{Epilogue, Matrix, Patch, Start, TASK_WORK, multiply_serial, spans};

/// The kernels take only blocks that are a multiple of this many codes, so that each block fills whole words.
pub const BLOCK_STEP: usize = 16;
/// Up to so many rows, decoding the codes again in each tile costs less than decoding them once into memory.
const MOST_FUSED_ROWS: usize = 8;
/// The rows of `x` that pass over a panel while both stay in cache.
const TILE_TASK_ROWS: usize = 96;
/// Reading a weight from memory takes about as long as multiplying it by so many rows.
const READING_ROWS: usize = 4;
/// The terms and the columns of a decoded piece, and the most rows that share the work of decoding it.
const PIECE: [usize; 2] = [256, 64];
const PIECE_ROWS: usize = 512;

/// How a code becomes a number.
#[derive(Clone, Copy)]
pub enum Decoding<'a> {
    /// `(code - 2^(bits - 1)) * scale`
    Centered,
    /// `(code - zero point) * scale`. Each block has a zero point, and they are stored as the codes are.
    ZeroPoints(Part<'a>),
    /// `code * scale + offset`, with an `f32` offset for each block.
    Offsets(Part<'a>),
    /// `table[code] * scale`, for codes of four bits.
    Table(&'a [f32; 16]),
}

/// A matrix of `outputs` rows and `inputs` columns. The last block of a row may be padded.
#[derive(Clone, Copy)]
pub struct Weight<'a> {
    pub outputs: usize,
    pub inputs: usize,
    pub bits: usize,
    pub block: usize,
    /// The codes lie end to end, from the lowest bit of each byte up.
    pub codes: Part<'a>,
    /// An `f32` for each block.
    pub scales: Part<'a>,
    pub decoding: Decoding<'a>,
}

/// What a product does with its weight and its left factor.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// `x Wᵀ`
    Exact,
    /// `x Wᵀ`, after each block of `x` has been rounded to 255 levels between minus and plus its largest magnitude.
    /// The weight must be centered, or have zero points.
    Rounded,
    /// `x W`
    Transposed,
}

/// Some rows of the result, in the columns of one panel.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    start: *mut f32,
    stride: usize,
    cols: usize,
    /// It is null if there is no bias.
    bias: *const f32,
}

impl Kernel {
    /// Writes the product, plus the bias, in row-major order.
    ///
    /// # Panics
    /// If the shapes disagree, the rows of `x` have gaps, or the kernels do not have the weight's bits or block.
    pub fn multiply(
        &self,
        mode: Mode,
        x: Matrix<f32>,
        weight: &Weight,
        bias: Option<&[f32]>,
        epilogue: Option<Epilogue>,
        out: &mut [f32],
    ) -> Result<(), OutOfMemory> {
        let (m, [k, n]) = (x.rows, [weight.inputs, weight.outputs]);
        let [k, n] = if mode == Mode::Transposed { [n, k] } else { [k, n] };
        assert!(k > 0 && x.cols == k && x.col_stride == 1 && Some(out.len()) == m.checked_mul(n));
        assert!(bias.is_none_or(|bias| bias.len() == n));
        x.assert_in_bounds();
        if out.is_empty() {
            return Ok(());
        }
        self.check(weight, mode);
        let product = Product { kernel: self, weight, bias, epilogue, out: DisjointSlice::new(out), shape: [m, k, n] };
        if mode == Mode::Rounded {
            let x = RoundedRows::new(self, x, weight)?;
            // SAFETY: `check` has passed the weight, and the rows were rounded for it and for this kernel.
            product.by_tiles(|panel, rows, target| unsafe { self.multiply_panel(&x, rows, panel, target) })
        } else if mode == Mode::Exact && m <= MOST_FUSED_ROWS {
            let padded = (!k.is_multiple_of(BLOCK_STEP)).then(|| padded_rows(x)).transpose()?;
            let x = padded.as_ref().map_or(x, |data| Matrix::row_major(data, m, data.len() / m, data.len() / m));
            // SAFETY: `check` has passed the weight, and the rows consist of whole steps.
            product.by_tiles(|panel, rows, target| unsafe {
                floats::multiply_panel(self.isa, x.block(rows, 0..x.cols), panel, target)
            })
        } else {
            product.by_pieces(x, mode == Mode::Transposed)
        }
    }
}

/// Copies the rows, and fills each with zeros up to a whole number of steps.
fn padded_rows(x: Matrix<f32>) -> Result<Scratch<f32>, OutOfMemory> {
    let len = x.cols.next_multiple_of(BLOCK_STEP);
    let mut padded = Scratch::zeroed(x.rows * len)?;
    for (row, to) in padded.chunks_mut(len).enumerate() {
        to[..x.cols].copy_from_slice(&x.data[row * x.row_stride..][..x.cols]);
    }
    Ok(padded)
}

struct Product<'a> {
    kernel: &'a Kernel,
    weight: &'a Weight<'a>,
    bias: Option<&'a [f32]>,
    epilogue: Option<Epilogue<'a>>,
    out: DisjointSlice<'a, f32>,
    /// The rows, the terms and the columns.
    shape: [usize; 3],
}

impl Product<'_> {
    fn at(&self, row: usize, col: usize) -> *mut f32 {
        self.out.as_ptr().wrapping_add(row * self.shape[2] + col)
    }

    /// Shares blocks of the result among threads, and lends each a room of `room_len` numbers. The blocks do not depend
    /// on the number of threads, so neither does any bit of the result.
    fn for_each_block(
        &self,
        [most_rows, block_cols]: [usize; 2],
        room_len: usize,
        work: impl Fn(Range<usize>, Range<usize>, &mut [f32]) + Sync,
    ) -> Result<(), OutOfMemory> {
        let [m, k, n] = self.shape;
        let (block_rows, across) = (m.div_ceil(m.div_ceil(most_rows)).next_multiple_of(12), n.div_ceil(block_cols));
        let grain = TASK_WORK / ((block_rows.min(m) + READING_ROWS) * k * block_cols);
        let make_room = || Scratch::new(room_len);
        pool::for_each_range_in(m.div_ceil(block_rows) * across, grain, make_room, |blocks, room| {
            for (row, col) in blocks.map(|block| (block / across * block_rows, block % across * block_cols)) {
                let (rows, cols) = (row..m.min(row + block_rows), col..n.min(col + block_cols));
                work(rows.clone(), cols.clone(), room);
                if let Some(epilogue) = self.epilogue {
                    epilogue(Patch { rows, cols, start: self.at(row, col).cast(), stride: n });
                }
            }
        })
    }

    /// `tiles` computes some rows against one panel, over all terms.
    fn by_tiles(&self, tiles: impl Fn(&Panel, Range<usize>, Target) + Sync) -> Result<(), OutOfMemory> {
        let (Self { kernel, weight, .. }, [_, k, n]) = (self, self.shape);
        self.for_each_block([TILE_TASK_ROWS, PIECE[1]], kernel.room_len(weight), |rows, block, room| {
            for cols in spans(block, kernel.panel_cols()) {
                let bias = self.bias.map_or(std::ptr::null(), |bias| bias[cols.clone()].as_ptr());
                let target = Target { start: self.at(rows.start, cols.start), stride: n, cols: cols.len(), bias };
                tiles(&kernel.panel(weight, cols, 0..k, room), rows.clone(), target);
            }
        })
    }

    /// Decodes a piece of the weight at a time, and adds its product to the result.
    fn by_pieces(&self, x: Matrix<f32>, is_transposed: bool) -> Result<(), OutOfMemory> {
        let (Self { kernel, weight, .. }, [_, k, n]) = (self, self.shape);
        // The padding keeps the rows of a piece from falling into a few sets of the cache.
        let [piece_inputs, piece_outputs] = if is_transposed { [PIECE[1], PIECE[0]] } else { PIECE };
        let (stride, packing_len) = (piece_outputs + BLOCK_STEP, kernel.room_len(weight));
        let sums_len = PIECE_ROWS.min(x.rows).next_multiple_of(12) * PIECE[1];
        let room_len = piece_inputs * stride + sums_len + packing_len;
        self.for_each_block([PIECE_ROWS, PIECE[1]], room_len, |rows, cols, room| {
            let (piece, room) = room.split_at_mut(piece_inputs * stride);
            let (sums, room) = room.split_at_mut(sums_len);
            for terms in spans(0..k, PIECE[0]) {
                let [inputs, outputs] = if is_transposed { [&cols, &terms] } else { [&terms, &cols] };
                for own in spans(outputs.clone(), kernel.panel_cols()) {
                    let to = piece[own.start - outputs.start..].as_mut_ptr();
                    let panel = kernel.panel(weight, own, inputs.clone(), room);
                    // SAFETY: the panel has these inputs, and the piece has room for whole steps and whole panels.
                    unsafe { floats::decode(kernel.isa, &panel, inputs.clone(), to, stride) };
                }
                let decoded = Matrix::row_major(piece, inputs.len(), outputs.len(), stride);
                let start = match self.bias {
                    _ if terms.start > 0 => Start::Output,
                    Some(bias) => Start::Bias(&bias[cols.clone()]),
                    None => Start::Zero,
                };
                let b = if is_transposed { decoded.transposed() } else { decoded };
                multiply_serial(x.block(rows.clone(), terms), b, start, sums, PIECE[1]);
            }
            for (row, sums) in rows.zip(sums.chunks(PIECE[1])) {
                // SAFETY: no other task has this block of the result.
                unsafe { self.out.slice(row * n + cols.start..row * n + cols.end) }
                    .copy_from_slice(&sums[..cols.len()]);
            }
        })
    }
}
