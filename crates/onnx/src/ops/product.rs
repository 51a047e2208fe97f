//! Matrix products and determinants.

use std::ops::Range;

use pelton_ir::Extreme;

use super::chunks::checkpointed;
use super::limits::check_steps;
use super::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("Det", 1..=1, |_| one(determinant)),
    op("Einsum", 1..=ANY, |a| {
        let equation = a.required("equation", Attributes::text);
        one(move |c| {
            c.tensors().and_then(|operands| {
                let result = pelton_tensor::ops::einsum(&equation, &operands)?;
                if result.dtype().is_float() { Ok(result) } else { result.astype(operands[0].dtype()) }
            })
        })
    }),
    op("Gemm", 2..=3, gemm),
    op("GroupedMatMul", 3..=4, grouped),
    op("MatMul", 2..=2, |_| one(|c| times_weight(&c.tensor(0)?, c.value(1)?, false))),
];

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
        let (x, weight) = (c.tensor(0)?, c.value(1)?);
        ensure!(weight.shape()?.len() == 2, Value, "B must be a matrix, not of shape {}", weight.shape()?);
        let product =
            scaled(times_weight(&if turns_a && x.rank() > 1 { x.transposed()? } else { x }, weight, turns_b)?, alpha)?;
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

fn determinant(c: &Call<'_>) -> Result<Tensor> {
    let x = c.tensor(0)?;
    let [batch @ .., rows, columns] = x.shape().as_slice() else { bail!(Value, "shape {} is no matrix", x.shape()) };
    ensure!(
        trace::are_equal(std::slice::from_ref(rows), std::slice::from_ref(columns)),
        Value,
        "the matrices of shape {} are not square",
        x.shape()
    );
    let matrices = x.merge_axes(0..batch.len())?;
    let ones = Tensor::full(TensorType::new(x.dtype(), &matrices.shape()[..1]), 1)?;
    eliminated(&[ones, matrices], 1..check_steps(rows, "rows")? as i64 + 1)?[0].reshape(batch)
}

/// Steps of Gaussian elimination, with the largest element of each column as the pivot. The state is the product of the
/// pivots and the matrices that are left, whose sizes go down through `lens`.
fn eliminated(state: &[Tensor], lens: Range<i64>) -> Result<Vec<Tensor>> {
    const MOST_TAPED: i64 = 16;
    let (mut product, mut rest) = (state[0].clone(), state[1].clone());
    // The tape would keep a matrix for each step. This way it keeps one for each halving.
    if rest.requires_grad() && lens.end - lens.start > MOST_TAPED {
        let (start, middle, end) = (lens.start, (lens.start + lens.end) / 2, lens.end);
        let halfway = checkpointed(state, move |state| eliminated(state, middle..end))?;
        return eliminated(&halfway, start..middle);
    }
    for len in lens.rev() {
        let best = rest.part(2, Size::ZERO, Size::ONE)?.abs()?.arg_reduce(Extreme::Max, 1, true)?;
        let (row, others) = (rest.take_along_axis(&best, 1)?, arange(len - 1)?.add(1)?.along_axis(1, 3)?);
        let others = rest.take_along_axis(&others.unless(&others.eq(&best)?, 0)?, 1)?;
        let pivot = row.part(2, Size::ZERO, Size::ONE)?;
        product = product.mul(pivot.unless(&best.ne(0)?, pivot.neg()?)?.flat()?)?;
        let factors = others.part(2, Size::ZERO, Size::ONE)?.div(pivot.unless(&pivot.eq(0)?, 1)?)?;
        rest = others.sub(factors.mul(row)?)?.part(2, Size::ONE, len - 1)?;
    }
    Ok(vec![product, rest])
}
