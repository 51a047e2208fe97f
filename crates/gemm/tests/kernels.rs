//! Each kernel with each format, against plain sums. A kernel is forced, so it is tested on every processor that has its
//! instructions, whether or not it would be selected there.

#[path = "../../kernels/tests/guarded/mod.rs"]
mod guarded;

use std::num::Wrapping;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};
use pelton_gemm::formats::{Accumulator, Group, Pair};
use pelton_gemm::{Error, Extras, Kernel, Lhs, Matrix, PackedWeight, Sum, Term, WeightFormat};

/// An element of a factor, made of whole numbers so that every sum is exact.
trait Element: Pod {
    /// How many numbers it holds.
    const LEN: usize = 1;
    fn new(numbers: &[i32]) -> Self;
}

macro_rules! elements {
    ($($type:ty: $convert:expr),*) => {$(
        impl Element for $type {
            fn new(numbers: &[i32]) -> Self {
                $convert(numbers[0] as i16)
            }
        }
    )*};
}
elements!(f32: f32::from, f64: f64::from, f16: |x: i16| f16::from_f32(x.into()), bf16: |x: i16| bf16::from_f32(x.into()));
elements!(u8: |x| x as u8, i8: |x| x as i8, u16: |x| x as u16, i16: |x| x);

impl<T: Element, const N: usize> Element for Group<T, N>
where
    Self: Pod,
{
    const LEN: usize = N;

    fn new(numbers: &[i32]) -> Self {
        Group(std::array::from_fn(|at| T::new(&numbers[at..])))
    }
}

/// The numbers of `count` elements, from `range`.
fn numbers<T: Element>(count: usize, range: Range<i32>, seed: usize) -> Vec<i32> {
    let pick = |at: usize| range.start + ((at.wrapping_mul(2_654_435_761) >> 13) % range.len()) as i32;
    (seed..seed + count * T::LEN).map(pick).collect()
}

/// Lays out a matrix, whose numbers are given line by line, with those lines contiguous or crosswise.
fn stored<T: Element>(numbers: &[i32], [lines, len]: [usize; 2], is_crosswise: bool) -> Vec<T> {
    let source = |at: usize| if is_crosswise { at % lines * len + at / lines } else { at };
    (0..lines * len).map(|at| T::new(&numbers[source(at) * T::LEN..])).collect()
}

fn matrix<T: Copy>(data: &[T], [lines, len]: [usize; 2], is_crosswise: bool) -> Matrix<'_, T> {
    match is_crosswise {
        true => Matrix::row_major(data, len, lines, lines).transposed(),
        false => Matrix::row_major(data, lines, len, len),
    }
}

