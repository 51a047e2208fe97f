//! Random numbers from Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011).
//!
//! A [`Stream`] is an endless row of 32-bit words, and each element is made from the words at its own position. So
//! neither the length of the result, nor the threads, nor the instruction set change what an element is made from.

use std::f64::consts::TAU;

use half::{bf16, f16};
use pelton_runtime::pool;

use crate::math;
use pelton_simd::vectorized;

/// Words that are generated at once, and stay in the first-level cache until they are used.
const TILE: usize = 1024;
/// Words in one pool task.
const GRAIN: usize = 8 * TILE;

/// Block `n` of its words encrypts the counter whose low half is `n` and whose high half is `offset`.
#[derive(Debug, Clone, Copy)]
pub struct Stream {
    pub key: u64,
    pub offset: u64,
}

impl Stream {
    #[inline(always)]
    fn block(self, number: u64) -> [u32; 4] {
        const LOW: u64 = u32::MAX as u64;
        // Words sit in 64-bit lanes whose upper halves are ignored, which is how x86 multiplies vectors.
        let [mut a, mut b, mut c, mut d] = [number, number >> 32, self.offset, self.offset >> 32];
        for round in 0..10 {
            let keys = [self.key.wrapping_add(round * 0x9E37_79B9), (self.key >> 32) + round * 0xBB67_AE85];
            let products = [(a & LOW) * 0xD251_1F53, (c & LOW) * 0xCD9E_8D57];
            [a, b, c, d] = [products[1] >> 32 ^ b ^ keys[0], products[1], products[0] >> 32 ^ d ^ keys[1], products[0]];
        }
        [a as u32, b as u32, c as u32, d as u32]
    }

    fn fill_blocks(self, first: u64, blocks: &mut [[u32; 4]]) {
        vectorized(
            #[inline(always)]
            || {
                for (at, block) in blocks.iter_mut().enumerate() {
                    *block = self.block(first + at as u64);
                }
            },
        );
    }

    /// The elements of a uniform float32 draw from position `first` on, without the pool.
    pub(crate) fn uniform_from(self, first: u64, out: &mut [f32]) {
        const AT_ONCE: usize = 256;
        // Blocks are made in whole vectors, which is faster than making only those that are needed.
        const VECTOR: usize = 8;
        let (mut blocks, skipped) = ([[0; 4]; AT_ONCE / 4 + VECTOR], (first % 4) as usize);
        for (part, out) in out.chunks_mut(AT_ONCE).enumerate() {
            let blocks = &mut blocks[..(skipped + out.len()).div_ceil(4).next_multiple_of(VECTOR)];
            self.fill_blocks(first / 4 + (part * AT_ONCE / 4) as u64, blocks);
            let words = &blocks.as_flattened()[skipped..];
            vectorized(
                #[inline(always)]
                move || out.iter_mut().zip(words).for_each(|(out, &word)| *out = unit_f32(word)),
            );
        }
    }

    /// Calls `convert` on each tile of `out` with `WORDS` words for each element, rounded up to whole blocks.
    fn tiles<T: Send, const WORDS: usize>(self, out: &mut [T], convert: impl Fn(&[[u32; WORDS]], &mut [T]) + Sync) {
        pool::for_each_chunk(out, GRAIN / WORDS, |first, out| {
            let mut blocks = [[0; 4]; TILE / 4];
            for (tile, out) in out.chunks_mut(TILE / WORDS).enumerate() {
                let blocks = &mut blocks[..(out.len() * WORDS).div_ceil(4)];
                self.fill_blocks(((first * WORDS + tile * TILE) / 4) as u64, blocks);
                convert(blocks.as_flattened().as_chunks().0, out);
            }
        });
    }

    fn map<T: Send, const WORDS: usize>(self, out: &mut [T], convert: impl Fn([u32; WORDS]) -> T + Sync + Copy) {
        self.tiles(out, |words, out| {
            vectorized(
                #[inline(always)]
                move || out.iter_mut().zip(words).for_each(|(out, &words)| *out = convert(words)),
            );
        });
    }

    /// `value` with the given probability, to the nearest 2^-32, and otherwise zero.
    pub fn bernoulli<T: bytemuck::Pod + Send + Sync>(self, probability: f64, value: T, out: &mut [T]) {
        match u32::try_from((probability * 2f64.powi(32)).round() as u64) {
            Ok(limit) => self.map(out, move |[word]| if word < limit { value } else { T::zeroed() }),
            Err(_) => out.fill(value),
        }
    }

