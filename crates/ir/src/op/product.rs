//! Matrix products and the linear layer: their shape rules, cost and decomposition.

use super::checks::{is_defined_for, per_element, same_dtype, same_float};
use super::sketch::Expr;
use crate::{DType, Few, Result, Shape, TensorType, bail, ensure, error};

pub(super) fn matmul(a: &TensorType, b: &TensorType) -> Result<TensorType> {
    is_defined_for(a.dtype, a.dtype != DType::Bool)?;
    Ok(TensorType::new(product_dtype(&[a, b], same_dtype)?, matmul_shape(&a.shape, &b.shape)?))
}

pub(super) fn integer_matmul(a: &TensorType, b: &TensorType, bias: &[&TensorType]) -> Result<TensorType> {
    let are_bytes = [a, b].iter().all(|factor| matches!(factor.dtype, DType::U8 | DType::I8));
    ensure!(are_bytes, DType, "needs uint8 or int8 tensors, not {} and {}", a.dtype, b.dtype);
    let shape = matmul_shape(&a.shape, &b.shape)?;
    for bias in bias {
        let suits = bias.dtype == DType::I32 && bias.shape.may_equal(&shape[shape.len() - 1..]);
        ensure!(suits, Value, "the bias {bias} does not suit the sums {shape}");
    }
    Ok(TensorType::new(DType::I32, shape))
}

pub(super) fn linear(x: &TensorType, weight: &TensorType, bias: &[&TensorType]) -> Result<TensorType> {
    let operands: Few<_> = [x, weight].into_iter().chain(bias.iter().copied()).collect();
    Ok(TensorType::new(product_dtype(&operands, same_float)?, linear_shape(&x.shape, &weight.shape, bias)?))
}

/// Each element of the result sums a row of the left factor.
#[inline]
pub(super) fn cost(left: &TensorType, result: &TensorType) -> usize {
    per_element(result, &left.shape[left.rank().saturating_sub(1)..])
}

pub(super) fn decompose_linear<'a>(x: Expr<'a>, weight: Expr<'a>, bias: &[Expr<'a>]) -> Expr<'a> {
    let (shape, last) = (x.shape(), x.ty().rank() - 1);
    let rows = x.reshape([Shape::product(&shape[..last]), shape[last].clone()]);
    let product = rows.matmul(weight.transposed()).reshape(shape.with(last, weight.shape()[0].clone()));
    bias.iter().fold(product, |sum, &bias| sum + bias)
}

/// The dtype that `check` finds for the operands, except that a float32 left factor may meet a matrix in half
/// precision, and a bfloat16 left factor a float32 matrix. That matrix is then rounded to bfloat16, but the bias and
/// the result stay float32. Only passes for the CPU make such products, so no other provider sees one.
fn product_dtype(inputs: &[&TensorType], check: fn(&[&TensorType]) -> Result<DType>) -> Result<DType> {
    match inputs {
        [x, weight, bias @ ..] if x.dtype == DType::F32 && weight.dtype.is_half() && weight.rank() == 2 => {
            check(&[&[*x], bias].concat())
        }
        [x, rest @ ..] if x.dtype == DType::BF16 && rest[0].dtype == DType::F32 && rest[0].rank() == 2 => check(rest),
        _ => check(inputs),
    }
}

fn matmul_shape(a: &Shape, b: &Shape) -> Result<Shape> {
    let ([a_batch @ .., rows, depth], [b_batch @ .., b_depth, columns]) = (a.as_slice(), b.as_slice()) else {
        bail!(Value, "shapes {a} and {b} must both have at least 2 dimensions");
    };
    ensure!(
        depth.may_equal(b_depth),
        Value,
        "shapes {a} and {b} do not fit: the first has {depth} columns, but the second has {b_depth} rows"
    );
    let batch = Shape::from(a_batch).broadcast(&b_batch.into());
    let mut shape = batch.map_err(|_| error!(Value, "the leading axes of shapes {a} and {b} do not broadcast"))?;
    shape.extend([rows.clone(), columns.clone()]);
    Ok(shape)
}

fn linear_shape(x: &Shape, weight: &Shape, bias: &[&TensorType]) -> Result<Shape> {
    let ([.., features], [outputs, inputs]) = (x.as_slice(), weight.as_slice()) else {
        bail!(Value, "needs an input (..., in) and a weight (out, in), not {x} and {weight}");
    };
    ensure!(
        features.may_equal(inputs),
        Value,
        "the weight {weight} needs {inputs} features on the last axis, but the input {x} has {features}"
    );
    for bias in bias {
        ensure!(bias.shape.may_equal(&weight[..1]), Value, "the bias {} does not suit the weight {weight}", bias.shape);
    }
    Ok(x.with(x.len() - 1, outputs.clone()))
}
