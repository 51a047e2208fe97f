//! Samples from the stream of random words that the CPU uses.

use half::{bf16, f16};
use pelton_ir::{DType, Distribution, Scalar};

use super::{float, type_name, word};

/// The numbers of a distribution, which a shader gets at run time so that it serves them all.
pub fn random_parameters(distribution: Distribution, dtype: DType) -> [u64; 2] {
    match distribution {
        Distribution::Uniform | Distribution::Normal => [0; 2],
        Distribution::Bernoulli { probability, value } => {
            [(probability * 2f64.powi(32)).round() as u64, word(&Scalar::Float(value), dtype)]
        }
        Distribution::Integer { low, high } => [low as u64, high.abs_diff(low)],
    }
}

/// The element at a row-major `u32` position of the stream with this `u64` key and offset. The last two arguments are
/// `u64` expressions with the values of [`random_parameters`].
pub fn sample(distribution: Distribution, dtype: DType, [key, offset, position, first, second]: [&str; 5]) -> String {
    let place = format!("s_Stream({key}, {offset}), {position}");
    let uniform = |digits| format!("s_uniform({place}, {digits}u)");
    match (distribution, dtype) {
        (Distribution::Uniform, DType::F64) => format!("s_uniform_f64({place})"),
        (Distribution::Uniform, DType::F16) => float::rounded(uniform(f16::MANTISSA_DIGITS), dtype),
        (Distribution::Uniform, DType::BF16) => uniform(bf16::MANTISSA_DIGITS),
        (Distribution::Uniform, _) => uniform(f32::MANTISSA_DIGITS),
        (Distribution::Normal, DType::F64) => unreachable!("normal numbers in float64 are not supported"),
        (Distribution::Normal, _) => float::rounded(format!("s_normal({place})"), dtype),
        (Distribution::Bernoulli { .. }, _) => {
            let value = if dtype == DType::F64 { second.to_owned() } else { format!("s_from_bits_f32(u32({second}))") };
            format!("select({}(0), {value}, u64(s_word({place})) < {first})", type_name(dtype))
        }
        (Distribution::Integer { .. }, _) => format!("s_random_integer({place}, {first}, {second})"),
    }
}
