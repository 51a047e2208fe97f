//! The kernels, compiled for each instruction set.
//!
//! Kernels that multiply floats need only the traits of `pelton_simd`, so every instruction set gets them from
//! `float_kernel!`. Kernels that use a dot-product instruction are in a file for their architecture.

mod portable;
#[cfg(target_arch = "x86_64")]
mod x86_64;

use crate::Kernel;
use crate::formats::{Group, Pair};

/// For each format that has several numbers in a lane, the kernels that this processor runs, the slowest first.
pub(crate) struct DotKernels {
    pub pairs: Vec<&'static Kernel<Pair>>,
    pub int8: Vec<&'static Kernel<Group<i8, 4>>>,
    pub int16: Vec<&'static Kernel<Group<i16, 2>>>,
    pub quantized: Vec<&'static crate::quantized::Kernel>,
}

pub(crate) fn dot_kernels() -> DotKernels {
    let kernels = portable::kernels();
    #[cfg(target_arch = "x86_64")]
    let kernels = x86_64::extended(kernels);
    kernels
}

/// `float_kernel!(isa, arithmetic)` is the kernel of an instruction set for some `Arithmetic`, in which `Floats` and
/// `Doubles` stand for that set's registers. Its tiles are as large as the number of registers allows.
macro_rules! float_kernel {
    ($file:ident [$($features:literal)?] $arithmetic:ty) => {{
        use pelton_simd::isa::$file::*;
        use $crate::kernel::{kernel, tiles};
        &const {
            kernel!(stringify!($file), ISA, [$($features)?], $arithmetic, match REGISTERS {
                32.. => tiles!(
                    1 => [8, 4, 2, 1] [12, 8, 4, 2, 1] [8, 4, 2, 1],
                    2 => [8, 4, 2, 1] [12, 8, 4, 2, 1] [8, 4, 2, 1],
                    3 => [8, 4, 2, 1] [8, 4, 2, 1] [8, 4, 2, 1],
                    4 => [6, 4, 3, 2, 1] [6, 4, 2, 1] [6, 4, 2, 1]),
                16.. => tiles!(
                    1 => [8, 4, 2, 1] [12, 4, 2, 1] [8, 4, 2, 1],
                    2 => [6, 4, 3, 2, 1] [6, 4, 2, 1] [6, 4, 2, 1]),
                _ => tiles!(1 => [4, 1] [] [4, 1], 2 => [4, 1] [] [4, 1]),
            })
        }
    }};
    ($isa:expr, $arithmetic:ty) => {
        pelton_simd::match_isa!($isa, $crate::arch::float_kernel, $arithmetic)
    };
}
pub(crate) use float_kernel;
