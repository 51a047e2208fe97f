//! Operations on integers and bools. They are computed in the whole storage word, and then wrapped.

use pelton_ir::{BinaryOp, DType, UnaryOp, lookup};

use super::Wgsl;
use crate::dialect::{Dialect, wrapped};

pub(super) fn unary(op: UnaryOp, x: &str, dtype: DType) -> Option<String> {
    use UnaryOp::*;
    let ty = Wgsl::type_name(dtype);
    lookup!(op, {
        Floor | Ceil | Round | Trunc => x.to_owned(),
        Not if dtype == DType::Bool => format!("({x} ^ 1u)"),
        Not => wrapped(&format!("(~{x})"), dtype),
        Neg => wrapped(&format!("({ty}(0) - {x})"), dtype),
        Abs | Sign => wrapped(&format!("s_{}_{ty}({x})", op.name()), dtype),
    })
}

pub(super) fn binary(op: BinaryOp, a: &str, b: &str, dtype: DType) -> Option<String> {
    use BinaryOp::*;
    let infix = |operator| format!("({a} {operator} {b})");
    lookup!(op, {
        Add if dtype == DType::Bool => infix('|'),
        Add => wrapped(&infix('+'), dtype),
        Sub => wrapped(&infix('-'), dtype),
        Mul => wrapped(&infix('*'), dtype),
        And => infix('&'),
        Or => infix('|'),
        Xor => infix('^'),
        Max => format!("max({a}, {b})"),
        Min => format!("min({a}, {b})"),
        FloorDiv | Rem | Pow | Shl | Shr => wrapped(&format!("s_{}_{}({a}, {b})", op.name(), Wgsl::type_name(dtype)), dtype),
    })
}
