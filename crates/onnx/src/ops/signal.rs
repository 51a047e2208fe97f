//! Fourier transforms, windows and mel filters.

use pelton_ops::fourier::{self, cosine_window, mel_filters};

use super::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("BlackmanWindow", 1..=1, |a| window(a, [0.42, 0.5, 0.08])),
    op("DFT", 1..=3, dft),
    op("HammingWindow", 1..=1, |a| match a.opset {
        ..29 => window(a, [25.0 / 46.0, 21.0 / 46.0, 0.0]),
        _ => window(a, [a.float_or("alpha", 0.54), a.float_or("beta", 0.46), 0.0]),
    }),
    op("HannWindow", 1..=1, |a| window(a, [0.5, 0.5, 0.0])),
    op("MelWeightMatrix", 5..=5, mel_weights),
    op("STFT", 2..=4, stft),
];

fn dft(a: &Attributes<'_>) -> Lowering {
    let (fixed, is_inverse, is_one_sided) =
        (a.int_or("axis", if a.opset < 20 { 1 } else { -2 }), a.flag("inverse"), a.flag("onesided"));
    one(move |c| {
        let axis = c.maybe(2, Call::int)?.unwrap_or(fixed);
        fourier::dft(&c.tensor(0)?, axis, c.maybe(1, Call::size)?, is_inverse, is_one_sided)
    })
}

fn stft(a: &Attributes<'_>) -> Lowering {
    let one_sided = a.flag_or("onesided", true);
    one(move |c| fourier::stft(&c.tensor(0)?, c.int(1)?, c.optional(2)?.as_ref(), c.maybe(3, Call::size)?, one_sided))
}

fn window(a: &Attributes<'_>, coefficients: [f64; 3]) -> Lowering {
    let (dtype, is_periodic) = (a.dtype("output_datatype").unwrap_or(DType::F32), a.flag_or("periodic", true));
    one(move |c| cosine_window(c.size(0)?, coefficients, is_periodic)?.astype(dtype))
}

fn mel_weights(a: &Attributes<'_>) -> Lowering {
    let dtype = a.dtype("output_datatype").unwrap_or(DType::F32);
    one(move |c| mel_filters(c.size(0)?, c.size(1)?, [c.tensor(2)?, c.tensor(3)?, c.tensor(4)?])?.astype(dtype))
}
