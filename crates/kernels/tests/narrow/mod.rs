//! Convolutions of bytes and of bfloat16 against their definition.

use bytemuck::cast_slice_mut;
use half::bf16;
use pelton_gemm::Requantizer;
use pelton_gemm::formats::Pair;
use pelton_kernels::conv::integer::{self, Packed};

use super::*;

pub fn check(geometry: &Geometry) {
    // Weights of seven bits take another kernel on processors without VNNI.
    for divisor in [1, 2] {
        check_bytes(geometry, divisor);
    }
    check_bfloat16(geometry);
}

/// Half of the bytes are extremes, so that a kernel which saturates is found out.
fn bytes(len: usize) -> Vec<i8> {
    let byte = |at: usize| match at.wrapping_mul(2_654_435_761) >> 13 {
        bits if bits & 256 == 0 => bits as i8,
        bits => [i8::MIN, i8::MAX][bits & 1],
    };
    (len..2 * len).map(byte).collect()
}

fn check_bytes(geometry: &Geometry, divisor: i8) {
    let ([signed, mut w, _], zero) = (operand_lens(geometry).map(bytes), -37);
    w.iter_mut().for_each(|weight| *weight /= divisor);
    let bias: Vec<_> = (0..geometry.groups * geometry.group_outputs).map(|at| at as i32 * 1000 - 5).collect();
    let mut expected: Vec<_> = bias.iter().copied().cycle().take(geometry.output_len()).collect();
    for_each_term(geometry, |input, weight, output| {
        expected[output] += (i32::from(signed[input]) - i32::from(zero)) * i32::from(w[weight]);
    });
    let (packed, mut sums) = (Packed::new(geometry, dense(geometry, &w)).unwrap(), vec![99; expected.len()]);
    integer::convolve(geometry, (&signed, zero), &packed, &bias, None, Target::Sums(cast_slice_mut(&mut sums)))
        .unwrap();
    assert!(sums == expected, "the sums of signed bytes are wrong for {geometry:?}");

    let shifted = |byte: i8| (i16::from(byte) + 128) as u8;
    let unsigned: Vec<_> = signed.iter().copied().map(shifted).collect();
    sums.fill(99);
    integer::convolve(
        geometry,
        (&unsigned, shifted(zero)),
        &packed,
        &bias,
        None,
        Target::Sums(cast_slice_mut(&mut sums)),
    )
    .unwrap();
    assert!(sums == expected, "the sums of unsigned bytes are wrong for {geometry:?}");

    // Some of these factors give ties, and others saturate.
    let factors: Vec<_> = (0..bias.len()).map(|at| [1.0 / 1024.0, 0.000_37, -0.004, 0.5][at % 4]).collect();
    for (level, levels @ [low, high]) in [(31.0, [0.0, 255.0]), (-100.0, [-128.0, 127.0])] {
        let round = |(&sum, factor): (&i32, &f32)| ((sum as f32 * factor).round_ties_even() + level).clamp(low, high);
        let rounded = expected.iter().zip(factors.iter().cycle()).map(|sum| round(sum) as i32 as u8);
        let mut bytes = vec![99; expected.len()];
        let target = Target::Bytes(Requantizer::new(&factors, level, levels).unwrap(), &mut bytes);
        integer::convolve(geometry, (&signed, zero), &packed, &bias, None, target).unwrap();
        assert!(rounded.eq(bytes), "the levels {levels:?} are wrong for {geometry:?}");
    }
}

fn check_bfloat16(geometry: &Geometry) {
    let operands = operand_lens(geometry).map(|len| bytes(len).into_iter().map(|byte| f32::from(byte % 8)).collect());
    let [y, dx, dw] = by_definition::<f32>(geometry, &operands);
    let [x, w, g] = operands.map(|values| values.into_iter().map(bf16::from_f32).collect::<Vec<_>>());
    for (is_backward, source, expected) in [(false, &x, y), (true, &g, dx)] {
        let [mut in_pairs, mut widened] = [(); 2].map(|()| vec![99.0; expected.len()]);
        let filters = conv::pack_narrow::<_, Pair>(geometry, is_backward, dense(geometry, &w)).unwrap();
        let pairs = Source::narrow(geometry, source, bf16::ZERO);
        conv::convolve(geometry, is_backward, pairs, &filters, Extras::default(), Target::Sums(&mut in_pairs)).unwrap();
        let filters = conv::pack_narrow::<_, f32>(geometry, is_backward, dense(geometry, &w)).unwrap();
        let floats = Source::narrow(geometry, source, bf16::ZERO);
        conv::convolve(geometry, is_backward, floats, &filters, Extras::default(), Target::Sums(&mut widened)).unwrap();
        assert!(widen(&in_pairs) == expected && widened == in_pairs, "{geometry:?}, backward: {is_backward}");
    }
    let mut gradient = vec![99.0; dw.len()];
    conv::weight_gradient_in_pairs(geometry, &x, &g, &mut gradient).unwrap();
    assert!(widen(&gradient) == dw, "the weight gradient is wrong for {geometry:?}");
}
