//! Rotary position embedding, which turns pairs of features by angles that depend on the token's position.

use pelton_simd::vectorized;

/// Turns the first pairs of a row's features, one for each cosine, and copies the rest.
///
/// # Panics
/// If the row is shorter than its pairs, or `out` is not as long as the row.
pub fn rotate(x: &[f32], [cos, sin]: [&[f32]; 2], is_interleaved: bool, out: &mut [f32]) {
    let ((x, rest), (out, after)) = (x.split_at(2 * cos.len()), out.split_at_mut(2 * cos.len()));
    after.copy_from_slice(rest);
    vectorized(
        #[inline(always)]
        || {
            let turned = |[a, b]: [f32; 2], (&cos, &sin): (&f32, &f32)| [a * cos - b * sin, a * sin + b * cos];
            let angles = cos.iter().zip(sin);
            if is_interleaved {
                let pairs = out.as_chunks_mut().0.iter_mut().zip(x.as_chunks().0);
                return pairs.zip(angles).for_each(|((out, &pair), angle)| *out = turned(pair, angle));
            }
            let ((a, b), (first, second)) = (x.split_at(cos.len()), out.split_at_mut(cos.len()));
            for (((first, second), (&a, &b)), angle) in first.iter_mut().zip(second).zip(a.iter().zip(b)).zip(angles) {
                [*first, *second] = turned([a, b], angle);
            }
        },
    );
}
