//! Matrix products and determinants.

use pelton_ops::determinant::determinant;
use pelton_ops::einsum::einsum;

use super::limits::check_steps;
use super::prelude::*;
use super::qdq;

pub const OPERATORS: &[Operator] = &[
    op("Det", 1..=1, |_| {
        one(|c| {
            let x = c.tensor(0)?;
            x.shape().iter().nth_back(1).map(|rows| check_steps(rows, "rows")).transpose()?;
            determinant(&x)
        })
    }),
    op("Einsum", 1..=ANY, |a| {
        let equation = a.required("equation", Attributes::text);
        one(move |c| {
            let result = einsum(&equation, c.tensors()?)?;
            if result.dtype().is_float() { Ok(result) } else { result.astype(c.tensor(0)?.dtype()) }
        })
    }),
    op("Gemm", 2..=3, gemm),
    op("GroupedMatMul", 3..=4, grouped),
    op("MatMul", 2..=2, |_| one(|c| times(c.value(0)?, c.value(1)?, false))),
];

fn times(x: &Value, weight: &Value, is_transposed: bool) -> Result<Value> {
    let in_floats = || Ok(times_weight(&x.tensor()?, weight, is_transposed)?.into());
    qdq::product(x, weight, is_transposed)?.map_or_else(in_floats, Ok)
}

/// `x @ weight`, or with the weight transposed.
pub fn times_weight(x: &Tensor, weight: &Value, is_transposed: bool) -> Result<Tensor> {
    let times = |x: &Tensor, weight: &Tensor| {
        let weight = if is_transposed { weight.transposed()? } else { weight.clone() };
        // Folding would keep a float32 copy of a weight in half precision, beside the one that the kernel packs.
        if x.is_traced() { trace::folding(0, || x.matmul(&weight)) } else { x.matmul(&weight) }
    };
    match weight {
        Value::Adapted { base, left, right } if base.rank() == 2 => {
            let (first, second) = if is_transposed { (right, left) } else { (left, right) };
            times(x, base)?.add(times(&times(x, first)?, second)?)
        }
        Value::Dequantized(value) if value.ty().rank() == 2 && x.rank() > 0 && x.dtype().is_float() => {
            match value.matrix(usize::from(is_transposed))? {
                Some(matrix) => matrix.multiply(x, None, false, false),
                None => times(x, &value.tensor()?),
            }
        }
        _ => times(x, &weight.tensor()?),
    }
}

/// Integers keep their dtype, whatever the factor.
pub fn scaled(x: Tensor, factor: f64) -> Result<Tensor> {
    match factor {
        1.0 => Ok(x),
        _ if x.dtype().is_float() => x.mul(factor),
        _ => x.astype(DType::F64)?.mul(factor)?.astype(x.dtype()),
    }
}

fn gemm(a: &Attributes<'_>) -> Lowering {
    let (alpha, beta, turns_a, turns_b) =
        (a.float_or("alpha", 1.0), a.float_or("beta", 1.0), a.flag("transA"), a.flag("transB"));
    one(move |c| {
        let (x, weight) = (c.value(0)?, c.value(1)?);
        ensure!(weight.shape()?.len() == 2, Value, "B must be a matrix, not of shape {}", weight.shape()?);
        let x = if turns_a && x.shape()?.len() > 1 { x.tensor()?.transposed()?.into() } else { x.clone() };
        let product = scaled(times(&x, weight, turns_b)?.tensor()?, alpha)?;
        let Some(bias) = c.optional(2)?.filter(|_| beta != 0.0) else { return Ok(product) };
        bias.shape().check_broadcasts_to(product.shape())?;
        product.add(scaled(bias, beta)?.astype(product.dtype())?)
    })
}

/// Each group multiplies only the rows that have chosen it.
fn grouped(a: &Attributes<'_>) -> Lowering {
    let is_transposed = a.flag("transB");
    one(move |c| {
        let (x, weights, choices) = (c.tensor(0)?, c.tensor(1)?, c.tensor(2)?);
        let ([groups, ..], [rows, each]) = (weights.sizes::<3>("the weights")?, choices.sizes("the indices")?);
        let x = x.reshape([&rows, &x.sizes::<2>("the input")?[1]])?;
        let width = &weights.shape()[if is_transposed { 1 } else { 2 }];
        let choices = choices.check_indices(groups.clone(), false)?.flat()?;
        let mut result = zeros(x.dtype(), [&choices.shape()[0], width])?;
        for group in 0..check_steps(&groups, "groups")? as i64 {
            let chosen = choices.eq(group)?.flat_nonzero()?;
            let own_rows = x.take(&chosen.floor_div(each.maximum(&Size::ONE))?, 0)?;
            let products = times_weight(&own_rows, &weights.at(0, group)?.into(), is_transposed)?;
            result = result.put_along_axis(&chosen.unsqueeze(1)?, products.into(), 0, pelton_ir::Combine::Replace)?;
        }
        let result = c.optional(3)?.map_or(Ok(result.clone()), |bias| result.add(bias.take(&choices, 0)?))?;
        result.split_axis(0, &[rows, each])
    })
}
