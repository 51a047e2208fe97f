use half::{bf16, f16};
use num_traits::AsPrimitive;
use pelton_ir::{Distribution, Result, TensorType};
use pelton_kernels::random::{Sample, Stream};

use crate::view::{Output, View};

macro_rules! with_float {
    ($dtype:expr, $T:ident => $body:expr) => {
        match_dtype!($dtype, $T => $body; F16 => f16, BF16 => bf16, F32 => f32, F64 => f64)
    };
}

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