    /// Integers in `low..high`. Each scales 128 random bits, so no value is favoured by more than 2^-64 of its chance.
    pub fn integers(self, low: i64, high: i64, out: &mut [i64]) {
        let count = u128::from(high.abs_diff(low));
        self.tiles(out, |blocks, out| {
            for (out, &[a, b, c, d]) in out.iter_mut().zip(blocks) {
                let scaled = u128::from(joined([a, b])) * count + ((u128::from(joined([c, d])) * count) >> 64);
                *out = low.wrapping_add((scaled >> 64) as i64);
            }
        });
    }
}

/// The floats. A half-precision result is the float32 one, rounded.
pub trait Sample: Sized {
    /// In `[0, 1)`.
    fn uniform(stream: Stream, out: &mut [Self]);
    /// By the Box-Muller transform, which makes two neighbours at once.
    fn normal(stream: Stream, out: &mut [Self]);
}

impl Sample for f64 {
    fn uniform(stream: Stream, out: &mut [Self]) {
        stream.map(out, unit_f64);
    }

    fn normal(stream: Stream, out: &mut [Self]) {
        stream.tiles(out, |words, out| {
            for (pair, words) in out.chunks_mut(2).zip(words.chunks_exact(2)) {
                let radius = (-2.0 * (1.0 - unit_f64(words[0])).ln()).sqrt();
                let (sine, cosine) = (TAU * unit_f64(words[1])).sin_cos();
                pair.iter_mut().zip([cosine, sine]).for_each(|(out, factor)| *out = radius * factor);
            }
        });
    }
}

macro_rules! from_f32 {
    ($($float:ty: $convert:expr),+) => {$(
        impl Sample for $float {
            fn uniform(stream: Stream, out: &mut [Self]) {
                // Rounding towards zero keeps it below 1.
                const KEPT: u32 = u32::MAX << (f32::MANTISSA_DIGITS - <$float>::MANTISSA_DIGITS);
                stream.map(out, |[word]| $convert(f32::from_bits(unit_f32(word).to_bits() & KEPT)));
            }

            fn normal(stream: Stream, out: &mut [Self]) {
                stream.tiles(out, |words: &[[u32; 1]], out| {
                    let normals = normals(words.as_flattened().as_chunks().0);
                    out.iter_mut().zip(normals.as_flattened()).for_each(|(out, &normal)| *out = $convert(normal));
                });
            }
        }
    )+};
}

from_f32!(f32: std::convert::identity, f16: f16::from_f32, bf16: bf16::from_f32);

#[inline(always)]
fn joined([low, high]: [u32; 2]) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

#[inline(always)]
fn unit_f32(word: u32) -> f32 {
    (word >> 8) as i32 as f32 / (1 << 24) as f32
}

#[inline(always)]
fn unit_f64(words: [u32; 2]) -> f64 {
    (joined(words) >> 11) as i64 as f64 / (1u64 << 53) as f64
}

/// Two normal numbers for each pair of words in a tile.
fn normals(pairs: &[[u32; 2]]) -> [[f32; 2]; TILE / 2] {
    let ([mut logs, mut sines, mut cosines], mut normals) = ([[0.0; TILE / 2]; 3], [[0.0; 2]; TILE / 2]);
    let len = pairs.len().min(TILE / 2);
    vectorized(
        #[inline(always)]
        || {
            for at in 0..len {
                // All 32 bits count near zero, where the tails come from: they reach 6.7 standard deviations.
                logs[at] = (pairs[at][0] as f32 + 0.5) / (1u64 << 32) as f32;
                sines[at] = unit_f32(pairs[at][1]) * TAU as f32;
            }
            let (log, sine) = (logs.as_mut_ptr(), sines.as_mut_ptr());
            // SAFETY: the arrays are apart, and each holds `len` numbers.
            unsafe {
                math::log(log, log, len);
                math::cos(sine, cosines.as_mut_ptr(), len);
                math::sin(sine, sine, len);
            }
            for at in 0..len {
                let radius = (-2.0 * logs[at]).sqrt();
                normals[at] = [radius * cosines[at], radius * sines[at]];
            }
        },
    );
    normals
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The known answers that come with the Random123 library.
    #[test]
    fn blocks_match_the_published_vectors() {
        let cases = [
            ([0; 4], [0; 2], [0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8]),
            ([u32::MAX; 4], [u32::MAX; 2], [0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd]),
            (
                [0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344],
                [0xa4093822, 0x299f31d0],
                [0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1],
            ),
        ];
        for ([a, b, c, d], key, expected) in cases {
            assert_eq!(Stream { key: joined(key), offset: joined([c, d]) }.block(joined([a, b])), expected);
        }
    }

    #[test]
    fn each_element_comes_from_the_words_at_its_position() {
        let (stream, mut out) = (Stream { key: 7, offset: 9 }, vec![0.0; 3 * GRAIN + 5]);
        f32::uniform(stream, &mut out);
        assert!(out.iter().enumerate().all(|(at, &value)| value == unit_f32(stream.block(at as u64 / 4)[at % 4])));
    }
}
