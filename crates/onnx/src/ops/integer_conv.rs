//! Convolutions of quantized integers.

use std::slice::from_ref;

use pelton_ir::Convolution;

use super::prelude::*;
use super::quantized::{Quantized, quantize, with_gradient};
use super::sliding::Geometry;

pub const OPERATORS: &[Operator] = &[
    op("ConvInteger", 2..=4, |a| {
        let conv = IntegerConv::read(a);
        one(move |c| {
            check_parameters(c, 1, &[(2, "x_zero_point")], &[(3, "w_zero_point")])?;
            conv.sums(&Quantized::read(c, 0, 2)?, &Quantized::read(c, 1, 3)?, None)
        })
    }),
    op("QLinearConv", 8..=9, linear_conv),
];

pub struct IntegerConv {
    pub geometry: Geometry,
    pub groups: usize,
}

impl IntegerConv {
    pub fn read(a: &Attributes<'_>) -> Self {
        Self { geometry: Geometry::read(a), groups: a.count("group").unwrap_or(1) }
    }

    /// The convolution of `x` and the weight, each less its zero point, plus an int32 bias.
    pub fn sums(&self, x: &Quantized, weight: &Quantized, bias: Option<&Value>) -> Result<Value> {
        let kernel = self.geometry.kernel_of(&weight.integers)?;
        let conv = Convolution { axes: self.geometry.fit(&x.integers, &kernel, None)?.1.into(), groups: self.groups };
        let filters = &weight.integers.shape()[..1];
        let exact_bias = bias.map_or_else(|| zeros(DType::I32, filters), |bias| bias.tensor()?.flat())?;
        let sums = with_gradient(exact_sums(x, weight, &exact_bias, &conv)?, [x, weight], || {
            let filters = weight.centered(DType::F32, |zero| zero.along_axis(0, kernel.len() + 2))?;
            x.centered(DType::F32, Tensor::scalar)?.conv(&filters, None, conv.clone())
        })?;
        match bias.filter(|bias| bias.is_rounded()) {
            Some(bias) => {
                let levels = sums.levels()?.add(bias.levels()?.along_axis(1, kernel.len() + 2)?)?;
                sums.stored().clone().with_gradient_of(&levels)
            }
            None => Ok(sums),
        }
    }
}

fn exact_sums(x: &Quantized, weight: &Quantized, bias: &Tensor, conv: &Convolution) -> Result<Tensor> {
    let (bytes, filters) = (&x.integers, weight.integers.shape());
    let zero = x.zero.as_ref().map_or_else(|| bytes.number(0), |zero| zero.scalar()?.astype(bytes.dtype()))?;
    let (signed, weight_zero) = match weight.integers.dtype() {
        // Bytes wrap, so this gives each weight less 128.
        DType::U8 => {
            let zero = weight.zero.as_ref().map_or_else(|| bias.number(-128), |zero| zero.sub(128))?;
            (weight.integers.add(128)?.astype(DType::I8)?, Some(zero))
        }
        _ => (weight.integers.clone(), weight.zero.clone()),
    };
    let sums = bytes.integer_conv(&signed, &zero, bias, conv.clone())?;
    let Some(weight_zero) = weight_zero else { return Ok(sums) };
    // The weight's zero point comes in through the sum of each window, which all filters of a group share.
    let count = if conv.groups == 1 { Size::ONE } else { filters[0].clone() };
    let ones = Tensor::full(TensorType::new(DType::I8, filters.with(0, count.clone())), 1)?;
    let windows = bytes.integer_conv(&ones, &zero, &zeros(DType::I32, [count])?, conv.clone())?;
    sums.sub(windows.mul(weight_zero.along_axis(1, filters.len())?)?)
}

/// Checks that each of the `single` inputs has one number, and each of `by_filter` that or one for each filter.
fn check_parameters(c: &Call<'_>, weight: usize, single: &[(usize, &str)], by_filter: &[(usize, &str)]) -> Result<()> {
    let filters = c.value(weight)?.shape()?.first().cloned().unwrap_or(Size::ONE);
    for (parameters, wanted) in [(single, Size::ONE), (by_filter, filters)] {
        for &(input, name) in parameters {
            let count = c.optional(input)?.map_or(Size::ONE, |given| given.shape().element_count());
            let fits = count == Size::ONE || trace::are_equal(from_ref(&count), from_ref(&wanted));
            ensure!(fits, Value, "{name} has {count} numbers, not {wanted}");
        }
    }
    Ok(())
}

fn linear_conv(a: &Attributes<'_>) -> Lowering {
    let conv = IntegerConv::read(a);
    one(move |c| {
        let single = [(1, "x_scale"), (2, "x_zero_point"), (6, "y_scale"), (7, "y_zero_point")];
        check_parameters(c, 3, &single, &[(4, "w_scale"), (5, "w_zero_point")])?;
        let sums = conv.sums(&Quantized::read(c, 0, 2)?, &Quantized::read(c, 3, 5)?, c.get(8))?.levels()?;
        let (rank, zero) = (sums.rank(), c.tensor(7)?.scalar()?);
        let factor = c.tensor(1)?.scalar()?.mul(c.tensor(4)?.along_axis(1, rank)?)?.div(c.tensor(6)?.scalar()?)?;
        quantize(&sums.mul(factor)?, Some(&zero), zero.dtype())
    })
}
