//! The kernels that use the dot-product instructions of x86-64.

use std::arch::is_x86_feature_detected as has;
use std::arch::x86_64::*;
use std::mem::transmute;

use pelton_simd::isa::{avx2, avx512};
use pelton_simd::{Ints, Isa};

use super::DotKernels;
use crate::formats::{Group, Pair};
use crate::kernel::arithmetic::Arithmetic;
use crate::kernel::{kernel, tiles};
use crate::quantized;
use crate::quantized::integers::{ByteDot, quantized_kernel};
use crate::{Kernel, Requantizer};

/// Adds the kernels that this processor has the instructions for.
pub(super) fn extended(mut kernels: DotKernels) -> DotKernels {
    let (has_256, has_512) = (Isa::Avx2.is_available(), Isa::Avx512.is_available());
    kernels.int8.extend(has_256.then_some(&MADDUBS_256));
    kernels.int8.extend(has_512.then_some(&MADDUBS_512));
    kernels.int8.extend((has_256 && has!("avxvnni")).then_some(&VNNI_256));
    kernels.int8.extend((has_512 && has!("avx512vnni")).then_some(&VNNI_512));
    kernels.int16.extend(has_256.then_some(&MADD_256));
    kernels.int16.extend(has_512.then_some(&MADD_512));
    kernels.quantized.extend(has_256.then_some(&QUANTIZED_256));
    kernels.quantized.extend((has_256 && has!("avxvnni")).then_some(&QUANTIZED_VNNI_256));
    kernels.quantized.extend(has_512.then_some(&QUANTIZED_512));
    kernels.quantized.extend((has_512 && has!("avx512vnni")).then_some(&QUANTIZED_VNNI_512));
    if has_512 && has!("avx512bf16") {
        // Only AMD has SSE4a. Intel's processors take at least as long for the instruction as for two multiply-adds,
        // so there the kernel ranks last, and bfloat16 is widened instead.
        kernels.pairs.insert(if has!("sse4a") { kernels.pairs.len() } else { 0 }, &BF16_512);
    }
    kernels
}

/// Defines an [`Arithmetic`] for a format and a register, given the intrinsics that add one term to the sums.
macro_rules! dot {
    ($name:ident: $rhs:ty, Ints<$floats:ty>, |$sums:ident, $a:ident, $b:ident| $dot:expr) => {
        dot!($name: $rhs, pelton_simd::Ints<$floats>, |$sums, $a, $b| $dot,
            const REQUANTIZES: bool = true;

            #[inline(always)]
            unsafe fn requantize(requantizer: &Requantizer, sums: Ints<$floats>, cols: [usize; 2], to: *mut u8) {
                // SAFETY: the caller makes the same promise, and the cast only renames the register's bits.
                unsafe { requantizer.write::<$floats>(transmute(sums), cols, to) }
            }
        );
    };
    ($name:ident: $rhs:ty, $register:ty, |$sums:ident, $a:ident, $b:ident| $dot:expr $(, $($more:item)+)?) => {
        struct $name;

        #[allow(clippy::missing_transmute_annotations)]
        impl Arithmetic for $name {
            type Rhs = $rhs;
            type Register = $register;
            $($($more)+)?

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
    3 => [8, 4, 1] [8, 4, 1] [], 4 => [6, 5, 4, 3, 2, 1] [6, 4, 1] [])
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

/// Defines a [`ByteDot`], given the intrinsics that add a plane of codes to the sums, and those that end a run.
macro_rules! byte_dot {
    ($name:ident: $vector:ty $(, $constant:ident: $type:ty = $value:literal)?,
     |$sums:ident, $codes:ident, $bytes:ident| $add:expr $(, total: $total:expr)?) => {
        struct $name;

        #[allow(clippy::missing_transmute_annotations)]
        impl ByteDot for $name {
            type Vector = $vector;
            $(const $constant: $type = $value;)?

            #[inline(always)]
            unsafe fn add(sums: $vector, codes: $vector, bytes: $vector) -> $vector {
                // SAFETY: the caller vouches for the instructions, and the casts only rename the registers' bits.
                unsafe {
                    let ($sums, $codes, $bytes) = (transmute(sums), transmute(codes), transmute(bytes));
                    transmute($add)
                }
            }

            $(#[inline(always)]
            unsafe fn total(sums: $vector) -> $vector {
                // SAFETY: as above.
                unsafe {
                    let $sums = transmute(sums);
                    transmute($total)
                }
            })?
        }
    };
}

byte_dot!(Bytes512: avx512::Floats, |sums, codes, bytes| _mm512_dpbusd_epi32(sums, codes, bytes));
static QUANTIZED_VNNI_512: quantized::Kernel =
    quantized_kernel!("avx512vnni", Isa::Avx512, ["avx512f,avx512dq,avx512vnni"], 6, Bytes512, Bytes512);

byte_dot!(Bytes256: avx2::Floats, |sums, codes, bytes| _mm256_dpbusd_avx_epi32(sums, codes, bytes));
static QUANTIZED_VNNI_256: quantized::Kernel =
    quantized_kernel!("avxvnni", Isa::Avx2, ["avx2,fma,avxvnni"], 4, Bytes256, Bytes256);

// Without VNNI, codes of up to four bits are summed in 16 bits: half of a run of 32 adds up to at most 16 * 15 * 127.
// A code of eight bits is centered, and hands its sign to the byte, so that two products are at most 2 * 128 * 127.
byte_dot!(Narrow512: avx512::Floats, RUN: usize = 32,
    |sums, codes, bytes| _mm512_add_epi16(sums, _mm512_maddubs_epi16(codes, bytes)),
    total: _mm512_madd_epi16(sums, _mm512_set1_epi16(1)));
byte_dot!(Signed512: avx512::Floats, CENTER: f32 = 128.0, |sums, codes, bytes| {
    let centered = _mm512_xor_si512(codes, _mm512_set1_epi8(i8::MIN));
    let signed = _mm512_mask_sub_epi8(bytes, _mm512_movepi8_mask(centered), _mm512_setzero_si512(), bytes);
    let pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(centered), signed);
    _mm512_add_epi32(sums, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)))
});
static QUANTIZED_512: quantized::Kernel =
    quantized_kernel!("avx512", Isa::Avx512, ["avx512f,avx512dq,avx512bw"], 6, Narrow512, Signed512);

byte_dot!(Narrow256: avx2::Floats, RUN: usize = 32,
    |sums, codes, bytes| _mm256_add_epi16(sums, _mm256_maddubs_epi16(codes, bytes)),
    total: _mm256_madd_epi16(sums, _mm256_set1_epi16(1)));
byte_dot!(Signed256: avx2::Floats, CENTER: f32 = 128.0, |sums, codes, bytes| {
    let centered = _mm256_xor_si256(codes, _mm256_set1_epi8(i8::MIN));
    let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(centered), _mm256_sign_epi8(bytes, centered));
    _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
});
static QUANTIZED_256: quantized::Kernel = quantized_kernel!("avx2", Isa::Avx2, ["avx2,fma"], 4, Narrow256, Signed256);
