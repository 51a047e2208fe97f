//! An activation or a transposition, joined to its neighbour.

use pelton_ir::Activation;
use pelton_ops::recurrent::Function;

use super::{plus_bias, standard};
use crate::ops::activation::named;
use crate::ops::prelude::*;
use crate::ops::product::{scaled, times_weight};

pub const OPERATORS: &[Operator] = &[
    op("BiasGelu", 2..=2, |_| gelu(Activation::Gelu)),
    op("FastGelu", 1..=2, |_| gelu(Activation::GeluTanh)),
    op("FusedConv", 2..=4, conv),
    op("FusedGemm", 2..=3, gemm),
    op("FusedMatMul", 2..=2, product),
    op("Gelu", 1..=1, |_| gelu(Activation::Gelu)),
    op("QuickGelu", 1..=1, |a| {
        let alpha = a.float_or("alpha", 1.702);
        one(move |c| pelton_ops::activation::swish(&c.tensor(0)?, alpha))
    }),
];

fn gelu(form: Activation) -> Lowering {
    one(move |c| plus_bias(c.tensor(0)?, c, 1)?.activation(form))
}

fn activation(a: &Attributes<'_>, alpha: Option<f64>, beta: Option<f64>) -> Function {
    named(a, &a.text("activation").unwrap_or_else(|| "Affine".into()), || alpha, || beta)
}

fn conv(a: &Attributes<'_>) -> Lowering {
    let (conv, parameters) = (standard("Conv", a), a.floats("activation_params").unwrap_or_default());
    let function = activation(a, parameters.first().copied(), parameters.get(1).copied());
    one(move |c| {
        let y = conv(c, c.inputs.clone())?;
        function(&c.optional(3)?.map_or(Ok(y.clone()), |residual| y.add(residual))?)
    })
}

fn gemm(a: &Attributes<'_>) -> Lowering {
    let second = a.float("activation_beta").or_else(|| a.float("activation_gamma"));
    let (gemm, function) = (standard("Gemm", a), activation(a, a.float("activation_alpha"), second));
    one(move |c| function(&gemm(c, c.inputs.clone())?))
}

fn product(a: &Attributes<'_>) -> Lowering {
    let [turns_a, turns_b, rotates_a, rotates_b] =
        ["transA", "transB", "transBatchA", "transBatchB"].map(|name| a.flag(name));
    let alpha = a.float_or("alpha", 1.0);
    one(move |c| {
        let rotated = |x: Tensor| x.move_axis(0, x.axis(-2)?);
        let x = if rotates_a { rotated(c.tensor(0)?)? } else { c.tensor(0)? };
        let weight = if rotates_b { rotated(c.tensor(1)?)?.into() } else { c.value(1)?.clone() };
        let x = if turns_a && x.rank() > 1 { x.transposed()? } else { x };
        scaled(times_weight(&x, &weight, turns_b && weight.shape()?.len() > 1)?, alpha)
    })
}
