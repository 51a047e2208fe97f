//! float32 and float64, which serve for both factors and for the sums.

use pelton_simd::Isa;

use super::{Accumulator, Float, term};
use crate::Kernel;
use crate::arch::float_kernel;
use crate::kernel::arithmetic::Plain;

macro_rules! float {
    ($float:ty, $name:literal, $register:ident, $kernel_for:ident) => {
        pub(crate) fn $kernel_for(isa: Isa) -> &'static Kernel<$float> {
            float_kernel!(isa, Plain<$register>)
        }

        term!($float, $name, Lhs = $float, Sum = $float, |a, b| a * b, Isa::available().map($kernel_for).collect());

        impl Float for $float {}

        impl Accumulator for $float {
            #[inline]
            fn widened(self) -> f64 {
                self.into()
            }

            #[inline]
            fn rounded(value: f64) -> Self {
                value as Self
            }
        }
    };
}

float!(f32, "float32", Floats, float32_kernel);
float!(f64, "float64", Doubles, float64_kernel);
