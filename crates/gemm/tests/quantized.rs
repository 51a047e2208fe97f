//! Each kernel that this processor can run, with each width of code and each decoding, against sums in float64.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytemuck::cast_slice;
use pelton_gemm::quantized::{Decoding, Kernel, Mode, Part, Weight};
use pelton_gemm::{Matrix, Patch};

const TABLE: [f32; 16] = [-9.0, -6.5, -4.0, -3.0, -2.0, -1.0, -0.5, 0.0, 0.25, 1.0, 1.5, 3.0, 4.0, 5.0, 7.0, 11.0];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Centered,
    ZeroPoints,
    Offsets,
    Table,
}

fn hash(at: usize, seed: usize) -> usize {
    (at + 7919 * seed + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15).rotate_left(29).wrapping_mul(0xBF58_476D_1CE4_E5B9) >> 40
}

fn reals(len: usize, seed: usize) -> Vec<f32> {
    (0..len).map(|at| (hash(at, seed) % 2001) as f32 / 1000.0 - 1.0).collect()
}

struct Case {
    kind: Kind,
    bits: usize,
    block: usize,
    shape: [usize; 2],
    codes: Vec<u8>,
    scales: Vec<f32>,
    zero_points: Vec<u8>,
    offsets: Vec<f32>,
}

impl Case {
    fn new(kind: Kind, bits: usize, block: usize, shape @ [outputs, inputs]: [usize; 2]) -> Self {
        let (blocks, bytes) =
            (inputs.div_ceil(block), |len: usize, seed| (0..len).map(|at| hash(at, seed) as u8).collect());
        let (codes, zero_points) =
            (bytes(outputs * blocks * block * bits / 8, 1), bytes(outputs * (blocks * bits).div_ceil(8), 2));
        let (scales, offsets) = (reals(outputs * blocks, 3), reals(outputs * blocks, 4));
        Self { kind, bits, block, shape, codes, scales, zero_points, offsets }
    }

    fn element(&self, output: usize, input: usize) -> f64 {
        let code = |bytes: &[u8], at: usize| {
            let row = &bytes[output * bytes.len() / self.shape[0]..];
            u32::from(row[at * self.bits / 8]) >> (at * self.bits % 8) & ((1 << self.bits) - 1)
        };
        let block = output * self.shape[1].div_ceil(self.block) + input / self.block;
        let (own, scale) = (f64::from(code(&self.codes, input)), f64::from(self.scales[block]));
        match self.kind {
            Kind::Centered => (own - f64::from(1 << (self.bits - 1))) * scale,
            Kind::ZeroPoints => (own - f64::from(code(&self.zero_points, input / self.block))) * scale,
            Kind::Offsets => own * scale + f64::from(self.offsets[block]),
            Kind::Table => f64::from(TABLE[own as usize]) * scale,
        }
    }

    /// `layout` is 0 for rows that are aligned, 1 for rows that are not, and 2 for packed panels.
    fn multiply(&self, kernel: &Kernel, mode: Mode, x: &[f32], bias: Option<&[f32]>, layout: usize) -> Vec<f32> {
        let [outputs, inputs] = self.shape;
        let sources = [&self.codes, cast_slice(&self.scales), &self.zero_points, cast_slice(&self.offsets)];
        let shifted = sources.map(|bytes: &[u8]| [&[0], bytes].concat());
        let packed = sources.map(|bytes| kernel.pack(bytes, outputs).unwrap());
        let part =
            |at: usize| [Part::Rows(sources[at]), Part::Rows(&shifted[at][1..]), Part::Packed(&packed[at])][layout];
        let decodings =
            [Decoding::Centered, Decoding::ZeroPoints(part(2)), Decoding::Offsets(part(3)), Decoding::Table(&TABLE)];
        let (bits, block, decoding) = (self.bits, self.block, decodings[self.kind as usize]);
        let weight = Weight { outputs, inputs, bits, block, codes: part(0), scales: part(1), decoding };
        let [k, n] = if mode == Mode::Transposed { [outputs, inputs] } else { [inputs, outputs] };
        let (mut out, seen) = (vec![f32::NAN; x.len() / k * n], AtomicUsize::new(0));
        let count = |patch: Patch| _ = seen.fetch_add(patch.rows.len() * patch.cols.len(), Relaxed);
        kernel.multiply(mode, Matrix::row_major(x, x.len() / k, k, k), &weight, bias, Some(&count), &mut out).unwrap();
        assert_eq!(seen.into_inner(), out.len());
        out
    }

