//! bfloat16 weights, in two formats. Single numbers are multiplied in float32, on every processor. Pairs go to the
//! bfloat16 dot product of the processors that have one.

use half::bf16;
use pelton_runtime::memory::OutOfMemory;
use pelton_simd::{Isa, Widen};

use super::{Group, term};
use crate::arch::{dot_kernels, float_kernel};
use crate::kernel::arithmetic::{Narrow, Widening};
use crate::{Kernel, Matrix, PackedWeight, Term, WeightFormat};

impl WeightFormat for bf16 {
    const NAME: &str = "bfloat16";
    type Decoded = f32;

    #[inline(never)]
    fn direct(kernel: &'static Kernel<f32>) -> Option<&'static Kernel<Self>> {
        Some(float_kernel!(kernel.isa, Widening<Floats, bf16>))
    }
}

impl Narrow for bf16 {
    #[inline(always)]
    unsafe fn widen<V: Widen>(from: *const Self) -> V {
        // SAFETY: the caller vouches for a whole vector's elements.
        unsafe { V::read_u16(from.cast()) }.shift_left(16)
    }
}

/// Two bfloat16 neighbours along the summed index. As in the instruction, subnormal numbers count as zero.
pub type Pair = Group<bf16, 2>;

term!(
    Pair,
    "bfloat16 pairs",
    Lhs = Pair,
    Sum = f32,
    |a, b| a.get(1) * b.get(1) + a.get(0) * b.get(0),
    dot_kernels().pairs
);

impl Pair {
    /// Whether products of pairs are faster than those of the widened numbers on this processor.
    pub fn is_faster() -> bool {
        Self::kernel().isa != Isa::Portable
    }

    /// Packs a matrix, joining each two rows into one row of pairs. An odd last row is paired with zeros.
    pub fn pack(kernel: &'static Kernel<Self>, b: Matrix<bf16>) -> Result<PackedWeight, OutOfMemory> {
        Self::pack_with(kernel, b, |number| number)
    }

    /// The same for a float32 matrix, which is rounded to nearest.
    pub fn pack_rounded(kernel: &'static Kernel<Self>, b: Matrix<f32>) -> Result<PackedWeight, OutOfMemory> {
        Self::pack_with(kernel, b, bf16::from_f32)
    }

    fn pack_with<T: Copy + Sync>(
        kernel: &'static Kernel<Self>,
        b: Matrix<T>,
        convert: impl Fn(T) -> bf16 + Sync,
    ) -> Result<PackedWeight, OutOfMemory> {
        let number = |row: usize, col: usize| if row < b.rows { convert(b.get(row, col)) } else { bf16::ZERO };
        let pair = |row: usize, col: usize| Group([number(2 * row, col), number(2 * row + 1, col)]);
        PackedWeight::from_fn(kernel, [b.rows.div_ceil(2), b.cols], pair)
    }

    #[inline(always)]
    fn get(self, index: usize) -> f32 {
        let number = f32::from_bits(u32::from(self.0[index].to_bits()) << 16);
        if number.is_subnormal() { 0.0 } else { number }
    }
}
