//! A dense product, worked out only where a sparse matrix has blocks. It is the gradient of those blocks.

use pelton_runtime::pool;

use super::{GRAIN, Pattern, Real, Sizes, Verdict, piece};
use pelton_simd::vectorized;

/// `blocks[k] = left[row of k] @ right[column of k].T`
pub fn sampled<T: Real>(pattern: Pattern<'_>, sizes: Sizes, left: &[T], right: &[T], blocks: &mut [T]) -> Option<()> {
    pattern.check_starts()?;
    let Sizes { height, width, depth } = sizes;
    let (area, verdict) = (height * width, Verdict::default());
    pool::for_each_chunk(blocks, GRAIN.div_ceil(sizes.multiply_adds()) * area, |start, blocks| {
        let first = start / area;
        verdict.note(vectorized(
            #[inline(always)]
            || {
                pattern.each(
                    first..first + blocks.len() / area,
                    #[inline(always)]
                    |at, row, column| {
                        let (left, right) = (piece(left, row, height * depth)?, piece(right, column, width * depth)?);
                        for line in 0..height {
                            for inner in 0..width {
                                blocks[(at - first) * area + line * width + inner] =
                                    dot(piece(left, line, depth)?, piece(right, inner, depth)?);
                            }
                        }
                        Some(())
                    },
                )
            },
        ));
    });
    verdict.outcome()
}

#[inline(always)]
fn dot<T: Real>(a: &[T], b: &[T]) -> T {
    let ((a, last_a), (b, last_b)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let mut lanes = [T::ZERO; 8];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..8 {
            lanes[lane] = lanes[lane] + a[lane] * b[lane];
        }
    }
    let halves: [T; 4] = std::array::from_fn(|lane| lanes[lane] + lanes[lane + 4]);
    let sum = (halves[0] + halves[2]) + (halves[1] + halves[3]);
    last_a.iter().zip(last_b).fold(sum, |sum, (&a, &b)| sum + a * b)
}
