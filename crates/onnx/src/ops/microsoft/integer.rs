//! Products of 8-bit integers that give floats.

use pelton_ops::recurrent::{Kind, Projection};

use super::plus_bias;
use crate::ops::prelude::*;
use crate::ops::quantized::{Quantized, biased_sums, product, quantize, quantize_dynamically, real_product};
use crate::ops::recurrent::Layer;

pub const OPERATORS: &[Operator] = &[
    op("DynamicQuantizeLSTM", 12..=12, lstm).giving(3),
    op("DynamicQuantizeMatMul", 3..=5, |_| {
        one(|c| plus_bias(dynamic_product(&c.tensor(0)?, &Quantized::read(c, 1, 3)?, c.tensor(2)?)?, c, 4))
    }),
    op("MatMulIntegerToFloat", 4..=7, |_| {
        one(|c| {
            let factors = [&Quantized::read(c, 0, 4)?, &Quantized::read(c, 1, 5)?];
            plus_bias(real_product(factors, [c.tensor(2)?, c.tensor(3)?])?, c, 6)
        })
    }),
    op("QGemm", 6..=9, gemm),
];

fn dynamic_product(x: &Tensor, weight: &Quantized, weight_scale: Tensor) -> Result<Tensor> {
    let [integers, scale, zero] = quantize_dynamically(x)?;
    real_product([&Quantized::new(&integers, Some(zero.tensor()?))?, weight], [scale.tensor()?, weight_scale])
}

fn lstm(a: &Attributes<'_>) -> Lowering {
    let layer = Layer::read(a, Kind::Lstm { couples_gates: a.flag("input_forget") });
    several(move |c| {
        let [_, width, _] = c.tensor(2)?.sizes("R")?;
        let product = |own: &Projection, x: &Tensor| {
            let weight = Quantized::new(&own.weight.clone().into(), Some(own.quantization[1].clone()))?;
            let y = dynamic_product(x, &weight, own.quantization[0].clone())?;
            own.bias.as_ref().map_or(Ok(y.clone()), |bias| y.add(bias))
        };
        layer.run(c, &width, |input, direction| {
            let own = |input| c.tensor(input)?.at(0, direction);
            let quantization = vec![own(6 + 2 * input)?, own(7 + 2 * input)?];
            Ok(Projection { weight: own(input)?, bias: None, quantization, product })
        })
    })
}

fn gemm(a: &Attributes<'_>) -> Lowering {
    let (alpha, turns_a, turns_b) = (a.float_or("alpha", 1.0), a.flag("transA"), a.flag("transB"));
    a.require(a.has_input(7) == a.has_input(8), "y_scale and y_zero_point go together");
    one(move |c| {
        let factor = |input: usize, turns: bool| {
            c.tensor(input)?.sizes::<2>("a factor")?;
            Quantized::read(c, input, input + 2).and_then(|x| if turns { x.transposed() } else { Ok(x) })
        };
        let sums = biased_sums(&product(&factor(0, turns_a)?, &factor(3, turns_b)?)?, c.get(6), Ok)?;
        let scale = c.tensor(1)?.scalar()?.mul(alpha)?.mul(c.tensor(4)?)?;
        let Some(zero) = c.optional(8)? else { return Ok(sums.mul(scale)?.into()) };
        quantize(&sums.mul(scale.div(c.tensor(7)?.scalar()?)?)?, Some(&zero.scalar()?), zero.dtype())
    })
}
