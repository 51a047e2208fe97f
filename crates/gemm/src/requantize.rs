//! Turns the int32 sums of a product into bytes, as a quantized model does after nearly every layer.

use pelton_simd::{ROUNDER, Shuffle, Widen, dispatch};

use crate::Patch;

/// Gives `round(sum * factor) + zero`, saturated, with a factor for each column.
#[derive(Clone, Copy)]
pub struct Requantizer<'a> {
    factors: &'a [f32],
    zero: i32,
    /// The least and the greatest level, less the zero point.
    steps: [f32; 2],
}

impl<'a> Requantizer<'a> {
    /// It takes only finite factors, and a zero point that is one of the levels from the least to the greatest.
    pub fn new(factors: &'a [f32], zero: f32, levels: [f32; 2]) -> Option<Self> {
        let is_level = zero.fract() == 0.0 && (levels[0]..=levels[1]).contains(&zero);
        let suits = is_level && factors.iter().fold(true, |all, factor| all & factor.is_finite());
        suits.then(|| Self { factors, zero: zero as i32, steps: levels.map(|level| level - zero) })
    }

    pub fn cols(&self) -> usize {
        self.factors.len()
    }

    /// The same from a later column on.
    #[must_use]
    pub fn skip(self, cols: usize) -> Self {
        Self { factors: &self.factors[cols..], ..self }
    }

    /// Writes the levels of the first `count` lanes, whose bits are the int32 sums from column `col` on.
    ///
    /// # Safety
    /// The processor runs `V`, those columns exist, and `count` bytes are writable.
    #[inline(always)]
    pub(crate) unsafe fn write<V: Widen>(&self, sums: V, [col, count]: [usize; 2], to: *mut u8) {
        // SAFETY: as the caller promises.
        unsafe {
            let from = self.factors.as_ptr().add(col);
            let scaled = sums.to_floats() * if count == V::LANES { V::read_all(from) } else { V::read(from, count) };
            let within = scaled.max(V::splat(self.steps[0])).min(V::splat(self.steps[1]));
            (within + V::splat(ROUNDER)).add_bits(V::from_bits(self.zero as u32)).write_u8(to, count);
        }
    }

    /// Writes a patch's levels into their places in the dense matrix at `out`.
    ///
    /// # Safety
    /// The patch's int32 sums are readable, and those places are writable, and nothing else uses them.
    pub unsafe fn run(&self, patch: &Patch, out: *mut u8) {
        let (own, cols, rows) = (self.skip(patch.cols.start), patch.cols.len(), patch.rows.len());
        let (first, stride, width) = (patch.start.cast::<f32>(), patch.stride, self.cols());
        assert!(cols <= own.cols());
        let out = out.wrapping_add(patch.rows.start * width + patch.cols.start);
        dispatch!(|V| {
            let (own, whole, rest) = (own, cols - cols % V::LANES, cols % V::LANES);
            for row in 0..rows {
                // SAFETY: the caller vouches for the row, and each of its columns has a factor.
                unsafe {
                    let (sums, out) = (first.add(row * stride), out.add(row * width));
                    for vector in 0..whole / V::LANES {
                        let col = vector * V::LANES;
                        own.write(V::read_all(sums.add(col)), [col, V::LANES], out.add(col));
                    }
                    if rest > 0 {
                        own.write(V::read(sums.add(whole), rest), [whole, rest], out.add(whole));
                    }
                }
            }
        });
    }
}
