//! Operations on floats. Half precision is computed in float32, and rounded once. Float64 lacks the
//! transcendental functions.

use pelton_ir::{Activation, BinaryOp, Composite, DType, UnaryOp, lookup};

use crate::dialect::rounded;

pub(super) fn unary(op: UnaryOp, x: &str, dtype: DType) -> Option<String> {
    use UnaryOp::*;
    lookup!(op, {
        Neg | Abs | Sign | Floor | Ceil | Round | Trunc => call(op.name(), &[x], dtype),
        Sqrt => rounded(call(op.name(), &[x], dtype), dtype),
        Exp | Expm1 | Log | Log1p | Log2 | Log10 | Erf => transcendental(op.name(), &[x], dtype)?,
        Sin | Cos | Tan | Asin | Acos | Atan => transcendental(op.name(), &[x], dtype)?,
        Sinh | Cosh | Tanh | Asinh | Acosh | Atanh => transcendental(op.name(), &[x], dtype)?,
    })
}

pub(super) fn binary(op: BinaryOp, a: &str, b: &str, dtype: DType) -> Option<String> {
    use BinaryOp::*;
    lookup!(op, {
        Max | Min | CopySign => call(op.name(), &[a, b], dtype),
        NextAfter if dtype.is_half() => format!("s_nextafter_{dtype}({a}, {b})"),
        Pow | Atan2 | Hypot => transcendental(op.name(), &[a, b], dtype)?,
        Add | Sub | Mul | Div | FloorDiv | Rem | NextAfter => rounded(call(op.name(), &[a, b], dtype), dtype),
    })
}

pub(super) fn activation(composite: &Composite, operands: &[(&str, DType)]) -> Option<String> {
    use Activation::*;
    let name = lookup!(*composite, {
        Composite::Activation(kind @ (Relu | Sigmoid | Silu | Gelu | GeluTanh)) => kind.name(),
        Composite::ActivationGrad(kind @ (Relu | Sigmoid | Silu | Gelu | GeluTanh)) => kind.gradient(),
        Composite::TanhGrad => composite.name(),
    });
    transcendental(name?, &operands.iter().map(|operand| operand.0).collect::<Vec<_>>(), operands[0].1)
}

/// A call of a function that exists only for float32.
fn transcendental(name: &str, arguments: &[&str], dtype: DType) -> Option<String> {
    (dtype != DType::F64).then(|| rounded(format!("s_{name}({})", arguments.join(", ")), dtype))
}

/// A call of a function that exists for both float32 and float64.
pub(super) fn call(name: &str, arguments: &[&str], dtype: DType) -> String {
    format!("s_{name}_{}({})", if dtype == DType::F64 { "f64" } else { "f32" }, arguments.join(", "))
}
