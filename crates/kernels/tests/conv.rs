//! Convolutions and their gradients against their definition, in `f64`.

mod guarded;
mod narrow;
mod winograd;

use std::sync::Mutex;

use pelton_gemm::{Epilogue, Extras, Float, Patch};
use pelton_kernels::conv::{self, Axis, Geometry, Source, Target, Weights};
use pelton_runtime::pool;
use proptest::prelude::*;

fn axis(input: usize, kernel: usize, stride: usize, dilation: usize, [before, after]: [usize; 2]) -> Axis {
    let output = (input + before + after).checked_sub((kernel - 1) * dilation + 1).map_or(0, |room| room / stride + 1);
    Axis { input, output, kernel, stride, dilation, padding: before }
}

fn square(batch: usize, [groups, group_inputs, group_outputs]: [usize; 3], axis: Axis) -> Geometry {
    Geometry { batch, groups, group_inputs, group_outputs, axes: [Axis::UNIT, axis, axis] }
}

fn dense<'a, T>(geometry: &Geometry, data: &'a [T]) -> Weights<'a, T> {
    let [d, h, w] = geometry.axes.map(|axis| axis.kernel);
    Weights { data, strides: [geometry.group_inputs * d * h * w, d * h * w, h * w, w, 1] }
}

/// Calls `term` with the indices of the input, the weight and the output of every product in the convolution.
fn for_each_term(geometry: &Geometry, mut term: impl FnMut(usize, usize, usize)) {
    let Geometry { batch, groups, group_inputs, group_outputs, axes } = *geometry;
    let mut links: Vec<_> = (0..batch).map(|image| (image, 0, image)).collect();
    for axis in axes {
        let pairs = || (0..axis.output).flat_map(|o| (0..axis.kernel).map(move |k| (o, k)));
        let extend = |(input, tap, output): (usize, usize, usize)| {
            pairs().filter_map(move |(o, k)| {
                let i = (o * axis.stride + k * axis.dilation).checked_sub(axis.padding).filter(|&i| i < axis.input)?;
                Some((input * axis.input + i, tap * axis.kernel + k, output * axis.output + o))
            })
        };
        links = links.into_iter().flat_map(extend).collect();
    }
    let taps: usize = axes.iter().map(|axis| axis.kernel).product();
    for (input, tap, output) in links {
        for o in 0..groups * group_outputs {
            for i in 0..group_inputs {
                let x = (input * groups + o / group_outputs) * group_inputs + i;
                term(x, (o * group_inputs + i) * taps + tap, output * groups * group_outputs + o);
            }
        }
    }
}

