use pelton_ir::{DType, Outputs, Pooling, Result, TensorType};
use pelton_kernels::max_pool as kernels;

use super::filters::spatial_axes;
use crate::layout::{Layout, dims_of};
use crate::view::{Output, View, out_of_memory};

pub(super) fn max_pool(x: &View, pooling: &Pooling, result: &TensorType) -> Result<Outputs<View>> {
    let (dims, order) = (dims_of(&result.shape), Layout::channels_last(x.rank()));
    let x = x.dense_in(order.clone())?;
    let mut maxima = Output::dense(x.dtype, dims.clone(), order.clone())?;
    let mut positions = Output::dense(DType::I64, dims, order)?;
    let axes = spatial_axes(&pooling.axes, &x.dims, &pooling.kernel, &maxima.dims);
    with_number!(x.dtype, T => kernels::max_pool::<T>(x.data(), &axes, x.dims[1], maxima.data_mut(), positions.data_mut()))
        .map_err(out_of_memory)?;
    Ok([maxima, positions].into_iter().map(Output::finish).collect())
}
