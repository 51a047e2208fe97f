//! Reductions and scans, whose results keep the operand's memory order.

use pelton_ir::{Axes, DType, Extreme, Reduction, Result, TensorType};
use pelton_kernels::grid::{Axis, Grid};
use pelton_kernels::lines::{self, Lines};
use pelton_kernels::reduce::{self as kernels, Max, Min, Prod, Sum};

use crate::layout::{Dims, dims_of};
use crate::view::{Output, View, out_of_memory};

/// Evaluates the body with `$T` naming the element's type and `$F` the fold.
macro_rules! with_fold {
    ($reduction:expr, $dtype:expr, $T:ident, $F:ident => $body:expr) => {
        match ($reduction, $dtype) {
            (Reduction::Max, _) | (Reduction::Sum, DType::Bool) => {
                type $F = Max;
                with_number!($dtype, $T => $body)
            }
            (Reduction::Min, _) => {
                type $F = Min;
                with_number!($dtype, $T => $body)
            }
            (Reduction::Sum, _) => {
                type $F = Sum;
                with_wrapping!($dtype, $T => $body)
            }
            (Reduction::Prod, _) => {
                type $F = Prod;
                with_wrapping!($dtype, $T => $body)
            }
        }
    };
}

pub(super) fn reduce(x: &View, reduction: Reduction, axes: Axes, result: &TensorType) -> Result<View> {
    let order = x.memory_order();
    let axis = |axis: usize| Axis { len: x.dims[axis], strides: [x.strides[axis]] };
    let (kept, reduced) = (order.iter().copied().filter(|&at| !axes.contains(at)), order.iter().copied());
    // An axis that only repeats goes outside, so that the innermost loop moves through memory.
    let reduced = |repeats| reduced.clone().filter(move |&at| axes.contains(at) && (x.strides[at] == 0) == repeats);
    let reduced: Grid<1> = reduced(true).chain(reduced(false)).map(axis).collect();
    let mut output = reduced_output(result, &order, axes)?;
    let kept = kept.map(axis).collect();
    with_fold!(reduction, x.dtype, T, F => kernels::reduce::<T, F>(x.data(), &kept, &reduced, output.data_mut()))
        .map_err(out_of_memory)?;
    Ok(output.finish())
}

/// Room for the result of reducing an operand whose memory order is `order`.
pub(super) fn reduced_output(result: &TensorType, order: &[usize], axes: Axes) -> Result<Output> {
    if result.rank() == order.len() {
        return Output::dense(result.dtype, dims_of(&result.shape), order.iter().copied());
    }
    let kept = order.iter().copied().filter(|&at| !axes.contains(at));
    let renumbered = kept.map(|at| (0..at).filter(|&before| !axes.contains(before)).count());
    Output::dense(result.dtype, dims_of(&result.shape), renumbered)
}

pub(super) fn arg_reduce(x: &View, extreme: Extreme, axis: usize, result: &TensorType) -> Result<View> {
    let (x, order, lines) = lines_along(x, axis)?;
    let reduction = if extreme == Extreme::Max { Reduction::Max } else { Reduction::Min };
    // Two vectorized passes are faster than one that carries positions along.
    let extremes = reduce(&x, reduction, Axes::one(axis), &TensorType::new(x.dtype, result.shape.clone()))?;
    let mut output = Output::dense(DType::I64, extremes.dims.clone(), order.into_iter())?;
    with_wrapping!(x.dtype, T => lines::find::<T>(x.data(), lines, extremes.data(), output.data_mut()));
    Ok(output.finish())
}

pub(super) fn scan(x: &View, reduction: Reduction, axis: usize) -> Result<View> {
    let (x, order, lines) = lines_along(x, axis)?;
    let mut output = Output::dense(x.dtype, x.dims.clone(), order.into_iter())?;
    with_fold!(reduction, x.dtype, T, F => lines::scan::<T, F>(x.data(), lines, output.data_mut()));
    Ok(output.finish())
}

/// `x` without gaps, its memory order, and where its lines along the axis lie.
pub(super) fn lines_along(x: &View, axis: usize) -> Result<(View, Dims, Lines)> {
    let order = x.memory_order();
    let mut sides = order.split(|&at| at == axis).map(|side| side.iter().map(|&at| x.dims[at]).product());
    let lines = Lines { planes: sides.next().unwrap_or(1), len: x.dims[axis], columns: sides.next().unwrap_or(1) };
    Ok((x.dense_in(order.iter().copied())?, order, lines))
}
