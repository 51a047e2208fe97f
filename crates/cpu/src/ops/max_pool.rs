use pelton_ir::{DType, Outputs, Pooling, Result, Sliding, TensorType};
use pelton_kernels::conv::Axis;
use pelton_kernels::max_pool as kernels;

use crate::layout::{Layout, dims_of};
use crate::view::{Output, View};

pub(super) fn max_pool(x: &View, pooling: &Pooling, result: &TensorType) -> Result<Outputs<View>> {
    let (dims, order) = (dims_of(&result.shape), Layout::channels_last(x.rank()));
    let mut slides = [Axis::UNIT; 3];
    for (axis, slide) in slides[3 - pooling.axes.len()..].iter_mut().enumerate() {
        let Sliding { stride, dilation, pad_before, .. } = pooling.axes[axis];
        let (input, output, kernel) = (x.dims[axis + 2], dims[axis + 2], pooling.kernel[axis]);
        *slide = Axis { input, output, kernel, stride, dilation, padding: pad_before };
    }
    let x = x.dense_in(order.clone())?;
    let mut maxima = Output::dense(x.dtype, dims.clone(), order.clone())?;
    let mut positions = Output::dense(DType::I64, dims, order)?;
    with_number!(x.dtype, T => {
        kernels::max_pool::<T>(x.data(), &slides, x.dims[1], maxima.data_mut(), positions.data_mut());
    });
    Ok([maxima, positions].into_iter().map(Output::finish).collect())
}
