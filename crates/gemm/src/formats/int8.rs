//! 8-bit integers: unsigned ones on the left, signed ones on the right, and 32-bit sums that wrap.
//!
//! Four bytes make one term. Some processors' kernel for that [saturates](crate::Kernel::saturates) on large weights,
//! and such weights are widened to 16 bits, two to a term. [`crate::integer`] chooses, and handles the other signs.

use std::num::Wrapping;

use super::{Accumulator, Group, term};
use crate::arch::dot_kernels;

term!(Group<i8, 4>, "int8", Lhs = Group<u8, 4>, Sum = Wrapping<i32>, |a, b| dot(a, b), dot_kernels().int8);
term!(Group<i16, 2>, "int8 in 16 bits", Lhs = Group<u16, 2>, Sum = Wrapping<i32>, |a, b| dot(a, b), dot_kernels().int16);

#[inline(always)]
fn dot<A: Copy + Into<i32>, B: Copy + Into<i32>, const N: usize>(a: Group<A, N>, b: Group<B, N>) -> Wrapping<i32> {
    (0..N).map(|at| Wrapping(a.0[at].into() * b.0[at].into())).sum()
}

impl Accumulator for Wrapping<i32> {
    #[inline]
    fn widened(self) -> f64 {
        self.0.into()
    }

    #[inline]
    fn rounded(value: f64) -> Self {
        Self(value as i64 as i32)
    }
}
