//! Operations that give positions: sorting, searching, and finding true elements.

use pelton_ir::{DType, Result, TensorType, ensure};
use pelton_kernels::{index, sort as kernels};

use super::reduce::lines_along;
use crate::map::Map;
use crate::view::{Operand, Output, View, out_of_memory};

pub(super) fn arg_sort(x: &View, axis: usize, descending: bool) -> Result<View> {
    let (x, order, lines) = lines_along(x, axis)?;
    let mut output = Output::dense(DType::I64, x.dims.clone(), order.into_iter())?;
    with_number!(x.dtype, T => kernels::arg_sort::<T>(x.data(), lines, descending, output.data_mut()))
        .map_err(out_of_memory)?;
    Ok(output.finish())
}

pub(super) fn search_sorted(
    sorted: &View,
    values: Operand<'_>,
    after_equals: bool,
    result: &TensorType,
) -> Result<View> {
    let (sorted, map) = (sorted.row_major()?, Map { inputs: &[values], result });
    with_number!(sorted.dtype, T => {
        let sorted = sorted.data::<T>();
        map.slices(|values, out| kernels::search_sorted(sorted, values, after_equals, out))
    })
}

pub(super) fn nonzero(mask: &View, result: &TensorType) -> Result<View> {
    let (mask, mut output) = (mask.row_major()?, Output::of(result)?);
    let (found, count) = (index::nonzero(mask.data(), output.data_mut()), output.len());
    ensure!(found == count, Value, "the mask has {found} true elements, not {count}");
    Ok(output.finish())
}
