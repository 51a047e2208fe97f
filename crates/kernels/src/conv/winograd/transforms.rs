//! Winograd's transforms. A tile of side 2 uses the points 0, ±1 and ∞; one of side 4 uses 0, ±A, ±B and ∞.

use pelton_simd::Vector;

/// Nearer to each other's reciprocals than the usual 1 and 2, which halves the error. Their powers are exact.
const A: f32 = 0.625;
const B: f32 = 1.5;
/// For 0, ±A and ±B: one over the product of the distances to the other finite points.
const SHARES: [f32; 3] = [1.0 / (A * A * B * B), 0.5 / (A * A * (A * A - B * B)), 0.5 / (B * B * (B * B - A * A))];

/// Only the first few are in use, and the compiler drops the rest.
type Line<V> = [V; 6];

/// A linear map along one axis.
pub(super) trait Transform {
    const INPUTS: usize;
    const OUTPUTS: usize;

    fn line<V: Vector>(x: Line<V>) -> Line<V>;

    /// Applies it along both axes. Places are numbered in row-major order.
    #[inline(always)]
    fn square<V: Vector>(load: impl Fn(usize) -> V, mut store: impl FnMut(usize, V)) {
        let mut halfway = [[V::zero(); 6]; 6];
        unrolled!(row < Self::INPUTS, {
            unrolled!(col < Self::INPUTS, { halfway[row][col] = load(row * Self::INPUTS + col) });
            halfway[row] = Self::line(halfway[row]);
        });
        unrolled!(col < Self::OUTPUTS, {
            let mut line = [V::zero(); 6];
            unrolled!(row < Self::INPUTS, { line[row] = halfway[row][col] });
            let line = Self::line(line);
            unrolled!(row < Self::OUTPUTS, { store(row * Self::OUTPUTS + col, line[row]) });
        });
    }
}

/// `x * factor + addend`
#[inline(always)]
fn add_times<V: Vector>(addend: V, factor: f32, x: V) -> V {
    x.mul_add(V::splat(factor), addend)
}

/// From the source under a tile to the points.
pub(super) struct Source<const SIDE: usize>;

impl<const SIDE: usize> Transform for Source<SIDE> {
    const INPUTS: usize = SIDE + 2;
    const OUTPUTS: usize = SIDE + 2;

    #[inline(always)]
    fn line<V: Vector>(x: Line<V>) -> Line<V> {
        if SIDE == 2 {
            return [x[0] - x[2], x[2] + x[1], x[2] - x[1], x[3] - x[1], x[4], x[5]];
        }
        let (even_a, odd_a) = (add_times(x[4], -B * B, x[2]), add_times(x[3], -B * B, x[1]));
        let (even_b, odd_b) = (add_times(x[4], -A * A, x[2]), add_times(x[3], -A * A, x[1]));
        [
            add_times(add_times(x[4], -A * A - B * B, x[2]), A * A * B * B, x[0]),
            add_times(even_a, A, odd_a),
            add_times(even_a, -A, odd_a),
            add_times(even_b, B, odd_b),
            add_times(even_b, -B, odd_b),
            add_times(add_times(x[5], -A * A - B * B, x[3]), A * A * B * B, x[1]),
        ]
    }
}

/// From a kernel to the points.
pub(super) struct Kernel<const SIDE: usize>;

impl<const SIDE: usize> Transform for Kernel<SIDE> {
    const INPUTS: usize = 3;
    const OUTPUTS: usize = SIDE + 2;

    #[inline(always)]
    fn line<V: Vector>(x: Line<V>) -> Line<V> {
        if SIDE == 2 {
            let even = (x[0] + x[2]) * V::splat(0.5);
            return [x[0], add_times(even, 0.5, x[1]), add_times(even, -0.5, x[1]), x[2], x[4], x[5]];
        }
        let even_a = add_times(x[0], A * A, x[2]) * V::splat(SHARES[1]);
        let even_b = add_times(x[0], B * B, x[2]) * V::splat(SHARES[2]);
        [
            x[0] * V::splat(SHARES[0]),
            add_times(even_a, A * SHARES[1], x[1]),
            add_times(even_a, -A * SHARES[1], x[1]),
            add_times(even_b, B * SHARES[2], x[1]),
            add_times(even_b, -B * SHARES[2], x[1]),
            x[2],
        ]
    }
}

/// From the products at the points to a tile.
pub(super) struct Target<const SIDE: usize>;

impl<const SIDE: usize> Transform for Target<SIDE> {
    const INPUTS: usize = SIDE + 2;
    const OUTPUTS: usize = SIDE;

    #[inline(always)]
    fn line<V: Vector>(x: Line<V>) -> Line<V> {
        let (even_a, odd_a, even_b, odd_b) = (x[1] + x[2], x[1] - x[2], x[3] + x[4], x[3] - x[4]);
        if SIDE == 2 {
            return [x[0] + even_a, odd_a + x[3], x[2], x[3], x[4], x[5]];
        }
        [
            x[0] + even_a + even_b,
            add_times(odd_a * V::splat(A), B, odd_b),
            add_times(even_a * V::splat(A * A), B * B, even_b),
            add_times(add_times(x[5], A * A * A, odd_a), B * B * B, odd_b),
            x[4],
            x[5],
        ]
    }
}

/// The transpose of [`Target`] for side 4: from a tile's gradient to the points.
pub(super) struct TargetGradient;

impl Transform for TargetGradient {
    const INPUTS: usize = 4;
    const OUTPUTS: usize = 6;

    #[inline(always)]
    fn line<V: Vector>(x: Line<V>) -> Line<V> {
        let (even_a, odd_a) = (add_times(x[0], A * A, x[2]), add_times(x[1], A * A, x[3]));
        let (even_b, odd_b) = (add_times(x[0], B * B, x[2]), add_times(x[1], B * B, x[3]));
        [
            x[0],
            add_times(even_a, A, odd_a),
            add_times(even_a, -A, odd_a),
            add_times(even_b, B, odd_b),
            add_times(even_b, -B, odd_b),
            x[3],
        ]
    }
}

/// The transpose of [`Kernel`] for side 4: from the points to a kernel's gradient.
pub(super) struct KernelGradient;

impl Transform for KernelGradient {
    const INPUTS: usize = 6;
    const OUTPUTS: usize = 3;

    #[inline(always)]
    fn line<V: Vector>(x: Line<V>) -> Line<V> {
        let (even_a, even_b) = ((x[1] + x[2]) * V::splat(SHARES[1]), (x[3] + x[4]) * V::splat(SHARES[2]));
        [
            add_times(even_a + even_b, SHARES[0], x[0]),
            add_times((x[1] - x[2]) * V::splat(A * SHARES[1]), B * SHARES[2], x[3] - x[4]),
            add_times(add_times(x[5], A * A, even_a), B * B, even_b),
            x[3],
            x[4],
            x[5],
        ]
    }
}
