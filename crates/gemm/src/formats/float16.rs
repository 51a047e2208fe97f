//! float16 weights, which stay two bytes each and are multiplied in float32.

use half::f16;
use pelton_simd::Widen;

use crate::arch::float_kernel;
use crate::kernel::arithmetic::{Narrow, Widening};
use crate::{Kernel, WeightFormat};

impl WeightFormat for f16 {
    const NAME: &str = "float16";
    type Decoded = f32;

    #[inline(never)]
    fn direct(kernel: &'static Kernel<f32>) -> Option<&'static Kernel<Self>> {
        Some(float_kernel!(kernel.isa, Widening<Floats, f16>))
    }
}

impl Narrow for f16 {
    #[inline(always)]
    unsafe fn widen<V: Widen>(from: *const Self) -> V {
        // SAFETY: the caller vouches for a whole vector's elements.
        unsafe { V::read_f16(from.cast()) }
    }
}
