//! Matrix products against plain loops in `f64`.

#[path = "../../kernels/tests/guarded/mod.rs"]
mod guarded;

use pelton_gemm::formats::Pair;
use pelton_gemm::{self as gemm, BatchAxis, Extras, Float, Matrix, PackedWeight, Patch, Start, Term};
use pelton_runtime::memory::Scratch;
use pelton_runtime::pool;

#[derive(Debug, Clone, Copy)]
enum Layout {
    Rows,
    Columns,
    Gaps,
    Broadcast,
}

const LAYOUTS: [Layout; 4] = [Layout::Rows, Layout::Columns, Layout::Gaps, Layout::Broadcast];

/// Small integers, whose sums are exact in any order. They are aligned, so that some operands need no packing.
fn integers<T: Float + From<i8>>(len: usize, seed: usize) -> Scratch<T> {
    let mut values = Scratch::new(len).unwrap();
    values.iter_mut().zip(seed..).for_each(|(x, at)| *x = T::from((at.wrapping_mul(2_654_435_761) >> 13) as i8 % 8));
    values
}

fn view<T>(data: &[T], rows: usize, cols: usize, layout: Layout) -> Matrix<'_, T> {
    let (row_stride, col_stride) = match layout {
        Layout::Rows => (cols, 1),
        Layout::Columns => (1, rows),
        Layout::Gaps => (2 * cols + 1, 2),
        Layout::Broadcast => (0, 1),
    };
    Matrix { data, rows, cols, row_stride, col_stride }
}

fn reference<T: Copy + Into<f64>>(a: Matrix<T>, b: Matrix<T>, row: usize, col: usize) -> f64 {
    let at = |x: Matrix<T>, i: usize, j: usize| x.data[i * x.row_stride + j * x.col_stride].into();
    (0..a.cols).map(|term| at(a, row, term) * at(b, term, col)).sum()
}

fn check<T: Float + From<i8>>([m, k, n]: [usize; 3], layouts: &[Layout]) {
    let (a, b, bias) = (integers::<T>(m * (2 * k + 1), 1), integers(k * (2 * n + 1), 2), integers::<T>(n, 3));
    for (&a_layout, &b_layout) in layouts.iter().flat_map(|a| layouts.iter().map(move |b| (a, b))) {
        let (a, b) = (view(&a, m, k, a_layout), view(&b, k, n, b_layout));
        let (mut plain, mut biased) = (vec![T::from(99); m * n], vec![T::from(99); m * n]);
        gemm::multiply(a, b, &[], Extras::default(), Some(&mut plain)).unwrap();
        gemm::multiply(a, b, &[], Extras { bias: Some(&bias), ..Extras::default() }, Some(&mut biased)).unwrap();
        let mut added = vec![T::from(5); m * (n + 1)];
        gemm::multiply_serial(a, b, Start::Output, &mut added, n + 1);
        for (row, col) in (0..m * n).map(|at| (at / n, at % n)) {
            let sum = reference(a, b, row, col);
            let found = [plain[row * n + col], biased[row * n + col], added[row * (n + 1) + col]].map(T::into);
            let expected = [sum, sum + bias[col].into(), sum + 5.0];
            assert_eq!(found, expected, "({row}, {col}) of {m}x{k}x{n}, {a_layout:?} by {b_layout:?}");
        }
        assert!(added.chunks(n + 1).all(|row| row[n].into() == 5.0), "{m}x{k}x{n} wrote between rows");
    }
}

#[test]
fn sizes_around_vectors_and_tiles() {
    for m in [0, 1, 2, 5, 13, 24, 47] {
        for k in [0, 1, 7, 16, 35] {
            for n in [0, 1, 3, 8, 15, 16, 17, 32, 47, 64, 65] {
                check::<f32>([m, k, n], &LAYOUTS);
                check::<f64>([m, k, n], &LAYOUTS);
            }
        }
    }
}

#[test]
fn sizes_around_blocks_and_tasks() {
    let shapes = [[30, 257, 270], [64, 530, 131], [200, 40, 1100], [1, 700, 900], [900, 700, 1], [3, 300, 333]];
    let more = [[9, 9001, 20], [1, 100_003, 1], [700, 1, 300], [16, 300, 208], [530, 290, 70], [20, 150, 1100]];
    let thin = [[7, 2, 1100], [12, 90, 4200], [2, 40, 1003], [14, 8, 600]];
    for shape in shapes.into_iter().chain(more).chain(thin) {
        check::<f32>(shape, &LAYOUTS[..2]);
        check::<f64>(shape, &LAYOUTS[..2]);
    }
}

