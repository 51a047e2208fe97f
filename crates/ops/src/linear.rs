//! The layers that are linear in their weight: dense layers, convolutions and tables of embeddings.

use pelton_ir::{Combine, Convolution, Sliding};
use pelton_tensor::mode;
use smallvec::SmallVec;

use crate::prelude::*;
use crate::table::{Argument, Parameter};

pub(crate) const OPERATIONS: &[Operation] = &[
    operation!(conv(x, weight, bias, slidings, groups, output_padding)),
    operation!(embedding(table, indices, padding, scales_by_frequency)),
    operation!(linear(x, weight, bias)),
];

/// `x @ weight.T + bias`. The weight may be a vector, and the bias need only broadcast to the result.
pub fn linear(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let outputs = &weight.shape()[..weight.rank().min(1)];
    if weight.rank() != 1 && bias.is_none_or(|bias| trace::are_equal(bias.shape(), outputs)) {
        return x.linear(weight, bias);
    }
    let product = |weight: &Tensor| if weight.rank() == 1 { x.matmul(weight) } else { x.linear(weight, None) };
    let Some(bias) = bias else { return product(weight) };
    // Without autocast, half precision is rounded only once, after the bias is added.
    let is_autocast = mode::autocast().is_some();
    let y = if is_autocast { product(weight)? } else { product(&weight.widened()?)? };
    let (given, shape) = (bias.shape(), y.shape());
    let fits = given.check_broadcasts_to(shape).is_ok();
    ensure!(fits, Value, "linear: the bias {given} does not broadcast to the result {shape}");
    if is_autocast { y.add(bias.in_dtype_of(&y)?) } else { y.add(bias)?.rounded_for(&[x, weight, bias]) }
}

/// How a kernel slides along each spatial axis. It is read from four lists: the strides, the dilations, the padding
/// before the input and the padding after it.
pub struct Slidings(pub SmallVec<[Sliding; 2]>);

impl Parameter for Slidings {
    fn read(argument: &dyn Argument) -> Result<Self> {
        let lists = <[Vec<i64>; 4]>::read(argument)?;
        let lengths = [0, 2, 1].map(|list| lists[list].len());
        let fits = lists.iter().all(|list| list.len() == lengths[0]);
        ensure!(fits, Value, "stride, padding and dilation need one entry for each spatial axis, but have {lengths:?}");
        let along = |axis: usize| {
            let count = |list: usize, name| usize::read(&Some(lists[list][axis].into())).map_err(|it| it.within(name));
            let (stride, dilation) = (count(0, "stride")?, count(1, "dilation")?);
            Ok(Sliding { stride, dilation, pad_before: count(2, "padding")?, pad_after: count(3, "padding")? })
        };
        (0..lengths[0]).map(along).collect::<Result<_>>().map(Self)
    }
}

/// A convolution, or its transpose if there is an `output_padding`.
pub fn conv(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    slidings: Slidings,
    groups: usize,
    output_padding: Option<&[usize]>,
) -> Result<Tensor> {
    let conv = Convolution { axes: slidings.0, groups };
    if let Some(extra) = output_padding {
        x.conv_transpose(weight, bias, conv, extra)
    } else {
        x.conv(weight, bias, conv)
    }
}

/// The rows that the indices name. The row `padding` gets no gradient.
///
/// With `scales_by_frequency`, a row's gradient is divided by the number of times that the row is read.
pub fn embedding(table: &Tensor, indices: &Tensor, padding: Option<i64>, scales_by_frequency: bool) -> Result<Tensor> {
    let ([count, _], dtype) = (table.sizes("the table")?, indices.dtype());
    ensure!(!dtype.is_float(), DType, "embedding: the indices must be integers, not {dtype}; convert with long()");
    let (indices, last) = (indices.check_indices(count.clone(), false)?, indices.rank());
    let rows = if scales_by_frequency && table.requires_grad() {
        // The gradient is divided before it is summed, which half precision would not survive.
        let rows = table.widened()?.take(&indices, 0)?;
        let uses = zeros(DType::I64, [count])?.put_along_axis(&indices.flat()?, 1.into(), 0, Combine::Add)?;
        let shares = rows.sub(rows.detach())?.div(uses.take(&indices, 0)?.unsqueeze(last)?)?;
        rows.detach().add(shares)?.in_dtype_of(table)?
    } else {
        table.take(&indices, 0)?
    };
    let Some(padding) = padding.filter(|_| rows.requires_grad()) else { return Ok(rows) };
    rows.unless(&indices.eq(padding)?.unsqueeze(last)?, rows.detach())
}
