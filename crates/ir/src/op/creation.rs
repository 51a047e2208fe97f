//! Operations that make a tensor from their attributes: fills and random numbers.

use super::checks::{has_dtype, same_float};
use super::{Attribute, Distribution, UNKNOWN_SIZE};
use crate::{DType, Kind, Result, Scalar, TensorType, bail, ensure};

pub(super) fn random(distribution: Distribution, ty: &TensorType, state: &TensorType) -> Result<TensorType> {
    ensure!(*state == TensorType::new(DType::U64, [2usize]), Value, "the state must be two uint64, not {state}");
    match distribution {
        Distribution::Integer { low, high } => {
            ensure!(low < high, Value, "low ({low}) must be less than high ({high})");
            has_dtype("the result", ty, DType::I64)?;
        }
        Distribution::Bernoulli { probability, .. } if !(0.0..=1.0).contains(&probability) => {
            bail!(Value, "the probability {probability} must be between 0 and 1");
        }
        _ => _ = same_float(&[ty])?,
    }
    Ok(ty.clone())
}

/// The value of a fill as plugins see it: a real for a float dtype, and otherwise an integer.
pub(super) fn fill_value(value: &Scalar, dtype: DType) -> Attribute {
    let Ok((whole, real)) = value.whole_and_real() else {
        return if dtype.is_float() { Attribute::Real(f64::NAN) } else { Attribute::integers([UNKNOWN_SIZE]) };
    };
    match dtype.kind() {
        Kind::Float => Attribute::Real(real),
        Kind::Integer => Attribute::integers([whole as i64]),
        Kind::Bool => Attribute::integers([real != 0.0]),
    }
}
