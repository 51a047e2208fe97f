//! The derivatives of the unary and binary operations.

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2, LN_10};

use pelton_ir::CompareOp::{Eq, Ge, Gt, Lt};
use pelton_ir::{BinaryOp, Composite, Result, UnaryOp};

use super::{Backward, Reads, Rounding};
use crate::Tensor;
use crate::dispatch::apply_one;

pub(super) fn unary_needs(op: UnaryOp) -> (Reads, Rounding) {
    use UnaryOp::*;
    match op {
        Neg | Sign | Not | Floor | Ceil | Round | Trunc => (Reads::Nothing, Rounding::Once),
        Exp | Tanh => (Reads::Results, Rounding::Once),
        Sqrt | Expm1 | Tan => (Reads::Results, Rounding::Repeatedly),
        Abs | Log => (Reads::Inputs, Rounding::Once),
        Log1p | Log2 | Log10 | Erf => (Reads::Inputs, Rounding::Repeatedly),
        Sin | Cos | Asin | Acos | Atan | Sinh | Cosh | Asinh | Acosh | Atanh => (Reads::Inputs, Rounding::Repeatedly),
    }
}

pub(super) fn unary(op: UnaryOp, step: &Backward<'_>) -> Result<Tensor> {
    use UnaryOp::*;
    let (grad, x, y) = (step.grad, || step.input(0), || step.result());
    let square = |value: Tensor| value.mul(&value);
    let one_minus_square = || square(x())?.neg()?.add(1);
    match op {
        Sign | Not | Floor | Ceil | Round | Trunc => step.zeros(0),
        Neg => grad.neg(),
        Abs => grad.mul(x().unary(Sign)?),
        Sqrt => grad.div(y().mul(2)?),
        Exp => grad.mul(y()),
        Expm1 => grad.mul(y().add(1)?),
        Log => grad.div(x()),
        Log1p => grad.div(x().add(1)?),
        Log2 => grad.div(x().mul(LN_2)?),
        Log10 => grad.div(x().mul(LN_10)?),
        Sin => grad.mul(x().unary(Cos)?),
        Cos => grad.mul(x().unary(Sin)?.neg()?),
        Tan => grad.mul(square(y())?.add(1)?),
        Asin => grad.div(one_minus_square()?.unary(Sqrt)?),
        Acos => grad.div(one_minus_square()?.unary(Sqrt)?)?.neg(),
        Atan => grad.div(square(x())?.add(1)?),
        Sinh => grad.mul(x().unary(Cosh)?),
        Cosh => grad.mul(x().unary(Sinh)?),
        Tanh => apply_one(&Composite::TanhGrad.into(), &[grad, &y()]),
        Asinh => grad.div(square(x())?.add(1)?.unary(Sqrt)?),
        Acosh => grad.div(square(x())?.sub(1)?.unary(Sqrt)?),
        Atanh => grad.div(one_minus_square()?),
        Erf => grad.mul(square(x())?.neg()?.unary(Exp)?.mul(FRAC_2_SQRT_PI)?),
    }
}

pub(super) fn binary_needs(op: BinaryOp) -> (Reads, Rounding) {
    use BinaryOp::*;
    match op {
        Mul => (Reads::OtherFactor, Rounding::AsProduct),
        Div => (Reads::Divisor, Rounding::AsQuotient),
        Max | Min => (Reads::Inputs, Rounding::Once),
        Rem | Atan2 => (Reads::Inputs, Rounding::Repeatedly),
        Pow | Hypot => (Reads::Everything, Rounding::Repeatedly),
        CopySign => (Reads::Everything, Rounding::Once),
        Add | Sub | FloorDiv | NextAfter | And | Or | Xor | Shl | Shr => (Reads::Nothing, Rounding::Once),
    }
}

/// The gradient of one input, before broadcasting is undone.
pub(super) fn binary(op: BinaryOp, step: &Backward<'_>, input: usize) -> Result<Tensor> {
    use BinaryOp::*;
    let (grad, a, b, y) = (step.grad, || step.input(0), || step.input(1), || step.result());
    let (own, other) = (|| step.input(input), || step.input(1 - input));
    match (op, input) {
        (Add, _) | (Sub | Rem | NextAfter, 0) => Ok(grad.clone()),
        (Sub, _) => grad.neg(),
        (Mul, _) => grad.mul(other()),
        (Div, 0) => grad.div(b()),
        (Div, _) => grad.mul(a().div(b())?.div(b())?)?.neg(),
        (Rem, _) => grad.mul(a().binary(FloorDiv, b())?)?.neg(),
        // What is masked must be finite too, or it would count as an anomaly.
        (Pow, 0) => {
            let flat = b().compare(Eq, 0)?;
            grad.mul(a().binary(Pow, b().sub(1)?.unless(&flat, 0)?)?.mul(b())?)?.unless(&flat, 0)
        }
        (Pow, _) => {
            let flat = a().compare(Eq, 0)?.binary(And, b().compare(Ge, 0)?)?;
            grad.mul(y().mul(a().unless(&flat, 1)?.unary(UnaryOp::Log)?)?.unless(&flat, 0)?)
        }
        (Max | Min, _) => {
            let shared = grad.unless(&a().compare(Eq, b())?, grad.mul(0.5)?)?;
            shared.unless(&own().compare(if op == Max { Lt } else { Gt }, other())?, 0)
        }
        (Atan2, _) => {
            let radius = a().mul(a())?.add(b().mul(b())?)?;
            let is_origin = radius.compare(Eq, 0)?;
            let turn = other().div(radius.unless(&is_origin, 1)?)?.unless(&is_origin, 0)?;
            grad.mul(if input == 0 { turn } else { turn.neg()? })
        }
        (Hypot, _) => grad.mul(own().div(y())?),
        (CopySign, 0) => grad.mul(a().unary(UnaryOp::Sign)?.mul(y().unary(UnaryOp::Sign)?)?),
        (FloorDiv | CopySign | NextAfter | And | Or | Xor | Shl | Shr, _) => step.zeros(input),
    }
}
