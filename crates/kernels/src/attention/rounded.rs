//! The weights of a strip in bfloat16, computed and rounded in one pass. With the dot product, the two products of a
//! score take some thirty cycles for each vector, so each instruction between them counts.

use half::bf16;

/// `2^r` for `r` from 0 to 1, within a relative 1e-4: a twentieth of the rounding that follows. It is exact at 0.
#[cfg(target_arch = "x86_64")]
const POWER_OF_TWO: [f32; 4] = [1.0, 0.695_116_8, 0.227_645, 0.077_067_04];

/// One query's products, which `factor` turns into scores, and the score that gets the weight 1.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub products: &'a [f32],
    pub factor: f32,
    pub shift: f32,
}

/// Whether [`weigh`] can run.
pub fn is_available() -> bool {
    crate::bfloat16::has_instructions()
}

/// For each row, fills its slice with `e^(score - shift)` and then with zeros, and writes the sum of those weights.
///
/// # Panics
/// Unless it [`is_available`], and each slice is at least as long as its row.
pub fn weigh<'a>(rows: impl Iterator<Item = (Row<'a>, &'a mut [bf16], &'a mut f32)>) {
    assert!(is_available());
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the processor has the instructions.
    unsafe {
        x86::weigh(rows)
    }
    #[cfg(not(target_arch = "x86_64"))]
    drop(rows)
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::f32::consts::LOG2_E;
    use std::mem::transmute;

    use half::bf16;

    use super::{POWER_OF_TWO, Row};
    use crate::bfloat16::x86::first;

    /// Up to this, rounding the shift by itself moves a weight by less than the polynomial's error.
    const MODEST_SHIFT: f32 = 128.0;

    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512bf16")]
    pub fn weigh<'a>(rows: impl Iterator<Item = (Row<'a>, &'a mut [bf16], &'a mut f32)>) {
        let [c0, c1, c2, c3] = POWER_OF_TWO;
        for (Row { products, factor, shift }, out, total) in rows {
            assert!(products.len() <= out.len());
            // Scaling takes the whole part of the power by itself, and gives zero for minus infinity.
            let weight = |product: __m512| {
                let power = if shift.abs() <= MODEST_SHIFT {
                    _mm512_fmsub_ps(product, _mm512_set1_ps(factor * LOG2_E), _mm512_set1_ps(shift * LOG2_E))
                } else {
                    let score = _mm512_mul_ps(product, _mm512_set1_ps(factor));
                    _mm512_mul_ps(_mm512_sub_ps(score, _mm512_set1_ps(shift)), _mm512_set1_ps(LOG2_E))
                };
                let r = _mm512_reduce_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(power);
                let curve = _mm512_fmadd_ps(_mm512_set1_ps(c3), r, _mm512_set1_ps(c2));
                let curve = _mm512_fmadd_ps(curve, r, _mm512_set1_ps(c1));
                _mm512_scalef_ps(_mm512_fmadd_ps(curve, r, _mm512_set1_ps(c0)), power)
            };
            let (mut sum, whole) = (_mm512_setzero_ps(), products.len() / 32 * 32);
            // SAFETY: both slices have the whole steps, and beyond those the masks cover only what each slice has.
            unsafe {
                let mut round = |low, high| {
                    sum = _mm512_add_ps(sum, _mm512_add_ps(low, high));
                    transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(high, low))
                };
                for at in (0..whole / 32).map(|step| 32 * step) {
                    let from = products.as_ptr().add(at);
                    let rounded = round(weight(_mm512_loadu_ps(from)), weight(_mm512_loadu_ps(from.add(16))));
                    _mm512_storeu_si512(out.as_mut_ptr().add(at).cast(), rounded);
                }
                let mut at = whole;
                while at < out.len() {
                    let (seen, from) = (first(products.len().saturating_sub(at)), products.as_ptr().wrapping_add(at));
                    let part = |mask: u16, from| _mm512_maskz_mov_ps(mask, weight(_mm512_maskz_loadu_ps(mask, from)));
                    let rounded = round(part(seen as u16, from), part((seen >> 16) as u16, from.wrapping_add(16)));
                    _mm512_mask_storeu_epi16(out.as_mut_ptr().add(at).cast(), first(out.len() - at), rounded);
                    at += 32;
                }
            }
            *total = _mm512_reduce_add_ps(sum);
        }
    }
}