/// Multiplies in both layouts of each factor, with the right one in place and packed.
fn check<F: WeightFormat + Element>(kernel: &'static Kernel<F::Decoded>, [m, k, n]: [usize; 3])
where
    Lhs<F>: Element,
{
    let (left, right) = (numbers::<F>(m * k, 0..9, 1), numbers::<F>(n * k, -7..8, 2));
    let bias: Vec<_> = (0..n).map(|col| Sum::<F>::rounded(col as f64)).collect();
    let dot = |at: usize| {
        let [row, col] = [(&left, at / n), (&right, at % n)].map(|(all, line)| &all[line * k * F::LEN..][..k * F::LEN]);
        f64::from(row.iter().zip(col).map(|(a, b)| a * b).sum::<i32>()) + (at % n) as f64
    };
    let expected: Vec<_> = (0..m * n).map(dot).collect();
    for [turns_a, turns_b] in [[false, false], [false, true], [true, false], [true, true]] {
        let (a, b) = (stored::<Lhs<F>>(&left, [m, k], turns_a), stored::<F>(&right, [n, k], turns_b));
        let (a, b) = (matrix(&a, [m, k], turns_a), matrix(&b, [n, k], turns_b).transposed());
        let weight = PackedWeight::of(kernel, b).unwrap();
        assert_eq!(weight.bytes(), k * kernel.padded(n) * size_of::<F>(), "packing keeps the elements' size");
        for (b, packed) in [(b, None), (b.over(&[]), Some(weight.panels(kernel, [k, n]).unwrap()))] {
            let mut out = vec![Sum::<F>::rounded(-1.0); m * n];
            kernel.multiply(a, b, &[], Extras { bias: Some(&bias), packed, epilogue: None }, Some(&mut out)).unwrap();
            let is_right = out.iter().map(|sum| sum.widened()).eq(expected.iter().copied());
            assert!(is_right, "{m}x{k}x{n}, transposed: {turns_a} {turns_b}, packed: {}", packed.is_some());
        }
    }
}

fn check_kernel<F: WeightFormat + Element>(name: &str)
where
    Lhs<F>: Element,
{
    let Some(kernel) = F::Decoded::kernels().into_iter().find(|kernel| kernel.name == name) else {
        return eprintln!("this processor cannot run the {name} kernel");
    };
    // No tile is taller than 12 rows or wider than a panel, so these leave every remainder of both.
    for m in 1..=13 {
        (1..=kernel.panel_cols() + 1).for_each(|n| check::<F>(kernel, [m, 5, n]));
    }
    // Dot products and transposing run along the terms, in vectors of at most 16.
    (0..=33).for_each(|k| [[2, k, 5], [7, k, 19], [26, k, 17]].into_iter().for_each(|shape| check::<F>(kernel, shape)));
    // These have panels abreast, streams, a packed left factor, several blocks of terms, and a sum in parts.
    [[1, 40, 600], [3, 70, 1100], [50, 9, 530], [27, 530, 70], [30, 2100, 9], [3, 9000, 20], [9, 2, 300]]
        .into_iter()
        .for_each(|shape| check::<F>(kernel, shape));
}

macro_rules! kernels_by_format {
    ($($module:ident: $format:ty => $($kernel:ident)*;)*) => {
        $(mod $module {
            use super::*;
            $(#[test]
            fn $kernel() {
                check_kernel::<$format>(stringify!($kernel));
            })*
        })*

        #[test]
        fn every_kernel_has_its_test() {
            $(for kernel in <$format as WeightFormat>::Decoded::kernels() {
                assert!([$(stringify!($kernel)),*].contains(&kernel.name), "{} for {}", kernel.name, <$format>::NAME);
            })*
        }
    };
}

kernels_by_format! {
    float32: f32 => portable avx2 avx512;
    float64: f64 => portable avx2 avx512;
    float16: f16 => portable avx2 avx512;
    bfloat16: bf16 => portable avx2 avx512;
    bfloat16_pairs: Pair => portable avx512bf16;
    int8: Group<i8, 4> => portable avx2 avx512 avxvnni avx512vnni;
    int8_in_16_bits: Group<i16, 2> => portable avx2 avx512;
}

/// A row of one term against a row-major `b`.
fn row_times<F: WeightFormat>(kernel: &'static Kernel<F::Decoded>, a: Lhs<F>, b: &[F]) -> Vec<Sum<F>> {
    let (a, mut out) = ([a], vec![Sum::<F>::zeroed(); b.len()]);
    let (a, b) = (Matrix::row_major(&a, 1, 1, 1), Matrix::row_major(b, 1, b.len(), b.len()));
    kernel.multiply(a, b, &[], Extras::default(), Some(&mut out)).unwrap();
    out
}

#[test]
fn every_half_precision_number_is_widened_exactly() {
    fn check<F: WeightFormat<Decoded = f32> + Into<f32>>() {
        let all: Vec<F> = (0..=u16::MAX).map(bytemuck::cast).collect();
        for kernel in f32::kernels() {
            for (found, expected) in row_times(kernel, 1.0, &all).into_iter().zip(all.iter().map(|&x| x.into())) {
                assert!(found == expected || (found.is_nan() && expected.is_nan()), "{}: {expected}", kernel.name);
            }
        }
    }
    check::<f16>();
    check::<bf16>();
}

#[test]
fn no_tile_saturates_within_its_range() {
    for kernel in Group::<i8, 4>::kernels() {
        let (least, most) = if kernel.saturates { (-64, 64) } else { (i8::MIN, i8::MAX) };
        let sums = row_times(kernel, Group([255, 255, 255, 254]), &[Group([least, least, most, most]); 70]);
        assert_eq!(sums, [Wrapping((255 + 255) * i32::from(least) + (255 + 254) * i32::from(most)); 70]);
    }
    for kernel in Group::<i16, 2>::kernels() {
        let sums = row_times(kernel, Group([255, 254]), &[Group([-128i16, -127]); 70]);
        assert_eq!(sums, [Wrapping(-255 * 128 - 254 * 127); 70]);
    }
}

#[test]
fn packing_joins_rows_of_bfloat16_into_pairs() {
    let ([k, n], kernel) = ([6, 21], Pair::kernel());
    let b: Vec<_> = (0..k * n).map(|at| bf16::from_f32(at as f32)).collect();
    let weight = Pair::pack(kernel, Matrix::row_major(&b, k, n, n)).unwrap();
    let (a, mut out) = ([[1, 0], [0, 0], [0, 2]].map(|pair| Pair::new(&pair)), vec![0.0; n]);
    let extras = Extras { packed: Some(weight.panels::<Pair>(kernel, [k / 2, n]).unwrap()), ..Extras::default() };
    kernel
        .multiply(Matrix::row_major(&a, 1, 3, 3), Matrix::row_major(&[], 3, n, n), &[], extras, Some(&mut out))
        .unwrap();
    assert_eq!(out, (0..n).map(|col| (col + 2 * (5 * n + col)) as f32).collect::<Vec<_>>());
}

#[test]
fn a_packed_weight_refuses_another_format_shape_or_kernel() {
    let (b, kernel) = ([f16::ONE; 6], f32::kernel());
    let weight = PackedWeight::of(kernel, Matrix::row_major(&b, 2, 3, 3)).unwrap();
    let message = weight.panels::<bf16>(kernel, [2, 3]).err().unwrap().to_string();
    assert!(message.contains("packed as float16 [2, 3]") && message.contains("read as bfloat16 [2, 3]"), "{message}");
    assert!(matches!(weight.panels::<f16>(kernel, [3, 2]), Err(Error::Mismatch { .. })));
    for other in f32::kernels() {
        assert_eq!(weight.panels::<f16>(other, [2, 3]).is_ok(), other.name == kernel.name);
    }
}

/// A format of blocks, to show that one needs nothing but [`WeightFormat`]. Each block of a panel is a row of scales,
/// and then rows in which each byte has the four-bit codes of two terms.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Nibbles(u8);

// SAFETY: it is a byte.
unsafe impl Zeroable for Nibbles {}
// SAFETY: as above.
unsafe impl Pod for Nibbles {}

const BLOCK: usize = 32;

impl WeightFormat for Nibbles {
    const NAME: &str = "nibbles";
    type Decoded = f32;

    fn stored_len(terms: usize, cols: usize) -> usize {
        terms.div_ceil(BLOCK) * (1 + BLOCK / 2) * cols
    }

    fn decode_panel(_: &Kernel<f32>, panel: &[Self], terms: Range<usize>, width: usize, to: &mut [f32]) {
        for (term, row) in terms.zip(to.chunks_mut(width)) {
            let block = &panel[Self::stored_len(term / BLOCK * BLOCK, width)..];
            for (col, weight) in row.iter_mut().enumerate() {
                let code = block[(1 + term % BLOCK / 2) * width + col].0 >> (term % 2 * 4) & 15;
                *weight = f32::from(block[col].0) * f32::from(code);
            }
        }
    }
}

#[test]
fn a_format_of_blocks_needs_no_kernel_of_its_own() {
    let (scale, code) =
        (|term: usize, col: usize| 1 + (term / BLOCK + col) % 3, |term: usize, col: usize| (term * 7 + col) % 16);
    for kernel in f32::kernels() {
        for [m, k, n] in [[1, 600, 300], [29, 1100, 70], [3, 9000, 20]] {
            let weight = PackedWeight::from_panels::<Nibbles>(kernel, [k, n], |cols, panel| {
                panel.fill(Nibbles(0));
                let width = kernel.padded(cols.len());
                for (term, col) in (0..k).flat_map(|term| cols.clone().map(move |col| (term, col))) {
                    let block = &mut panel[Nibbles::stored_len(term / BLOCK * BLOCK, width) + col - cols.start..];
                    block[0].0 = scale(term, col) as u8;
                    block[(1 + term % BLOCK / 2) * width].0 |= (code(term, col) as u8) << (term % 2 * 4);
                }
            });
            let (weight, mut out) = (weight.unwrap(), vec![f32::NAN; m * n]);
            let a: Vec<_> = (0..m * k).map(|at| (at % 5) as f32).collect();
            let extras =
                Extras { packed: Some(weight.panels::<Nibbles>(kernel, [k, n]).unwrap()), ..Extras::default() };
            kernel
                .multiply(Matrix::row_major(&a, m, k, k), Matrix::row_major(&[], k, n, n), &[], extras, Some(&mut out))
                .unwrap();
            let sum = |at: usize| {
                (0..k).map(|i| a[at / n * k + i] * (scale(i, at % n) * code(i, at % n)) as f32).sum::<f32>()
            };
            assert!(out.into_iter().eq((0..m * n).map(sum)), "{m}x{k}x{n} by {}", kernel.name);
        }
    }
}
