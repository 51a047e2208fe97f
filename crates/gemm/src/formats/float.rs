//! float32 and float64, which serve for both factors and for the sums.

use pelton_simd::Isa;

use super::{Accumulator, Float, term};
use crate::arch::float_kernel;
use crate::kernel::arithmetic::Plain;

macro_rules! float {
    ($float:ty, $name:literal, $register:ident) => {
        term!($float, $name, Lhs = $float, Sum = $float, |a, b| a * b, {
            Isa::available().map(|isa| float_kernel!(isa, Plain<$register>)).collect()
        });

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

float!(f32, "float32", Floats);
float!(f64, "float64", Doubles);
