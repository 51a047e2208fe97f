//! Conversions between runs of float16 and of float32.

use half::f16;
use half::slice::HalfFloatSliceExt;

#[cfg(target_arch = "x86_64")]
use pelton_simd::Isa;

pub fn widen(x: &[f16], out: &mut [f32]) {
    let done = match () {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the instruction set includes F16C.
        () if Isa::current() >= Isa::Avx2 => unsafe { x86::widen(x, out) },
        () => 0,
    };
    x[done..].convert_to_f32_slice(&mut out[done..]);
}

/// Rounds to nearest.
pub fn narrow(x: &[f32], out: &mut [f16]) {
    let done = match () {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the instruction set includes F16C.
        () if Isa::current() >= Isa::Avx2 => unsafe { x86::narrow(x, out) },
        () => 0,
    };
    out[done..].convert_from_f32_slice(&x[done..]);
}

/// These convert whole vectors, and count their elements. `half` makes a call for each vector.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

    use bytemuck::cast;
    use half::f16;

    #[target_feature(enable = "avx,f16c")]
    pub fn widen(x: &[f16], out: &mut [f32]) -> usize {
        for (&x, out) in x.as_chunks::<8>().0.iter().zip(out.as_chunks_mut::<8>().0) {
            *out = cast(_mm256_cvtph_ps(cast(x)));
        }
        x.len() / 8 * 8
    }

    #[target_feature(enable = "avx,f16c")]
    pub fn narrow(x: &[f32], out: &mut [f16]) -> usize {
        for (&x, out) in x.as_chunks::<8>().0.iter().zip(out.as_chunks_mut::<8>().0) {
            *out = cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(x)));
        }
        x.len() / 8 * 8
    }
}
