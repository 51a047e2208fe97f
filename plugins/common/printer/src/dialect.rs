//! What differs between the languages that kernels are printed in.

use half::{bf16, f16};
use pelton_ir::{CompareOp, DType, Distribution, Op, Scalar};

/// A variable, with the dtype of the element that it holds. Half precision is held as the float32 of the same value,
/// and a narrow integer or a bool in 32 bits.
pub type Variable<'a> = (&'a str, DType);

pub trait Dialect {
    const HAS_FLOAT64: bool;

    /// Of a variable. A language without float64 holds it by its bits.
    fn type_name(dtype: DType) -> &'static str {
        match dtype {
            DType::Bool | DType::U8 | DType::U16 | DType::U32 => "u32",
            DType::I8 | DType::I16 | DType::I32 => "i32",
            DType::F16 | DType::BF16 | DType::F32 => "f32",
            DType::I64 => "i64",
            DType::F64 if Self::HAS_FLOAT64 => "f64",
            DType::U64 | DType::F64 => "u64",
        }
    }

    /// An elementwise operation, if the language has it. The caller rules out integer division by zero and negative
    /// integer exponents, which give any value.
    fn expression(op: &Op, operands: &[Variable<'_>]) -> Option<String>;

    /// The element at a row-major u32 position of the random stream with this u64 key and offset. The last two
    /// arguments are u64, with the values of [`random_parameters`].
    fn sample(distribution: Distribution, dtype: DType, arguments: [&str; 5]) -> String;

    /// The u32 parameter with this number.
    fn parameter(number: usize) -> String;

    /// Goes before a loop, and asks for so many of its steps to be written out at a time.
    fn unrolled(steps: usize) -> String;

    /// The element at a position in the array with this number.
    fn load(array: usize, dtype: DType, position: &str) -> String;

    /// A statement that writes a variable there.
    fn store(array: usize, position: &str, value: Variable<'_>) -> String;

    fn apply(op: &Op, operands: &[Variable<'_>]) -> String {
        Self::expression(op, operands).unwrap_or_else(|| unreachable!("no {} on {operands:?}", op.name()))
    }

    fn cast(x: &str, from: DType, to: DType) -> String {
        if from == to { x.to_owned() } else { Self::apply(&Op::Cast(to), &[(x, from)]) }
    }
}

/// The bits of a variable that holds a number which fits the dtype. A size must have been bound.
pub fn word(value: &Scalar, dtype: DType) -> u64 {
    let (whole, real) = value.whole_and_real().expect("sizes are bound");
    match dtype {
        DType::Bool => (real != 0.0).into(),
        DType::F16 => f16::from_f32(pelton_ir::rounded_to_odd(real)).to_f32().to_bits().into(),
        DType::BF16 => bf16::from_f32(pelton_ir::rounded_to_odd(real)).to_f32().to_bits().into(),
        DType::F32 => (real as f32).to_bits().into(),
        DType::F64 => real.to_bits(),
        DType::I64 | DType::U64 => whole as u64,
        _ => (whole as u32).into(),
    }
}

/// The numbers of a distribution, which a kernel gets at run time so that it serves them all.
pub fn random_parameters(distribution: Distribution, dtype: DType) -> [u64; 2] {
    match distribution {
        Distribution::Uniform | Distribution::Normal => [0; 2],
        Distribution::Bernoulli { probability, value } => {
            [(probability * 2f64.powi(32)).round() as u64, word(&Scalar::Float(value), dtype)]
        }
        Distribution::Integer { low, high } => [low as u64, high.abs_diff(low)],
    }
}

/// The bits of the significand, the hidden one included.
pub fn digits(dtype: DType) -> u32 {
    match dtype {
        DType::F16 => f16::MANTISSA_DIGITS,
        DType::BF16 => bf16::MANTISSA_DIGITS,
        _ => f32::MANTISSA_DIGITS,
    }
}

/// A word of 32 bits brought into the range of its dtype.
pub fn wrapped(word: &str, dtype: DType) -> String {
    match dtype {
        DType::U8 => format!("({word} & 0xffu)"),
        DType::U16 => format!("({word} & 0xffffu)"),
        DType::I8 => format!("(bitcast<i32>(bitcast<u32>({word}) << 24u) >> 24u)"),
        DType::I16 => format!("(bitcast<i32>(bitcast<u32>({word}) << 16u) >> 16u)"),
        _ => word.to_owned(),
    }
}

/// A value of the widened dtype, rounded to the dtype itself. Both libraries have these functions.
pub fn rounded(value: String, dtype: DType) -> String {
    if dtype.is_half() { format!("s_nearest_{dtype}({value})") } else { value }
}

pub fn operator(op: CompareOp) -> &'static str {
    match op {
        CompareOp::Eq => "==",
        CompareOp::Ne => "!=",
        CompareOp::Lt => "<",
        CompareOp::Le => "<=",
        CompareOp::Gt => ">",
        CompareOp::Ge => ">=",
    }
}