#[test]
fn pairs_of_bfloat16_give_float32_sums() {
    for [m, k, n] in [[1, 1, 1], [3, 40, 2], [1, 35, 300], [29, 7, 65], [70, 600, 131], [5, 9000, 20]] {
        let halves = [m * k, m * k, k * n, k * n].into_iter().zip(1..).map(|(len, seed)| integers::<f32>(len, seed));
        let halves: Vec<_> = halves.collect();
        let pair = |(low, high): (&f32, &f32)| bytemuck::cast::<_, Pair>(low.to_bits() >> 16 | high.to_bits());
        let [a, b] = [0, 2].map(|at| halves[at].iter().zip(&*halves[at + 1]).map(pair).collect::<Vec<_>>());
        let bias = integers::<f32>(n, 5);
        for (left, right) in LAYOUTS[..2].iter().flat_map(|&a| LAYOUTS[..2].iter().map(move |&b| (a, b))) {
            let extras = Extras { bias: Some(&bias[..]), ..Extras::default() };
            let mut out = vec![0f32; m * n];
            gemm::multiply(view(&a, m, k, left), view(&b, k, n, right), &[], extras, Some(&mut out)).unwrap();
            for (at, &found) in out.iter().enumerate() {
                let sum = |half: usize| {
                    reference(view(&halves[half], m, k, left), view(&halves[2 + half], k, n, right), at / n, at % n)
                };
                assert_eq!(f64::from(found), sum(0) + sum(1) + f64::from(bias[at % n]), "{m}x{k}x{n}");
            }
        }
    }
}

#[test]
fn batches_broadcast() {
    for [m, k, n] in [[2, 3, 4], [70, 50, 90], [20, 9, 1]] {
        let (a, b) = (integers::<f32>(2 * m * k, 1), integers::<f32>(3 * k * n, 2));
        let batch =
            [BatchAxis { size: 2, a_stride: m * k, b_stride: 0 }, BatchAxis { size: 3, a_stride: 0, b_stride: k * n }];
        let item = |i: usize| {
            (view(&a[i / 3 * m * k..], m, k, Layout::Columns), view(&b[i % 3 * k * n..], k, n, Layout::Columns))
        };
        let (mut tuned, mut plain) = (vec![f32::NAN; 6 * m * n], vec![f32::NAN; 6 * m * n]);
        gemm::multiply(item(0).0, item(0).1, &batch, Extras::default(), Some(&mut tuned)).unwrap();
        gemm::multiply_with(item(0).0, item(0).1, &batch, &mut plain, |sum, x, y| sum + x * y);
        for (at, &found) in tuned.iter().enumerate() {
            let (a, b) = item(at / (m * n));
            assert_eq!(f64::from(found), reference(a, b, at / n % m, at % n));
        }
        assert_eq!(plain, tuned);
    }
}

#[test]
fn an_infinity_reaches_only_its_own_row() {
    let (mut a, b) = (vec![1.0f32; 7 * 5], vec![2.0f32; 5 * 19]);
    a[3 * 5] = f32::INFINITY;
    let mut out = vec![f32::NAN; 7 * 19];
    gemm::multiply(view(&a, 7, 5, Layout::Rows), view(&b, 5, 19, Layout::Rows), &[], Extras::default(), Some(&mut out))
        .unwrap();
    for (row, values) in out.chunks(19).enumerate() {
        assert_eq!(values, [if row == 3 { f32::INFINITY } else { 10.0 }; 19]);
    }
}

#[test]
fn bits_do_not_depend_on_the_thread_count() {
    let shapes = [[150, 600, 200], [20, 9000, 30], [1, 900, 2000], [2000, 900, 2], [14, 500, 900], [64, 784, 256]];
    for [m, k, n] in shapes.into_iter().chain([[10, 2000, 32], [10, 2000, 70]]) {
        let inexact = |len: usize| (0..len).map(|at| (at as f32).sin()).collect::<Vec<_>>();
        let (a, b) = (inexact(m * k), inexact(k * n));
        for layout in [Layout::Rows, Layout::Columns] {
            let results = [1, 2, 3, 4, 7].map(|threads| {
                pool::set_threads(threads);
                let mut out = vec![0.0; m * n];
                gemm::multiply(
                    view(&a, m, k, Layout::Rows),
                    view(&b, k, n, layout),
                    &[],
                    Extras::default(),
                    Some(&mut out),
                )
                .unwrap();
                out
            });
            assert!(results.iter().all(|result| *result == results[0]), "{m}x{k}x{n}, {layout:?}");
        }
    }
}

