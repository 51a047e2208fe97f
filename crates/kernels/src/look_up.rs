//! Replaces each byte by its entry in a table.

use pelton_runtime::pool;

const BYTES_PER_TASK: usize = 1 << 16;

/// # Panics
/// If the slices differ in length.
pub fn look_up(bytes: &[u8], table: &[u8; 256], out: &mut [u8]) {
    assert_eq!(bytes.len(), out.len());
    pool::for_each_chunk(out, BYTES_PER_TASK, |at, out| {
        let done = by_permutes(&bytes[at..][..out.len()], table, out);
        out[done..].iter_mut().zip(&bytes[at + done..]).for_each(|(out, &byte)| *out = table[usize::from(byte)]);
    });
}

/// Looks up whole vectors, on a processor that can hold the table in registers. It gives the number of bytes done.
#[cfg(target_arch = "x86_64")]
fn by_permutes(bytes: &[u8], table: &[u8; 256], out: &mut [u8]) -> usize {
    use std::arch::x86_64::*;

    use bytemuck::cast;
    use pelton_simd::Isa;

    #[target_feature(enable = "avx512f,avx512bw,avx512vbmi")]
    fn run(bytes: &[[u8; 64]], table: [__m512i; 4], out: &mut [[u8; 64]]) {
        for (out, &bytes) in out.iter_mut().zip(bytes) {
            let bytes = cast(bytes);
            let low = _mm512_permutex2var_epi8(table[0], bytes, table[1]);
            let high = _mm512_permutex2var_epi8(table[2], bytes, table[3]);
            *out = cast(_mm512_mask_blend_epi8(_mm512_movepi8_mask(bytes), low, high));
        }
    }
    if Isa::current() != Isa::Avx512 || !is_x86_feature_detected!("avx512vbmi") {
        return 0;
    }
    // SAFETY: the processor has the instructions.
    unsafe { run(bytes.as_chunks().0, cast(*table), out.as_chunks_mut().0) };
    bytes.len() / 64 * 64
}

#[cfg(not(target_arch = "x86_64"))]
fn by_permutes(_: &[u8], _: &[u8; 256], _: &mut [u8]) -> usize {
    0
}
