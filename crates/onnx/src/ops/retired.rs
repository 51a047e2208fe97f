//! The experimental operators that ONNX dropped with opset 10. Early files still have them, and ONNX Runtime runs them.

use pelton_ops::activation::softplus;

use super::activation::{affine, scaled_tanh, with};
use super::movement::slice;
use super::moving::{FIRST, moving};
use super::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("Affine", 1..=1, |a| with((a.float_or("alpha", 1.0), a.float_or("beta", 0.0)), affine)),
    op("Crop", 1..=1, |a| moving(FIRST, crop(a))),
    op("DynamicSlice", 3..=4, |a| moving(FIRST, slice(a))),
    op("ImageScaler", 1..=1, image_scaler),
    op("ParametricSoftplus", 1..=1, |a| with(factors(a), |x, (alpha, beta)| softplus(&x.mul(beta)?)?.mul(alpha))),
    op("Scale", 1..=1, |a| with(a.float_or("scale", 1.0), |x, scale| x.mul(scale))),
    op("ScaledTanh", 1..=1, |a| with(factors(a), scaled_tanh)),
];

fn factors(a: &Attributes<'_>) -> (f64, f64) {
    (a.required("alpha", Attributes::float), a.required("beta", Attributes::float))
}

/// `border` is what goes on the left, top, right and bottom. A `scale` is the height and width that are kept instead.
fn crop(a: &Attributes<'_>) -> Lowering {
    let (border, kept) = (a.required("border", |a, name| a.counts(name, 0)), a.counts("scale", 0).unwrap_or_default());
    a.require(
        border.len() == 4 && matches!(kept.len(), 0 | 2),
        "Crop needs a border of 4 sizes, and a scale of 2 or none",
    );
    one(move |c| {
        let mut x = c.tensor(0)?;
        let [_, _, height, width] = x.sizes("the input")?;
        for (axis, len, before, after) in [(2, height, border[1], border[3]), (3, width, border[0], border[2])] {
            x = x.part(axis, before, kept.get(axis - 2).map_or(len - (before + after) as i64, |&len| len.into()))?;
        }
        Ok(x)
    })
}

fn image_scaler(a: &Attributes<'_>) -> Lowering {
    let (scale, bias) = (a.float_or("scale", 1.0), a.floats("bias").unwrap_or_default());
    one(move |c| {
        let x = c.tensor(0)?;
        let ([_, channels, _, _], scaled) = (x.sizes("the input")?, x.mul(scale)?);
        if bias.is_empty() {
            return Ok(scaled);
        }
        ensure!(channels.may_equal(&bias.len().into()), Value, "it has {} biases for {channels} channels", bias.len());
        scaled.add(Tensor::from_slice(&bias, [bias.len()])?.astype(x.dtype())?.along_axis(1, 4)?)
    })
}
