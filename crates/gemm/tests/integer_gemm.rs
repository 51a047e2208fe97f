//! Products of 8-bit integers against plain loops.

#[path = "../../kernels/tests/guarded/mod.rs"]
mod guarded;

use std::sync::Mutex;

use pelton_gemm::integer::{self, Factor};
use pelton_gemm::{BatchAxis, Extras, Matrix, Patch};

fn bytes(len: usize, seed: usize) -> Vec<u8> {
    (seed..seed + len).map(|at| (at.wrapping_mul(2_654_435_761) >> 13) as u8).collect()
}

fn element(Factor { bytes, is_signed }: Factor, offset: usize, row: usize, col: usize) -> i32 {
    let byte = bytes.data[offset + row * bytes.row_stride + col * bytes.col_stride];
    if is_signed { (byte as i8).into() } else { byte.into() }
}

/// Checks a batch of two, by what the epilogue is shown.
fn check([a, b]: [Factor; 2], axis: BatchAxis) {
    let (m, k, n) = (a.bytes.rows, a.bytes.cols, b.bytes.cols);
    let bias: Vec<_> = (0..n as i32).map(|col| 1000 * col - 77).collect();
    let sum = |at: usize| {
        let (item, row, col) = (at / n / m, at / n % m, at % n);
        let term = |i| element(a, item * axis.a_stride, row, i) * element(b, item * axis.b_stride, i, col);
        (0..k).map(term).fold(bias[col], i32::wrapping_add)
    };
    let expected: Vec<_> = (0..2 * m * n).map(sum).collect();
    let packed = (axis.b_stride == 0).then(|| integer::pack(b).unwrap());
    for (packed, is_stored) in [(None, true), (packed.as_ref(), true), (packed.as_ref(), false)] {
        let (mut out, shown) = (vec![7; 2 * m * n], Mutex::new(vec![7; 2 * m * n]));
        let epilogue = |patch: Patch| {
            let mut shown = shown.lock().unwrap();
            for (down, row) in patch.rows.enumerate() {
                // SAFETY: the row lies within the patch.
                let sums = unsafe {
                    std::slice::from_raw_parts(patch.start.cast::<i32>().add(down * patch.stride), patch.cols.len())
                };
                shown[row * n..][patch.cols.clone()].copy_from_slice(sums);
            }
        };
        let extras = Extras { bias: Some(&bias[..]), packed, epilogue: Some(&epilogue) };
        integer::multiply([a, b], &[axis], extras, is_stored.then_some(&mut out)).unwrap();
        let case = format!("{m}x{k}x{n}, {} {}", a.is_signed, b.is_signed);
        assert!(*shown.lock().unwrap() == expected && (out == expected || !is_stored), "{case}");
    }
}

#[test]
fn any_size_sign_and_layout() {
    for [m, k, n] in [[0, 3, 2], [3, 0, 2], [2, 3, 0], [1, 1, 1], [9, 4, 1], [7, 13, 17], [1, 64, 200], [61, 260, 150]]
    {
        let (a, b) = (bytes(2 * m * k + 1, 1), bytes(2 * k * n, 2));
        for choices in 0..64 {
            let is = |bit: usize| choices >> bit & 1 == 1;
            let matrix = |data, rows, cols, is_turned| match is_turned {
                true => Matrix::row_major(data, cols, rows, rows).transposed(),
                false => Matrix::row_major(data, rows, cols, cols),
            };
            let a = Factor { bytes: matrix(&a[usize::from(is(0))..], m, k, is(1)), is_signed: is(2) };
            let b = Factor { bytes: matrix(&b, k, n, is(3)), is_signed: is(4) };
            check([a, b], BatchAxis { size: 2, a_stride: m * k, b_stride: if is(5) { k * n } else { 0 } });
        }
    }
}

#[test]
fn transient_sums_wider_than_their_room_or_deeper_than_a_tile() {
    for [m, k, n] in [[101, 12, 3001], [1, 40, 3001], [50, 2100, 37]] {
        let (a, b) = (bytes(2 * m * k, 1), bytes(k * n, 2));
        let a = Factor { bytes: Matrix::row_major(&a, m, k, k), is_signed: true };
        let b = Factor { bytes: Matrix::row_major(&b, k, n, n), is_signed: false };
        check([a, b], BatchAxis { size: 2, a_stride: m * k, b_stride: 0 });
    }
}

/// Some processors have a faster way for weights within ±64, which would saturate beyond.
#[test]
fn weights_at_and_just_beyond_seven_bits() {
    let ([m, k, n], full) = ([5, 38, 21], vec![255; 5 * 38]);
    for (usual, last) in [(64i8, 64i8), (64, 65), (-64, -64), (-64, -65)] {
        for (is_signed, is_turned) in [(true, false), (true, true), (false, false), (false, true)] {
            let mut b = vec![usual as u8; k * n];
            b[k * n - 1] = last as u8;
            b.iter_mut().filter(|_| !is_signed).for_each(|byte| *byte ^= 128);
            let b =
                if is_turned { Matrix::row_major(&b, n, k, k).transposed() } else { Matrix::row_major(&b, k, n, n) };
            let a = Factor { bytes: Matrix::row_major(&full, m, k, k), is_signed: false };
            check([a, Factor { bytes: b, is_signed }], BatchAxis { size: 2, a_stride: 0, b_stride: 0 });
        }
    }
}

#[test]
fn very_long_sums_wrap() {
    let (k, extremes) = (300_000, [255, 128].map(|byte| vec![byte; 900_000]));
    for is_signed in [false, true] {
        let a = Factor { bytes: Matrix::row_major(&extremes[0], 3, k, k), is_signed: false };
        let b = Factor { bytes: Matrix::row_major(&extremes[1], k, 3, 3), is_signed };
        check([a, b], BatchAxis { size: 2, a_stride: 0, b_stride: 0 });
    }
}
