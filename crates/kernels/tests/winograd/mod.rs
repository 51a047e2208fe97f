//! Winograd's method, whose sums are not exact even for integers.

use pelton_kernels::conv::winograd::{self, Winograd};

use super::*;

/// Of an error, relative to the root mean square of the right values.
const TOLERANCE: f64 = 2e-5;

/// Of an error, relative to the sum of the magnitudes of the result's own terms.
const OWN_TOLERANCE: f64 = 5e-5;

fn noise(len: usize) -> Vec<f32> {
    (len..2 * len).map(|at| ((at * at % 7919) as f32).sin()).collect()
}

fn geometries() -> [Geometry; 7] {
    let plain = |input, pads| axis(input, 3, 1, 1, pads);
    let image =
        |batch, channels, rows, cols| Geometry { axes: [Axis::UNIT, rows, cols], ..square(batch, channels, rows) };
    [
        image(1, [1, 16, 16], plain(1, [1, 1]), plain(1, [1, 1])),
        image(5, [1, 16, 16], plain(16, [1, 1]), plain(16, [1, 1])),
        image(2, [1, 17, 83], plain(13, [0, 0]), plain(22, [2, 2])),
        image(3, [1, 70, 33], plain(18, [2, 0]), plain(15, [0, 3])),
        image(1, [1, 530, 20], plain(7, [1, 1]), plain(6, [1, 1])),
        image(1, [1, 20, 530], plain(3, [0, 0]), plain(9, [1, 1])),
        image(1, [1, 32, 32], plain(4, [1, 1]), plain(600, [1, 1])),
    ]
}

/// Also gives how many results came from the direct sum.
fn convolve(
    method: Winograd,
    (geometry, is_backward): (&Geometry, bool),
    [x, w, g]: &[Vec<f32>; 3],
    epilogue: Option<Epilogue>,
) -> (Vec<f32>, usize) {
    let (weights, (source, like)) = (dense(geometry, w), if is_backward { (g, x) } else { (x, g) });
    let (packed, mut out) = (method.pack(geometry, is_backward, weights).unwrap(), vec![99.0; like.len()]);
    let remainder = method.convolve((geometry, is_backward), [source, &packed], epilogue, &mut out).unwrap();
    let left = remainder.len();
    remainder.sum([source, &conv::pack(geometry, is_backward, weights).unwrap()], epilogue, &mut out).unwrap();
    (out, left)
}

fn all_three(method: Winograd, geometry: &Geometry, operands @ [x, w, g]: &[Vec<f32>; 3]) -> [Vec<f32>; 3] {
    let [y, dx] = [false, true].map(|is_backward| convolve(method, (geometry, is_backward), operands, None).0);
    let mut dw = vec![99.0; w.len()];
    winograd::weight_gradient(geometry, x, g, &mut dw).unwrap();
    [y, dx, dw]
}

fn check(geometry: &Geometry, operands: &[Vec<f32>; 3]) {
    let expected = by_definition(geometry, operands);
    for method in [Winograd::Two, Winograd::Four] {
        for (found, expected) in all_three(method, geometry, operands).iter().zip(&expected) {
            let squares = expected.iter().filter(|value| value.is_finite()).map(|value| value * value);
            let allowed = TOLERANCE * (squares.sum::<f64>() / expected.len() as f64).sqrt();
            for (found, &expected) in found.iter().map(|&found| f64::from(found)).zip(expected) {
                let agrees = found == expected || (found - expected).abs() <= allowed;
                assert!(
                    agrees || (found.is_nan() && expected.is_nan()),
                    "{found} for {expected}: {method:?}, {geometry:?}"
                );
            }
        }
    }
}

#[test]
fn both_sizes_follow_the_definition() {
    assert!(geometries().iter().any(|geometry| Winograd::choose(geometry, false) == Some(Winograd::Four)));
    geometries().iter().for_each(|geometry| check(geometry, &operand_lens(geometry).map(noise)));
}

#[test]
fn an_infinity_reaches_only_the_windows_that_hold_it() {
    let geometry = geometries()[1];
    for special in [f32::INFINITY, f32::NAN] {
        let mut operands = operand_lens(&geometry).map(noise);
        operands[0][16 * (5 * 16 + 6) + 3] = special;
        operands[2][16 * (3 * 256 + 9 * 16 + 9)] = -special;
        check(&geometry, &operands);
    }
}

/// Noise, with a few huge inputs and gradients, so that both methods have a share of the results.
fn with_fillers(geometry: &Geometry) -> [Vec<f32>; 3] {
    let mut operands = operand_lens(geometry).map(noise);
    for at in [0, 2] {
        operands[at].iter_mut().skip(500).step_by(7001).for_each(|value| *value = -1e9);
    }
    operands
}

fn check_against_own_terms(geometry: &Geometry, operands: &[Vec<f32>; 3], case: &str) {
    let magnitudes = operands.each_ref().map(|values| values.iter().map(|value| value.abs()).collect());
    let (expected, scales) = (by_definition(geometry, operands), by_definition(geometry, &magnitudes));
    for method in [Winograd::Two, Winograd::Four] {
        for (which, found) in all_three(method, geometry, operands).iter().enumerate() {
            for ((&found, expected), scale) in found.iter().zip(&expected[which]).zip(&scales[which]) {
                assert!(
                    (f64::from(found) - expected).abs() <= OWN_TOLERANCE * scale,
                    "{found} for {expected} from terms of {scale}: {case}, {method:?}, result {which}"
                );
            }
        }
    }
}