#[test]
fn gainful_packing_changes_no_bit_and_the_epilogue_sees_each_final_sum_once() {
    let small = [[1, 9, 70], [3, 0, 5], [7, 33, 1], [16, 64, 256], [5, 20, 17], [40, 600, 1], [1, 1100, 600]];
    let large = [
        [150, 600, 200],
        [20, 9000, 30],
        [14, 1100, 900],
        [64, 784, 256],
        [600, 70, 1100],
        [6, 70_000, 9],
        [50, 2, 600],
    ];
    for [m, k, n] in small.into_iter().chain(large) {
        let inexact = |len: usize| (0..len).map(|at| (at as f32).sin()).collect::<Vec<_>>();
        let (a, b, bias) = (inexact(2 * m * k), inexact(k * n), inexact(n));
        let number = |patch: Patch| {
            for (down, row) in patch.rows.enumerate() {
                // SAFETY: the patch is lent to the epilogue, and its rows are `n` apart.
                let sums = unsafe {
                    std::slice::from_raw_parts_mut(patch.start.cast::<f32>().add(down * n), patch.cols.len())
                };
                sums.iter_mut().zip(patch.cols.clone()).for_each(|(x, col)| *x = -*x + (row * n + col) as f32 / 1024.0);
            }
        };
        for case in 0..8 {
            let (a, b) = (view(&a, m, k, LAYOUTS[case % 2]), view(&b, k, n, LAYOUTS[case / 2 % 2]));
            let batch = [BatchAxis { size: 1 + case / 4, a_stride: m * k, b_stride: 0 }];
            let plain = Extras { bias: (case != 5).then_some(&bias[..]), ..Extras::default() };
            let product = |extras| {
                let mut out = vec![f32::NAN; batch[0].size * m * n];
                gemm::multiply(a, b, &batch, extras, Some(&mut out)).unwrap();
                out
            };
            let (sums, packed) = (product(plain), PackedWeight::of(f32::kernel(), b).unwrap());
            let mut from_packed = vec![f32::NAN; sums.len()];
            let extras = Extras { packed: Some(packed.panels(f32::kernel(), [k, n]).unwrap()), ..plain };
            gemm::multiply(a, Matrix { data: &[], ..b }, &batch, extras, Some(&mut from_packed)).unwrap();
            // Elsewhere the sums are taken in another order.
            let slack = if f32::kernel().gains_from_packing(a, b) { 0.0 } else { 8.0 * f32::EPSILON * k as f32 };
            let agrees = from_packed.iter().zip(&sums).all(|(found, sum)| (found - sum).abs() <= slack);
            assert!(agrees, "{m}x{k}x{n}, case {case}");
            let numbered: Vec<_> = sums.iter().enumerate().map(|(at, sum)| -sum + at as f32 / 1024.0).collect();
            assert!(product(Extras { epilogue: Some(&number), ..plain }) == numbered, "{m}x{k}x{n}, case {case}");
        }
    }
}

#[test]
fn rounding_does_not_pile_up_in_a_very_long_sum() {
    let k = 3_000_000;
    let tenths = vec![0.1f32; 2 * k];
    let exact = f64::from(0.1f32).powi(2) * k as f64;
    for (step, items) in [(1, 1), (2, 1), (1, 2)] {
        let row = Matrix { data: &tenths[..], rows: 1, cols: k, row_stride: 1, col_stride: step };
        let (batch, mut out) = ([BatchAxis { size: items, a_stride: k, b_stride: 0 }], vec![0.0; items]);
        gemm::multiply(row, row.transposed(), &batch, Extras::default(), Some(&mut out)).unwrap();
        assert!(out.iter().all(|&sum| (f64::from(sum) / exact - 1.0).abs() < 1e-6), "{out:?} is not {exact}");
    }
}

#[test]
#[should_panic(expected = "beyond its data")]
fn an_operand_that_overruns_its_slice_is_refused() {
    let a = Matrix::row_major(&[0.0f32; 5], 2, 3, 3);
    gemm::multiply_serial(a, a.transposed(), Start::Zero, &mut [0.0; 4], 2);
}
