//! Arithmetic on single elements, with the results that the CPU gives.
//!
//! WGSL promises little about floats: its functions are loose, and a compiler may assume that there is no NaN or
//! infinity, flush subnormals, and regroup a sum. So only the sums, differences and products of float32 are left to
//! the device. The rest is spelled out in [`library`], mostly on the bits, and this module picks what to call.

mod cast;
mod float;
mod integer;
mod library;
mod random;

use half::{bf16, f16};
use pelton_ir::{CompareOp, DType, Op, Scalar, lookup};

pub use self::cast::cast;
pub use self::library::declarations;
pub use self::random::{random_parameters, sample};

/// The type of the storage word that holds one element. A narrow dtype is held by value, and float64 by its bits.
pub fn type_name(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool | DType::U8 | DType::U16 | DType::U32 => "u32",
        DType::I8 | DType::I16 | DType::I32 => "i32",
        DType::F16 | DType::BF16 | DType::F32 => "f32",
        DType::I64 => "i64",
        DType::U64 | DType::F64 => "u64",
    }
}

/// The bits of the storage word for a number that fits the dtype. A size must have been bound.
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

/// Whether [`apply`] can compute an elementwise operation on these dtypes.
pub fn supports(op: &Op, operands: &[DType]) -> bool {
    expression(op, &operands.iter().map(|&dtype| ("x", dtype)).collect::<Vec<_>>()).is_some()
}

/// The WGSL of an elementwise operation on variables, if the library has the functions for it.
fn expression(op: &Op, operands: &[(&str, DType)]) -> Option<String> {
    lookup!((op, operands), {
        (&Op::Unary(op), &[(x, dtype)]) if dtype.is_float() => float::unary(op, x, dtype)?,
        (&Op::Unary(op), &[(x, dtype)]) => integer::unary(op, x, dtype)?,
        (&Op::Binary(op), &[(a, dtype), (b, _)]) if dtype.is_float() => float::binary(op, a, b, dtype)?,
        (&Op::Binary(op), &[(a, dtype), (b, _)]) => integer::binary(op, a, b, dtype)?,
        (&Op::Compare(op), &[(a, dtype), (b, _)]) => format!("u32({})", comparison(op, a, b, dtype)),
        (Op::Select, [(condition, _), (yes, _), (no, _)]) => format!("select({no}, {yes}, {condition} != 0u)"),
        (&Op::Cast(to), &[(x, from)]) => cast(x, from, to),
        (Op::Composite(composite), _) => float::activation(composite, operands)?,
    })
}

/// The WGSL of an elementwise operation that [`supports`] accepts. The caller rules out integer division by zero and
/// negative integer exponents, which give any value.
pub fn apply(op: &Op, operands: &[(&str, DType)]) -> String {
    expression(op, operands).unwrap_or_else(|| unreachable!("no {} on {operands:?}", op.name()))
}

/// A WGSL `bool`.
pub fn is_nan(value: &str, dtype: DType) -> String {
    if dtype.is_float() { float::call("is_nan", &[value], dtype) } else { "false".to_owned() }
}

/// A WGSL `bool`.
fn comparison(op: CompareOp, a: &str, b: &str, dtype: DType) -> String {
    let operator = match op {
        CompareOp::Eq => "==",
        CompareOp::Ne => "!=",
        CompareOp::Lt => "<",
        CompareOp::Le => "<=",
        CompareOp::Gt => ">",
        CompareOp::Ge => ">=",
    };
    if !dtype.is_float() {
        return format!("{a} {operator} {b}");
    }
    let [a_rank, b_rank] = [a, b].map(|x| float::call("rank", &[x], dtype));
    let unordered = float::call("either_is_nan", &[a, b], dtype);
    let nan_rule = if op == CompareOp::Ne { "| " } else { "& !" };
    format!("({a_rank} {operator} {b_rank}) {nan_rule}{unordered}")
}
