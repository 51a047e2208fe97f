//! Rounding runs of float32 to bfloat16, and joining two runs into the pairs that the dot product takes.

use half::bf16;
use pelton_gemm::formats::{Group, Pair};
use pelton_simd::{Widen, vectorized};

/// Whether the processor rounds to bfloat16 in one instruction, within the instruction set in use.
#[inline]
pub(crate) fn has_instructions() -> bool {
    match () {
        #[cfg(target_arch = "x86_64")]
        () => pelton_simd::Isa::current() == pelton_simd::Isa::Avx512 && is_x86_feature_detected!("avx512bf16"),
        #[cfg(not(target_arch = "x86_64"))]
        () => false,
    }
}

/// Rounds to nearest.
pub fn narrow(x: &[f32], out: &mut [bf16]) {
    narrow_rows(std::iter::once((x, out)));
}

/// Rounds each row into the slice that comes with it, which is as long.
#[inline]
pub fn narrow_rows<'a, 'b>(rows: impl Iterator<Item = (&'a [f32], &'b mut [bf16])>) {
    #[cfg(target_arch = "x86_64")]
    if has_instructions() {
        // SAFETY: the processor has the instructions.
        return unsafe { x86::narrow_rows(rows) };
    }
    rows.for_each(|(x, out)| narrow_by_bits(x, out));
}

#[inline(never)]
fn narrow_by_bits(x: &[f32], out: &mut [bf16]) {
    vectorized(
        #[inline(always)]
        || out.iter_mut().zip(x).for_each(|(out, &x)| *out = bf16::from_f32(x)),
    );
}

/// Rounds each two rows to nearest, and pairs the numbers of each column. As in the dot product, subnormal numbers may
/// become zero.
#[inline]
pub fn narrow_into_pairs<'a, 'b>(rows: impl Iterator<Item = ([&'a [f32]; 2], &'b mut [Pair])>) {
    #[cfg(target_arch = "x86_64")]
    if has_instructions() {
        // SAFETY: the processor has the instructions.
        return unsafe { x86::narrow_into_pairs(rows) };
    }
    for ([first, second], out) in rows {
        for ((out, &first), &second) in out.iter_mut().zip(first).zip(second) {
            *out = Group([first, second].map(bf16::from_f32));
        }
    }
}

/// Pairs the numbers of each column of two rows, and fills the rest of `out` with zeros. Without a second row, the
/// partners are zero.
#[inline(always)]
pub fn into_pairs<V: Widen>(first: &[bf16], second: Option<&[bf16]>, out: &mut [Pair]) {
    let (out, padding) = out.split_at_mut(first.len());
    let mut whole = 0;
    if let Some(second) = second
        && cfg!(target_endian = "little")
    {
        let runs = first.chunks_exact(V::LANES).zip(second[..first.len()].chunks_exact(V::LANES));
        for ((first, second), out) in runs.zip(out.chunks_exact_mut(V::LANES)) {
            // SAFETY: each run has a vector's numbers.
            let (first, second) = unsafe { (V::read_u16(first.as_ptr().cast()), V::read_u16(second.as_ptr().cast())) };
            (first | second.shift_left(16)).store(bytemuck::cast_slice_mut(out));
        }
        whole = first.len() - first.len() % V::LANES;
    }
    for at in whole..first.len() {
        out[at] = Group([first[at], second.map_or(bf16::ZERO, |second| second[at])]);
    }
    if !padding.is_empty() {
        padding.fill(Group([bf16::ZERO; 2]));
    }
}

#[cfg(target_arch = "x86_64")]
pub(crate) mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use half::bf16;
    use pelton_gemm::formats::Pair;
    use pelton_simd::prefetch;

    /// How many numbers ahead the memory is asked for, since the processor's own prefetcher falls behind.
    const LOOKAHEAD: usize = 512;

    /// The mask of the first `count` of 32 lanes.
    #[inline(always)]
    pub fn first(count: usize) -> u32 {
        ((1u64 << count.min(32)) - 1) as u32
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512bf16")]
    pub fn narrow_rows<'a, 'b>(rows: impl Iterator<Item = (&'a [f32], &'b mut [bf16])>) {
        for (x, out) in rows {
            let done = narrow(x, out);
            if done < out.len() {
                super::narrow_by_bits(&x[done..], &mut out[done..]);
            }
        }
    }

    /// Counts the numbers that it has rounded. It stops before a subnormal one, which the instruction takes for zero.
    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512bf16")]
    #[inline]
    fn narrow(x: &[f32], out: &mut [bf16]) -> usize {
        const SUBNORMAL: i32 = 0x20;
        let len = x.len().min(out.len());
        let round = |at: usize, mask: u32| {
            let from = x.as_ptr().wrapping_add(at);
            // SAFETY: the mask covers only numbers that both slices have.
            unsafe {
                let low = _mm512_maskz_loadu_ps(mask as u16, from);
                let high = _mm512_maskz_loadu_ps((mask >> 16) as u16, from.wrapping_add(16));
                let rounded = transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(high, low));
                (rounded, _mm512_fpclass_ps_mask::<SUBNORMAL>(low) | _mm512_fpclass_ps_mask::<SUBNORMAL>(high) == 0)
            }
        };
        for at in (0..len / 32).map(|step| 32 * step) {
            prefetch::<1>(x.as_ptr().wrapping_add(at + LOOKAHEAD));
            prefetch::<1>(x.as_ptr().wrapping_add(at + LOOKAHEAD + 16));
            prefetch::<1>(out.as_ptr().wrapping_add(at + LOOKAHEAD));
            let (rounded, true) = round(at, u32::MAX) else { return at };
            // SAFETY: the output has these 32 numbers.
            unsafe { _mm512_storeu_si512(out.as_mut_ptr().add(at).cast(), rounded) };
        }
        let (at, mask) = (len / 32 * 32, first(len % 32));
        if mask != 0 {
            let (rounded, true) = round(at, mask) else { return at };
            // SAFETY: the mask covers only numbers that the output has.
            unsafe { _mm512_mask_storeu_epi16(out.as_mut_ptr().add(at).cast(), mask, rounded) };
        }
        len
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
    pub fn narrow_into_pairs<'a, 'b>(rows: impl Iterator<Item = ([&'a [f32]; 2], &'b mut [Pair])>) {
        for (rows, out) in rows {
            narrow_two_rows(rows, out);
        }
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
    #[inline]
    fn narrow_two_rows(rows: [&[f32]; 2], out: &mut [Pair]) {
        let len = out.len().min(rows[0].len()).min(rows[1].len());
        // Lane `i` takes the numbers `i` and `i + 16`.
        let lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
        let order = _mm512_or_si512(lanes, _mm512_slli_epi32::<16>(_mm512_add_epi32(lanes, _mm512_set1_epi32(16))));
        let mut round = |at: usize, mask: u16| {
            // SAFETY: the mask covers only columns that all three slices have.
            unsafe {
                let low = _mm512_maskz_loadu_ps(mask, rows[0].as_ptr().add(at));
                let high = _mm512_maskz_loadu_ps(mask, rows[1].as_ptr().add(at));
                let rounded = transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(high, low));
                _mm512_mask_storeu_epi32(
                    out.as_mut_ptr().add(at).cast(),
                    mask,
                    _mm512_permutexvar_epi16(order, rounded),
                );
            }
        };
        (0..len / 16).for_each(|step| round(16 * step, u16::MAX));
        if !len.is_multiple_of(16) {
            round(len / 16 * 16, first(len % 16) as u16);
        }
    }
}