    fn check(&self, kernel: &Kernel, mode: Mode, m: usize, layout: usize) {
        let [n, k] = if mode == Mode::Transposed { [self.shape[1], self.shape[0]] } else { self.shape };
        let (x, bias) = (reals(m * k, 5), (m % 2 == 1).then(|| reals(n, 6)));
        let out = self.multiply(kernel, mode, &x, bias.as_deref(), layout);
        let rounded = |block: &[f32]| -> Vec<f64> {
            let largest = block.iter().fold(0.0, |most: f32, x| most.max(x.abs()));
            let round = |&x: &f32| f64::from((x * (127.0 / largest)).round_ties_even()) * f64::from(largest) / 127.0;
            block
                .iter()
                .map(|x| if mode == Mode::Rounded && largest > 0.0 { round(x) } else { f64::from(*x) })
                .collect()
        };
        let x: Vec<_> = x.chunks(k).flat_map(|row| row.chunks(self.block)).flat_map(rounded).collect();
        for col in 0..n {
            let weight =
                |term| if mode == Mode::Transposed { self.element(term, col) } else { self.element(col, term) };
            let weights: Vec<_> = (0..k).map(weight).collect();
            for (row, x) in x.chunks(k).enumerate() {
                let terms = x.iter().zip(&weights).map(|(x, weight)| x * weight);
                let expected = terms.clone().sum::<f64>() + bias.as_ref().map_or(0.0, |bias| bias[col].into());
                let (got, bound) = (out[row * n + col], 2e-6 * (1.0 + terms.map(f64::abs).sum::<f64>()));
                let Self { kind, bits, block, shape, .. } = self;
                assert!(
                    (f64::from(got) - expected).abs() <= bound,
                    "{}, {kind:?}, {bits} bits in blocks of {block}, {m} x {shape:?}: {got} is not {expected}",
                    kernel.name
                );
            }
        }
    }
}

fn schemes() -> impl Iterator<Item = (Kind, usize)> {
    let uniform = [Kind::Centered, Kind::ZeroPoints, Kind::Offsets].into_iter();
    uniform.flat_map(|kind| [2, 4, 8].map(|bits| (kind, bits))).chain([(Kind::Table, 4)])
}

fn modes(kind: Kind) -> &'static [Mode] {
    &[Mode::Exact, Mode::Transposed, Mode::Rounded]
        [..if matches!(kind, Kind::Centered | Kind::ZeroPoints) { 3 } else { 2 }]
}

#[test]
fn every_remainder_of_rows_and_columns_is_right() {
    for (kernel, (kind, bits)) in Kernel::all().into_iter().flat_map(|kernel| schemes().map(move |it| (kernel, it))) {
        for n in 1..=35 {
            let case = Case::new(kind, bits, [16, 32, 48, 128][n % 4], [n, [1, 16, 37, 96, 161][n % 5]]);
            modes(kind).iter().for_each(|&mode| case.check(kernel, mode, 1 + n % 13, n % 3));
        }
    }
}

#[test]
fn products_of_many_pieces_and_tasks_are_right() {
    for (kernel, (kind, bits)) in Kernel::all().into_iter().flat_map(|kernel| schemes().map(move |it| (kernel, it))) {
        for (layout, (m, block, shape)) in
            [(3, 512, [130, 1100]), (14, 16, [300, 600]), (530, 32, [70, 40])].into_iter().enumerate()
        {
            let case = Case::new(kind, bits, block, shape);
            modes(kind).iter().for_each(|&mode| case.check(kernel, mode, m, (layout + bits / 4) % 3));
        }
    }
}

#[test]
fn no_sum_saturates_at_the_extremes() {
    for (kernel, bits) in Kernel::all().into_iter().flat_map(|kernel| [2, 4, 8].map(|bits| (kernel, bits))) {
        for (byte, sign) in [(0, 1.0), (0, -1.0), (255, 1.0), (255, -1.0)] {
            let mut case = Case::new(Kind::Centered, bits, 256, [1, 512]);
            case.codes.fill(byte);
            case.scales.fill(1.0);
            let out = case.multiply(kernel, Mode::Rounded, &[127.0 * sign; 512], None, 0);
            assert_eq!(f64::from(out[0]), 512.0 * 127.0 * f64::from(sign) * case.element(0, 0), "{}", kernel.name);
        }
    }
}

#[test]
fn a_rounded_row_does_not_depend_on_the_others() {
    for kernel in Kernel::all() {
        let (case, mut x) = (Case::new(Kind::ZeroPoints, 4, 32, [40, 100]), reals(1300, 0));
        (x[150], x[250], x[350]) = (f32::NAN, f32::INFINITY, 1e30);
        x[400..500].fill(0.0);
        let all = case.multiply(kernel, Mode::Rounded, &x, None, 2);
        for (row, (x, among)) in x.chunks(100).zip(all.chunks(40)).enumerate() {
            let alone = case.multiply(kernel, Mode::Rounded, x, None, 0);
            match row {
                1 | 2 => assert!(alone.iter().chain(among).all(|y| y.is_nan())),
                4 => assert_eq!([&alone[..], among], [[0.0; 40]; 2]),
                _ => assert_eq!(alone, among),
            }
        }
    }
}
