//! Operations on floats. Half precision is computed in float32, and rounded once.

use pelton_ir::{Activation, BinaryOp, Composite, DType, UnaryOp};

pub(super) fn unary(op: UnaryOp, x: &str, dtype: DType) -> String {
    use UnaryOp::*;
    match op {
        Neg | Abs | Sign | Floor | Ceil | Round | Trunc => call(op.name(), &[x], dtype),
        Sqrt => rounded(call(op.name(), &[x], dtype), dtype),
        _ => rounded(format!("s_{}({x})", op.name()), dtype),
    }
}

pub(super) fn binary(op: BinaryOp, a: &str, b: &str, dtype: DType) -> String {
    use BinaryOp::*;
    match op {
        Max | Min | CopySign => call(op.name(), &[a, b], dtype),
        NextAfter if dtype.is_half() => format!("s_nextafter_{dtype}({a}, {b})"),
        Pow | Atan2 | Hypot => rounded(format!("s_{}({a}, {b})", op.name()), dtype),
        _ => rounded(call(op.name(), &[a, b], dtype), dtype),
    }
}

pub(super) fn activation(composite: Composite, operands: &[(&str, DType)]) -> String {
    let name = |activation| match activation {
        Activation::GeluTanh => "gelu_tanh",
        _ => Composite::Activation(activation).name(),
    };
    let (value, dtype) = match (composite, operands) {
        (Composite::Activation(activation), &[(x, dtype)]) => (format!("s_{}({x})", name(activation)), dtype),
        (Composite::ActivationGrad(activation), &[(grad, dtype), (saved, _)]) => {
            (format!("s_{}_grad({grad}, {saved})", name(activation)), dtype)
        }
        (Composite::TanhGrad, &[(grad, dtype), (y, _)]) => (format!("s_tanh_grad({grad}, {y})"), dtype),
        _ => unreachable!("{} is not an elementwise operation on {operands:?}", composite.name()),
    };
    rounded(value, dtype)
}

/// A call of a function that exists for both float32 and float64.
pub(super) fn call(name: &str, arguments: &[&str], dtype: DType) -> String {
    format!("s_{name}_{}({})", if dtype == DType::F64 { "f64" } else { "f32" }, arguments.join(", "))
}

/// A value of the widened dtype, rounded to the dtype itself.
pub(super) fn rounded(value: String, dtype: DType) -> String {
    if dtype.is_half() { format!("s_nearest_{dtype}({value})") } else { value }
}
