//! The kernels that use the dot-product instructions of x86-64.

use std::arch::is_x86_feature_detected as has;
use std::arch::x86_64::*;
use std::mem::transmute;

use pelton_simd::isa::{avx2, avx512};
use pelton_simd::{Ints, Isa};

use super::DotKernels;
use crate::Kernel;
use crate::formats::{Group, Pair};
use crate::kernel::arithmetic::Arithmetic;
use crate::kernel::{kernel, tiles};

/// Adds the kernels that this processor has the instructions for.
pub(super) fn extended(mut kernels: DotKernels) -> DotKernels {
    let (has_256, has_512) = (Isa::Avx2.is_available(), Isa::Avx512.is_available());
    kernels.int8.extend(has_256.then_some(&MADDUBS_256));
    kernels.int8.extend(has_512.then_some(&MADDUBS_512));
    kernels.int8.extend((has_256 && has!("avxvnni")).then_some(&VNNI_256));
    kernels.int8.extend((has_512 && has!("avx512vnni")).then_some(&VNNI_512));
    kernels.int16.extend(has_256.then_some(&MADD_256));
    kernels.int16.extend(has_512.then_some(&MADD_512));
    if has_512 && has!("avx512bf16") {
        // Only AMD has SSE4a. Intel's processors take at least as long for the instruction as for two multiply-adds,
        // so there the kernel ranks last, and bfloat16 is widened instead.
        kernels.pairs.insert(if has!("sse4a") { kernels.pairs.len() } else { 0 }, &BF16_512);
    }
    kernels
}

/// Defines an [`Arithmetic`] for a format and a register, given the intrinsics that add one term to the sums.
macro_rules! dot {
    ($name:ident: $rhs:ty, $register:ty, |$sums:ident, $a:ident, $b:ident| $dot:expr) => {
        struct $name;

        #[allow(clippy::missing_transmute_annotations)]
        impl Arithmetic for $name {
            type Rhs = $rhs;
            type Register = $register;

            #[inline(always)]
            unsafe fn mul_add(a: $register, b: $register, sums: $register) -> $register {
                // SAFETY: the caller vouches for the instructions, and the casts only rename the registers' bits.
                unsafe {
                    let ($sums, $a, $b) = (transmute(sums), transmute(a), transmute(b));
                    transmute($dot)
                }
            }
        }
    };
}

dot!(Bf16x512: Pair, avx512::Floats, |sums, a, b| _mm512_dpbf16_ps(sums, a, b));
static BF16_512: Kernel<Pair> = kernel!(
    "avx512bf16",
    Isa::Avx512,
    ["avx512f,avx512bf16"],
    Bf16x512,
    tiles!(
    1 => [8, 4, 1] [12, 4, 1] [], 2 => [8, 4, 1] [12, 4, 1] [],
    3 => [8, 4, 1] [8, 4, 1] [], 4 => [6, 4, 2, 1] [6, 4, 1] [])
);

dot!(Vnni512: Group<i8, 4>, Ints<avx512::Floats>, |sums, a, b| _mm512_dpbusd_epi32(sums, a, b));
static VNNI_512: Kernel<Group<i8, 4>> = kernel!(
    "avx512vnni",
    Isa::Avx512,
    ["avx512f,avx512vnni"],
    Vnni512,
    tiles!(
    1 => [8, 4, 1] [] [], 2 => [8, 4, 1] [] [], 3 => [8, 4, 1] [] [], 4 => [6, 4, 2, 1] [] [])
);

dot!(Vnni256: Group<i8, 4>, Ints<avx2::Floats>, |sums, a, b| _mm256_dpbusd_avx_epi32(sums, a, b));
static VNNI_256: Kernel<Group<i8, 4>> =
    kernel!("avxvnni", Isa::Avx2, ["avx2,avxvnni"], Vnni256, tiles!(1 => [8, 4, 1] [] [], 2 => [6, 4, 1] [] []));

// Without VNNI, `maddubs` adds each two products in 16 bits, and saturates.
dot!(Maddubs512: Group<i8, 4>, Ints<avx512::Floats>, |sums, a, b|
    _mm512_add_epi32(sums, _mm512_madd_epi16(_mm512_maddubs_epi16(a, b), _mm512_set1_epi16(1))));
static MADDUBS_512: Kernel<Group<i8, 4>> = Kernel {
    saturates: true,
    ..kernel!(
        "avx512",
        Isa::Avx512,
        ["avx512f,avx512bw"],
        Maddubs512,
        tiles!(1 => [8, 4, 1] [] [], 2 => [8, 4, 1] [] [])
    )
};

dot!(Maddubs256: Group<i8, 4>, Ints<avx2::Floats>, |sums, a, b|
    _mm256_add_epi32(sums, _mm256_madd_epi16(_mm256_maddubs_epi16(a, b), _mm256_set1_epi16(1))));
static MADDUBS_256: Kernel<Group<i8, 4>> = Kernel {
    saturates: true,
    ..kernel!("avx2", Isa::Avx2, ["avx2"], Maddubs256, tiles!(1 => [4, 1] [] [], 2 => [4, 1] [] []))
};

dot!(Madd512: Group<i16, 2>, Ints<avx512::Floats>, |sums, a, b| _mm512_add_epi32(sums, _mm512_madd_epi16(a, b)));
static MADD_512: Kernel<Group<i16, 2>> =
    kernel!("avx512", Isa::Avx512, ["avx512f,avx512bw"], Madd512, tiles!(1 => [8, 4, 1] [] [], 2 => [8, 4, 1] [] []));

dot!(Madd256: Group<i16, 2>, Ints<avx2::Floats>, |sums, a, b| _mm256_add_epi32(sums, _mm256_madd_epi16(a, b)));
static MADD_256: Kernel<Group<i16, 2>> =
    kernel!("avx2", Isa::Avx2, ["avx2"], Madd256, tiles!(1 => [4, 1] [] [], 2 => [6, 4, 1] [] []));
