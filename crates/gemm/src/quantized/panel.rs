//! The layout in which the kernels read a quantized weight.
//!
//! Codes, scales and zero points are each a matrix of 32-bit *words*, with a row for each output. A panel is two
//! vectors' worth of those rows, transposed, so that one load gives the same word of neighbouring outputs. Packing moves
//! whole words and nothing else, which is fast enough to do during a product.

use std::ops::Range;

use pelton_runtime::memory::{OutOfMemory, Scratch};
use pelton_runtime::pool;
use pelton_simd::{Register, Widen};

use super::{BLOCK_STEP, Decoding, Kernel, Mode, Target, Weight};
use crate::formats::float32_kernel;
use crate::{Matrix, TASK_WORK, spans};

/// The vectors in each row of a panel.
pub(super) const VECTORS: usize = 2;
pub(super) const WORD_BITS: usize = 32;

/// One of the matrices that make up a weight. Words travel as `f32`, whose bits no move changes.
#[derive(Clone, Copy)]
pub enum Part<'a> {
    /// The rows follow one another without gaps, and need not be aligned.
    Rows(&'a [u8]),
    /// What [`Kernel::pack`] has made of the rows.
    Packed(&'a [f32]),
}

/// The words of one panel. Each pointer is to where word 0 would be, even if only later words are present.
pub(crate) struct Panel<'a> {
    pub(super) weight: &'a Weight<'a>,
    pub(super) codes: *const f32,
    scales: *const f32,
    /// The zero points or the offsets.
    shifts: *const f32,
}

impl Weight<'_> {
    /// The codes, the scales and the shifts, each with the bytes in one of its rows.
    fn parts(&self) -> [Option<(Part<'_>, usize)>; 3] {
        let blocks = self.inputs.div_ceil(self.block);
        let shifts = match self.decoding {
            Decoding::ZeroPoints(part) => Some((part, (blocks * self.bits).div_ceil(8))),
            Decoding::Offsets(part) => Some((part, 4 * blocks)),
            Decoding::Centered | Decoding::Table(_) => None,
        };
        [Some((self.codes, blocks * self.block * self.bits / 8)), Some((self.scales, 4 * blocks)), shifts]
    }
}

impl Kernel {
    pub(super) fn panel_cols(&self) -> usize {
        VECTORS * self.lanes
    }

    /// Checks all that the loops rely on.
    pub(super) fn check(&self, weight: &Weight, mode: Mode) {
        assert!(matches!(weight.bits, 2 | 4 | 8) && weight.block.is_multiple_of(BLOCK_STEP));
        match weight.decoding {
            Decoding::Centered | Decoding::ZeroPoints(_) => {}
            Decoding::Offsets(_) => assert!(mode != Mode::Rounded),
            Decoding::Table(_) => assert!(mode != Mode::Rounded && weight.bits == 4),
        }
        for (part, row_bytes) in weight.parts().into_iter().flatten() {
            match part {
                Part::Rows(bytes) => assert_eq!(bytes.len(), weight.outputs * row_bytes),
                Part::Packed(words) => assert_eq!(words.len(), self.packed_len(weight.outputs, row_bytes)),
            }
        }
    }

    fn packed_len(&self, rows: usize, row_bytes: usize) -> usize {
        rows.next_multiple_of(self.panel_cols()) * row_bytes.div_ceil(4)
    }

    /// Packs one part of a weight of `rows` outputs, for many products to share.
    pub fn pack(&self, bytes: &[u8], rows: usize) -> Result<Scratch<f32>, OutOfMemory> {
        let row_bytes = bytes.len() / rows;
        let (mut packed, panel_len) = (Scratch::new(self.packed_len(rows, row_bytes))?, self.packed_len(1, row_bytes));
        pool::for_each_chunk(&mut packed, (TASK_WORK / 8).next_multiple_of(panel_len), |at, panels| {
            let sources = bytes.chunks(self.panel_cols() * row_bytes).skip(at / panel_len);
            for (panel, source) in panels.chunks_mut(panel_len).zip(sources) {
                self.transpose(source, row_bytes, 0..row_bytes.div_ceil(4), panel);
            }
        });
        Ok(packed)
    }

    /// Writes some words of each row as a column of `to`. Missing rows and bytes become zeros.
    fn transpose(&self, rows: &[u8], row_bytes: usize, words: Range<usize>, to: &mut [f32]) {
        let (count, width) = (rows.len() / row_bytes, self.panel_cols());
        if count < width {
            to.fill(0.0);
        }
        if let Ok(data) = bytemuck::try_cast_slice(rows)
            && row_bytes.is_multiple_of(4)
        {
            let source = Matrix::row_major(data, count, row_bytes / 4, row_bytes / 4);
            return float32_kernel(self.isa).pack(source.block(0..count, words).transposed(), to, width);
        }
        for (col, row) in rows.chunks(row_bytes).enumerate() {
            let (whole, rest) = row[4 * words.start..row_bytes.min(4 * words.end)].as_chunks::<4>();
            let last = std::array::from_fn(|byte| rest.get(byte).copied().unwrap_or(0));
            let column = to[col..].iter_mut().step_by(width);
            column.zip(whole.iter().chain([&last])).for_each(|(to, &word)| *to = f32::from_le_bytes(word));
        }
    }

