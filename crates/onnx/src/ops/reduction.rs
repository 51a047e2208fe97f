//! Reductions and running totals.

use pelton_ir::Extreme;
use pelton_ops::reduction::{limits, log_sum_exp, vector_norm};
use pelton_tensor::trace::Relation;

use super::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("ArgMax", 1..=1, |a| position_of(a, Extreme::Max)),
    op("ArgMin", 1..=1, |a| position_of(a, Extreme::Min)),
    op("CumProd", 2..=2, |a| running(a, Reduction::Prod)),
    op("CumSum", 2..=2, |a| running(a, Reduction::Sum)),
    op("ReduceL1", 1..=2, |a| reduce(a, None, |x, axes| sum(&x.abs()?, axes))),
    op("ReduceL2", 1..=2, |a| reduce(a, None, |x, axes| vector_norm(&x.as_real()?, axes, true, 2.0))),
    op("ReduceLogSum", 1..=2, |a| reduce(a, None, |x, axes| sum(x, axes)?.as_real()?.log())),
    op("ReduceLogSumExp", 1..=2, |a| reduce(a, None, |x, axes| log_sum_exp(&x.as_real()?, axes, true))),
    op("ReduceMax", 1..=2, |a| reduce(a, Some(Size::maximum), |x, axes| extreme(x, Reduction::Max, axes))),
    op("ReduceMean", 1..=2, |a| reduce(a, None, mean)),
    op("ReduceMin", 1..=2, |a| reduce(a, Some(Size::minimum), |x, axes| extreme(x, Reduction::Min, axes))),
    op("ReduceProd", 1..=2, |a| reduce(a, Some(|a, b| a * b), |x, axes| x.reduce(Reduction::Prod, axes, true))),
    op("ReduceSum", 1..=2, |a| reduce(a, Some(|a, b| a + b), sum)),
    op("ReduceSumSquare", 1..=2, |a| reduce(a, None, |x, axes| sum(&x.mul(x)?, axes))),
];

/// `formula` keeps the axes. `on_sizes` does the same for a vector of symbolic sizes.
fn reduce(
    a: &Attributes<'_>,
    on_sizes: Option<fn(&Size, &Size) -> Size>,
    formula: fn(&Tensor, Axes) -> Result<Tensor>,
) -> Lowering {
    let (fixed, keeps, none_means_none) = (a.ints("axes"), a.flag_or("keepdims", true), a.flag("noop_with_empty_axes"));
    one(move |c| {
        let (x, given) = (c.value(0)?, c.ints_or(1, &fixed)?.unwrap_or_default());
        let (rank, dtype) = (x.shape()?.len(), x.element()?.dtype()?);
        let axes = given.iter().map(|&axis| axis_among(axis, rank)).collect::<Result<Axes>>()?;
        let axes = if axes.is_empty() && !none_means_none { Axes::all(rank) } else { axes };
        let shape = x.shape()?.reduced(axes, keeps);
        if let (Value::Sizes(table, _), Some(combine), true) = (x, on_sizes, axes == Axes::all(rank)) {
            let total = table.items().iter().cloned().reduce(|a, b| combine(&a, &b));
            return Value::from_sizes(shape, Vec::from_iter(total), dtype);
        }
        Ok(formula(&x.tensor()?, axes)?.reshape(shape)?.astype(dtype)?.into())
    })
}

fn sum(x: &Tensor, axes: Axes) -> Result<Tensor> {
    x.reduce(Reduction::Sum, axes, true)
}

/// The mean of no elements is zero, as in ONNX Runtime. The specification leaves that open.
fn mean(x: &Tensor, axes: Axes) -> Result<Tensor> {
    let (x, count) = (x.as_real()?, axes.iter().fold(Size::ONE, |count, axis| count * &x.shape()[axis]));
    match trace::decide(&count, Relation::Zero) {
        Some(false) => x.mean(axes, true),
        _ => sum(&x, axes)?.div(count.maximum(&Size::ONE)),
    }
}

/// The maximum of no elements is the least value of the dtype, and their minimum is the greatest.
fn extreme(x: &Tensor, reduction: Reduction, axes: Axes) -> Result<Tensor> {
    if axes.iter().all(|axis| x.shape()[axis] != Size::ZERO) {
        return x.reduce(reduction, axes, true);
    }
    let ([least, greatest], shape) = (limits(x.dtype()), x.shape().reduced(axes, true));
    Tensor::full(TensorType::new(x.dtype(), shape), if reduction == Reduction::Max { least } else { greatest })
}

fn position_of(a: &Attributes<'_>, extreme: Extreme) -> Lowering {
    let (axis, keeps, takes_last) = (a.int_or("axis", 0), a.flag_or("keepdims", true), a.flag("select_last_index"));
    one(move |c| {
        let x = c.tensor(0)?;
        let axis = x.axis(axis)?;
        match takes_last {
            true => x.flip(axis)?.arg_reduce(extreme, axis, keeps)?.subtracted_from(&x.shape()[axis] - 1),
            false => x.arg_reduce(extreme, axis, keeps),
        }
    })
}

fn running(a: &Attributes<'_>, reduction: Reduction) -> Lowering {
    let (is_exclusive, is_reversed) = (a.flag("exclusive"), a.flag("reverse"));
    one(move |c| {
        let x = c.tensor(0)?;
        let axis = x.axis(c.int(1)?)?;
        let turned = |x: Tensor| if is_reversed { x.flip(axis) } else { Ok(x) };
        let mut terms = turned(x.clone())?;
        if is_exclusive {
            terms = terms.pad_axis(axis, 1i64, -1i64, i64::from(reduction == Reduction::Prod).into())?;
        }
        turned(terms.scan(reduction, axis)?)?.astype(x.dtype())
    })
}