fn two_images() -> Geometry {
    square(2, [1, 16, 16], axis(14, 3, 1, 1, [1, 1]))
}

#[test]
fn a_filler_spoils_no_other_window() {
    assert_eq!(Winograd::choose(&two_images(), false), Some(Winograd::Four));
    type Region = fn([usize; 3]) -> bool;
    let regions: [(&str, Region); 5] = [
        ("rows", |[row, _, _]| row >= 9),
        ("columns of a channel", |[_, col, channel]| col >= 7 && channel == 3),
        ("a pixel", |[row, col, _]| (row, col) == (4, 3)),
        ("a number", |place| place == [7, 8, 15]),
        ("all but some pixels", |[row, col, _]| row % 5 + col % 5 > 0),
    ];
    for (name, is_filled) in regions {
        for (filler, operand) in
            [(-1e30, 0), (1e4, 2), (-1e3, 0), (300.0, 0), (100.0, 2), (30.0, 0), (0.0, 0), (0.0, 2)]
        {
            let mut operands = operand_lens(&two_images()).map(noise);
            let places = operands[operand].iter_mut().enumerate();
            places.filter(|(at, _)| is_filled([at / 224 % 14, at / 16 % 14, at % 16])).for_each(|(_, x)| *x = filler);
            check_against_own_terms(&two_images(), &operands, &format!("{filler} in {name} of operand {operand}"));
            operands[1].fill(1.0);
            check_against_own_terms(&two_images(), &operands, &format!("{filler} in {name}, under ones"));
        }
    }
    geometries()[2..6]
        .iter()
        .for_each(|geometry| check_against_own_terms(geometry, &with_fillers(geometry), "fillers"));
}

#[test]
fn a_small_tap_does_not_leak_its_input() {
    let kernels = [
        [0.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 0.0],
        [1.0, 0.0, -1.0, 2.0, 0.0, -2.0, 1.0, 0.0, -1.0],
        [1.0, 1.0, 1.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0],
        [1e-6, 1e-6, 1e3, 1e-6, 1e-6, 1e-6, 1e-6, 1e-6, 1e-6],
    ];
    for kernel in kernels {
        let mut operands = operand_lens(&two_images()).map(noise);
        let weights = operands[1].chunks_mut(9).enumerate();
        weights.for_each(|(at, taps)| taps.copy_from_slice(&if at % 17 == 0 { kernel } else { [0.0; 9] }));
        operands[0].iter_mut().for_each(|x| *x = x.max(0.0));
        check_against_own_terms(&two_images(), &operands, &format!("{kernel:?}"));
    }
}

#[test]
fn sums_of_subnormal_positive_terms_are_not_negative() {
    for scales in [[1e-43, 1e-2, 1e-2], [1e-2, 1e-2, 1e-43], [1e-22, 1e-22, 1e-23], [3e-45, 1e20, 1e20]] {
        let mut operands = operand_lens(&two_images()).map(noise);
        operands.iter_mut().zip(scales).for_each(|(all, scale)| all.iter_mut().for_each(|x| *x = x.abs() * scale));
        let results = all_three(Winograd::Four, &two_images(), &operands);
        assert!(results.iter().flatten().all(|&sum| sum >= 0.0), "{scales:?}");
    }
}

#[test]
fn only_the_tiles_beside_a_filler_take_the_direct_sum() {
    let (geometry, mut operands) = (two_images(), operand_lens(&two_images()).map(noise));
    let direct = |operands: &[Vec<f32>; 3]| convolve(Winograd::Four, (&geometry, false), operands, None).1;
    operands[0].iter_mut().for_each(|x| *x = x.max(0.0));
    assert_eq!(direct(&operands), 0);
    operands[0][16 * (5 * 14 + 5)] = 1e9;
    assert_eq!(direct(&operands), 4 * 4 * 16);
}

#[test]
fn the_epilogue_sees_each_sum_once() {
    for (geometry, is_backward) in geometries().iter().flat_map(|geometry| [(geometry, false), (geometry, true)]) {
        let operands = with_fillers(geometry);
        let number = numbering(if is_backward { geometry.group_inputs } else { geometry.group_outputs });
        for method in [Winograd::Two, Winograd::Four] {
            let run = |epilogue| convolve(method, (geometry, is_backward), &operands, epilogue).0;
            assert!(run(Some(&number)) == numbered(&run(None)), "{method:?}, {geometry:?}");
        }
    }
}

#[test]
fn bits_do_not_depend_on_the_thread_count() {
    for geometry in geometries() {
        let results = [1, 2, 7].map(|threads| {
            pool::set_threads(threads);
            all_three(Winograd::Four, &geometry, &with_fillers(&geometry))
        });
        assert!(results.iter().all(|result| *result == results[0]), "{geometry:?}");
    }
}