    /// The room that [`Kernel::panel`] needs.
    pub(super) fn room_len(&self, weight: &Weight) -> usize {
        let unpacked = weight.parts().into_iter().flatten().filter(|(part, _)| matches!(part, Part::Rows(_)));
        unpacked.map(|(_, row_bytes)| self.packed_len(1, row_bytes)).sum()
    }

    /// The panel of these outputs, for at least these inputs. The parts that are not packed are packed into `room`.
    pub(super) fn panel<'a>(
        &self,
        weight: &'a Weight,
        outputs: Range<usize>,
        inputs: Range<usize>,
        mut room: &'a mut [f32],
    ) -> Panel<'a> {
        let words =
            |items: Range<usize>, bits: usize| items.start * bits / WORD_BITS..(items.end * bits).div_ceil(WORD_BITS);
        // The integer tiles read to the end of a block.
        let blocks = inputs.start / weight.block..inputs.end.div_ceil(weight.block);
        let end = if inputs.end == weight.inputs { blocks.end * weight.block } else { inputs.end };
        let shift_bits = if let Decoding::ZeroPoints(_) = weight.decoding { weight.bits } else { WORD_BITS };
        let wanted = [words(inputs.start..end, weight.bits), blocks.clone(), words(blocks, shift_bits)];
        let mut pointers = [std::ptr::null(); 3];
        for ((pointer, part), words) in pointers.iter_mut().zip(weight.parts()).zip(wanted) {
            *pointer = match part {
                None => continue,
                Some((Part::Packed(all), row_bytes)) => all[outputs.start * row_bytes.div_ceil(4)..].as_ptr(),
                Some((Part::Rows(bytes), row_bytes)) => {
                    let to = room.split_off_mut(..words.len() * self.panel_cols()).expect("`room_len` has counted it");
                    self.transpose(
                        &bytes[outputs.start * row_bytes..outputs.end * row_bytes],
                        row_bytes,
                        words.clone(),
                        to,
                    );
                    to.as_ptr().wrapping_sub(words.start * self.panel_cols())
                }
            };
        }
        let [codes, scales, shifts] = pointers;
        Panel { weight, codes, scales, shifts }
    }
}

/// Loads one word of each output of a panel.
///
/// # Safety
/// The panel has that word.
#[inline(always)]
pub(super) unsafe fn load<V: Widen>(words: *const f32, index: usize) -> [V; VECTORS] {
    let row = words.wrapping_add(index * VECTORS * V::LANES);
    // SAFETY: the caller vouches for the row.
    unsafe { [V::read_all(row), V::read_all(row.add(V::LANES))] }
}

/// The code at a position in each word, as an integer.
#[inline(always)]
pub(super) fn field<V: Widen, const BITS: usize>(word: V, position: usize) -> V {
    word.shift_right((position * BITS) as i32) & V::from_bits((1 << BITS) - 1)
}

/// What turns the codes of one block into numbers: `(code - zero) * scale + offset`.
pub(super) struct Block<V> {
    pub zeros: [V; VECTORS],
    pub scales: [V; VECTORS],
    pub offsets: [V; VECTORS],
}

impl Panel<'_> {
    /// # Safety
    /// The panel has that block, and its codes have `BITS` bits.
    #[inline(always)]
    pub(super) unsafe fn block<V: Widen, const BITS: usize>(&self, index: usize) -> Block<V> {
        let (mut zeros, mut offsets) = ([V::zero(); VECTORS], [V::zero(); VECTORS]);
        // SAFETY: the caller vouches for the block.
        unsafe {
            match self.weight.decoding {
                Decoding::Centered => zeros = [V::splat((1 << (BITS - 1)) as f32); VECTORS],
                Decoding::ZeroPoints(_) => {
                    for (zero, word) in zeros.iter_mut().zip(load::<V>(self.shifts, index * BITS / WORD_BITS)) {
                        *zero = field::<V, BITS>(word, index % (WORD_BITS / BITS)).to_floats();
                    }
                }
                Decoding::Offsets(_) => offsets = load(self.shifts, index),
                Decoding::Table(_) => {}
            }
            Block { zeros, scales: load(self.scales, index), offsets }
        }
    }
}

impl Target {
    /// Adds the bias to the sums of one row, and stores them.
    ///
    /// # Safety
    /// The target has that row, and nothing else uses it.
    #[inline(always)]
    pub(super) unsafe fn store<V: Widen>(self, row: usize, sums: [V; VECTORS]) {
        for (sum, cols) in sums.into_iter().zip(spans(0..self.cols, V::LANES)) {
            // SAFETY: the bias and the row both have these columns.
            unsafe {
                let bias = if self.bias.is_null() { V::zero() } else { V::read(self.bias.add(cols.start), cols.len()) };
                Register::write(sum + bias, self.start.add(row * self.stride + cols.start), cols.len());
            }
        }
    }
}