fn widen<T: Float>(values: &[T]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

/// The output, the input gradient and the weight gradient.
fn by_definition<T: Float>(geometry: &Geometry, operands: &[Vec<T>; 3]) -> [Vec<f64>; 3] {
    let [x, w, g] = operands.each_ref().map(|values| widen(values));
    let [mut y, mut dx, mut dw] = [&g, &x, &w].map(|like| vec![0.0; like.len()]);
    for_each_term(geometry, |input, weight, output| {
        y[output] += x[input] * w[weight];
        dx[input] += g[output] * w[weight];
        dw[weight] += g[output] * x[input];
    });
    [y, dx, dw]
}

fn all_three<T: Float + From<i8>>(geometry: &Geometry, [x, w, g]: &[Vec<T>; 3], bias: Option<&[T]>) -> [Vec<T>; 3] {
    let [mut y, mut dx, mut dw] = [g, x, w].map(|like| vec![T::from(99); like.len()]);
    for (is_backward, source, bias, target) in [(false, x, bias, &mut y), (true, g, None, &mut dx)] {
        let (filters, extras) =
            (conv::pack(geometry, is_backward, dense(geometry, w)).unwrap(), Extras { bias, ..Extras::default() });
        conv::convolve(geometry, is_backward, Source::plain(source), &filters, extras, Target::Sums(target)).unwrap();
    }
    conv::weight_gradient(geometry, x, g, &mut dw).unwrap();
    [y, dx, dw]
}

fn operand_lens(geometry: &Geometry) -> [usize; 3] {
    [geometry.input_len(), geometry.weight_len(), geometry.output_len()]
}

/// The operands are small integers, whose sums are exact in any order.
fn check<T: Float + From<i8>>(geometry: &Geometry) {
    let integers = |len: usize| -> Vec<T> {
        (len..2 * len).map(|at| T::from((at.wrapping_mul(2_654_435_761) >> 13) as i8 % 8)).collect()
    };
    let (operands, bias) = (operand_lens(geometry).map(integers), integers(geometry.groups * geometry.group_outputs));
    let [mut y, dx, dw] = by_definition(geometry, &operands);
    y.iter_mut().zip(widen(&bias).iter().cycle()).for_each(|(sum, bias)| *sum += bias);
    let found = all_three(geometry, &operands, Some(&bias));
    for ((name, expected), found) in [("output", y), ("input gradient", dx), ("weight gradient", dw)].iter().zip(found)
    {
        assert!(widen(&found) == *expected, "the {name} is wrong for {geometry:?}");
    }
}

/// An epilogue that does what [`numbered`] does.
fn numbering(channels: usize) -> impl Fn(Patch) + Sync {
    move |patch| {
        for (down, row) in patch.rows.enumerate() {
            for (across, col) in patch.cols.clone().enumerate() {
                // SAFETY: the patch is lent to the epilogue, and its rows are `stride` apart.
                let sum = unsafe { &mut *patch.start.cast::<f32>().add(down * patch.stride + across) };
                *sum = -*sum + (row * channels + col) as f32 / 1024.0;
            }
        }
    }
}

fn numbered(sums: &[f32]) -> Vec<f32> {
    sums.iter().enumerate().map(|(at, sum)| -sum + at as f32 / 1024.0).collect()
}

/// The epilogue sees each final sum once, in its place, whether or not the sums are stored.
fn check_epilogue(geometry: &Geometry) {
    let [x, w, g] = operand_lens(geometry).map(|len| (0..len).map(|at| (at as f32).sin()).collect::<Vec<_>>());
    for (is_backward, source, len) in [(false, &x, g.len()), (true, &g, x.len())] {
        let channels = geometry.groups * if is_backward { geometry.group_inputs } else { geometry.group_outputs };
        let filters = conv::pack(geometry, is_backward, dense(geometry, &w)).unwrap();
        let convolve = |epilogue: Option<Epilogue>, target: Target<f32>| {
            let extras = Extras { epilogue, ..Extras::default() };
            conv::convolve(geometry, is_backward, Source::plain(source), &filters, extras, target).unwrap();
        };
        let [mut plain, mut finished] = [(); 2].map(|()| vec![f32::NAN; len]);
        convolve(None, Target::Sums(&mut plain));
        convolve(Some(&numbering(channels)), Target::Sums(&mut finished));
        assert!(finished == numbered(&plain), "{geometry:?}, backward: {is_backward}");

        let seen = Mutex::new(vec![(0, 0.0); len]);
        let collect = |patch: Patch| {
            let mut seen = seen.lock().unwrap();
            for (down, row) in patch.rows.enumerate() {
                for (across, col) in patch.cols.clone().enumerate() {
                    let (visits, sum) = &mut seen[row * channels + col];
                    // SAFETY: as in `numbering`.
                    (*visits, *sum) =
                        (*visits + 1, unsafe { *patch.start.cast::<f32>().add(down * patch.stride + across) });
                }
            }
        };
        convolve(Some(&collect), Target::Transient);
        assert!(seen.into_inner().unwrap().iter().zip(plain).all(|(seen, sum)| *seen == (1, sum)), "{geometry:?}");
    }
}

fn any_axis() -> impl Strategy<Value = Axis> {
    let general = (1..8usize, 1..4usize, 1..5usize, 1..4usize, [0..4usize, 0..4usize]);
    let unpadded = (3..8usize, 1..4usize, 1..4usize);
    prop_oneof![
        3 => general.prop_map(|(input, kernel, stride, dilation, pads)| axis(input, kernel, stride, dilation, pads)),
        2 => unpadded.prop_map(|(input, kernel, stride)| axis(input, kernel, stride, 1, [0, 0])),
        2 => Just(Axis::UNIT),
    ]
}

fn any_channels() -> impl Strategy<Value = [usize; 3]> {
    let count = || prop::sample::select(vec![1, 2, 3, 8, 16, 17, 33]);
    prop_oneof![
        3 => (1..5usize, count(), count()).prop_map(Into::into),
        1 => count().prop_map(|groups| [groups, 1, 1]),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn small_geometries(batch in 1..3usize, channels in any_channels(), axes in [any_axis(), any_axis(), any_axis()]) {
        let geometry = Geometry { axes, ..square(batch, channels, Axis::UNIT) };
        check::<f32>(&geometry);
        check::<f64>(&geometry);
        narrow::check(&geometry);
        check_epilogue(&geometry);
    }
}

fn large_geometries() -> [Geometry; 16] {
    let line = |channels, axis| Geometry { axes: [Axis::UNIT, Axis::UNIT, axis], ..square(2, channels, axis) };
    [
        square(3, [1, 3, 16], axis(37, 3, 1, 1, [1, 1])),
        square(5, [1, 16, 16], axis(21, 3, 1, 1, [1, 1])),
        square(2, [2, 80, 3], axis(12, 3, 2, 1, [1, 0])),
        square(2, [1, 4, 80], axis(12, 5, 2, 1, [2, 2])),
        square(3, [1, 40, 50], axis(9, 1, 1, 1, [0, 0])),
        square(9, [1, 32, 64], axis(15, 3, 2, 1, [1, 1])),
        square(1, [1, 150, 270], axis(5, 3, 1, 1, [1, 1])),
        square(2, [1, 700, 70], axis(7, 1, 2, 1, [0, 0])),
        square(2, [3, 70, 20], axis(9, 3, 1, 5, [5, 5])),
        square(2, [300, 1, 1], axis(26, 3, 1, 1, [1, 1])),
        square(5, [20, 1, 1], axis(31, 2, 2, 1, [0, 0])),
        square(1, [40, 1, 1], axis(23, 7, 2, 1, [3, 3])),
        square(2, [35, 1, 1], axis(14, 5, 1, 2, [4, 1])),
        line([1, 5, 7], axis(3000, 4, 1, 700, [2100, 0])),
        line([1, 2, 3], axis(5, 2, 1 << 40, 1, [1 << 41, 1 << 41])),
        line([1, 16, 2], axis(9000, 9000, 1, 1, [1, 1])),
    ]
}

#[test]
fn geometries_that_span_regions_and_blocks() {
    for geometry in large_geometries() {
        check::<f32>(&geometry);
        check::<f64>(&geometry);
        narrow::check(&geometry);
        check_epilogue(&geometry);
    }
}

#[test]
fn empty_operands() {
    let padded = axis(4, 3, 1, 1, [1, 1]);
    let only_padding = axis(0, 1, 1, 1, [1, 1]);
    for (batch, channels, axis) in
        [(0, [1, 2, 2], padded), (1, [1, 0, 2], padded), (1, [1, 2, 0], padded), (1, [1, 2, 2], only_padding)]
    {
        check::<f32>(&square(batch, channels, axis));
        narrow::check(&square(batch, channels, axis));
        check_epilogue(&square(batch, channels, axis));
    }
}

#[test]
fn padding_is_zero_even_against_an_infinite_weight() {
    let geometry =
        Geometry { axes: [Axis::UNIT, Axis::UNIT, axis(2, 2, 1, 1, [1, 0])], ..square(1, [1; 3], Axis::UNIT) };
    let mut output = [0.0f32; 2];
    let filters = conv::pack(&geometry, false, dense(&geometry, &[f32::INFINITY, 1.0])).unwrap();
    conv::convolve(
        &geometry,
        false,
        Source::plain(&[1.0, 1.0]),
        &filters,
        Extras::default(),
        Target::Sums(&mut output),
    )
    .unwrap();
    assert!(output[0].is_nan() && output[1] == f32::INFINITY);
}

#[test]
fn bits_do_not_depend_on_the_thread_count() {
    for geometry in large_geometries() {
        let operands = operand_lens(&geometry).map(|len| (0..len).map(|at| (at as f32).sin()).collect());
        let results = [1, 2, 7].map(|threads| {
            pool::set_threads(threads);
            all_three(&geometry, &operands, None)
        });
        assert!(results.iter().all(|result| *result == results[0]), "{geometry:?}");
    }
}
