use num_traits::AsPrimitive;
use pelton_ir::{Distribution, Result, TensorType};
use pelton_kernels::random::{Sample, Stream};

use crate::view::{Output, View};

pub(super) fn stream(state: &View) -> Stream {
    Stream { key: state.data()[0], offset: state.data()[state.strides[0]] }
}

pub(super) fn random(distribution: Distribution, state: &View, result: &TensorType) -> Result<View> {
    let stream = stream(state);
    let mut output = Output::of(result)?;
    match distribution {
        Distribution::Uniform => with_float!(result.dtype, T => T::uniform(stream, output.data_mut())),
        Distribution::Normal => with_float!(result.dtype, T => T::normal(stream, output.data_mut())),
        Distribution::Bernoulli { probability, value } => {
            with_float!(result.dtype, T => stream.bernoulli::<T>(probability, value.as_(), output.data_mut()));
        }
        Distribution::Integer { low, high } => stream.integers(low, high, output.data_mut()),
    }
    Ok(output.finish())
}
