//! Elementwise arithmetic, logic and comparison.

use pelton_ir::{BinaryOp, CompareOp, UnaryOp};
use pelton_ops::elementwise::{self, fmod, truncated_power, truncated_quotient};

use super::moving::moving;
use super::prelude::*;
use super::sizes::{self, on_sizes};

pub const OPERATORS: &[Operator] = &[
    op("Abs", 1..=1, |_| sized(UnaryOp::Abs, |x| Some(x[0].maximum(&-&x[0])))),
    op("Add", 2..=2, |_| binary(BinaryOp::Add)),
    op("And", 2..=2, |_| binary(BinaryOp::And)),
    op("BitShift", 2..=2, bit_shift),
    op("BitwiseAnd", 2..=2, |_| one(|c| c.tensor(0)?.and(c.tensor(1)?))),
    op("BitwiseNot", 1..=1, |_| unary(UnaryOp::Not)),
    op("BitwiseOr", 2..=2, |_| one(|c| c.tensor(0)?.or(c.tensor(1)?))),
    op("BitwiseXor", 2..=2, |_| binary(BinaryOp::Xor)),
    op("Clip", 1..=3, clip),
    op("Div", 2..=2, |_| binary(BinaryOp::Div)),
    op("Equal", 2..=2, equal),
    op("Greater", 2..=2, |_| compare(CompareOp::Gt)),
    op("GreaterOrEqual", 2..=2, |_| compare(CompareOp::Ge)),
    op("IsInf", 1..=1, is_infinite),
    op("IsNaN", 1..=1, |_| one(|c| c.value(0)?.numbers().and_then(|x| x.ne(&x)))),
    op("Less", 2..=2, |_| compare(CompareOp::Lt)),
    op("LessOrEqual", 2..=2, |_| compare(CompareOp::Le)),
    op("Max", 1..=ANY, |_| binary(BinaryOp::Max)),
    op("Mean", 1..=ANY, |_| one(|c| combined(BinaryOp::Add, c)?.div(c.inputs.len() as i64))),
    op("Min", 1..=ANY, |_| binary(BinaryOp::Min)),
    op("Mod", 2..=2, modulo),
    op("Mul", 2..=2, |_| binary(BinaryOp::Mul)),
    op("Neg", 1..=1, |_| sized(UnaryOp::Neg, |x| Some(-&x[0]))),
    op("Not", 1..=1, |_| sized(UnaryOp::Not, |x| Some(Size::ONE - &x[0]))),
    op("Or", 2..=2, |_| binary(BinaryOp::Or)),
    op("Pow", 2..=2, |_| one(power)),
    op("Reciprocal", 1..=1, |_| one(|c| c.tensor(0)?.reciprocal())),
    op("Sub", 2..=2, |_| binary(BinaryOp::Sub)),
    op("Sum", 1..=ANY, |_| binary(BinaryOp::Add)),
    op("Where", 3..=3, select),
    op("Xor", 2..=2, |_| binary(BinaryOp::Xor)),
];

macro_rules! unary_operators {
    ($($name:ident),+) => {
        &[$(op(stringify!($name), 1..=1, |_| unary(UnaryOp::$name))),+]
    };
}

/// Each of these operators is the [`UnaryOp`] of the same name.
pub const UNARY_OPERATORS: &[Operator] = unary_operators![
    Acos, Acosh, Asin, Asinh, Atan, Atanh, Ceil, Cos, Cosh, Erf, Exp, Expm1, Floor, Log, Log1p, Round, Sign, Sin, Sinh,
    Sqrt, Tan, Tanh
];

fn unary(op: UnaryOp) -> Lowering {
    sized(op, |_| None)
}

fn sized(op: UnaryOp, rule: sizes::Rule) -> Lowering {
    or_on_sizes(None, rule, one(move |c| c.tensor(0).and_then(|x| x.unary(op)?.astype(x.dtype()))))
}

fn or_on_sizes(
    dtype: Option<DType>,
    rule: impl Fn(&[Size]) -> Option<Size> + Send + Sync + 'static,
    general: Lowering,
) -> Lowering {
    values(move |c| on_sizes(c, dtype, &rule)?.map_or_else(|| general(c), |sizes| Ok(vec![sizes])))
}

fn binary(op: BinaryOp) -> Lowering {
    or_on_sizes(None, move |sizes| sizes::binary(op, sizes), one(move |c| combined(op, c)))
}

fn combined(op: BinaryOp, c: &Call<'_>) -> Result<Tensor> {
    (1..c.inputs.len()).try_fold(c.tensor(0)?, |a, input| match c.tensor(input)? {
        b if op == BinaryOp::Div && a.dtype().is_integer() => truncated_quotient(a.into(), b.into()),
        b => a.binary(op, b),
    })
}

fn modulo(a: &Attributes<'_>) -> Lowering {
    if a.flag("fmod") { one(|c| fmod(c.tensor(0)?.into(), c.tensor(1)?.into())) } else { binary(BinaryOp::Rem) }
}

fn power(c: &Call<'_>) -> Result<Tensor> {
    let (base, exponent) = (c.tensor(0)?, c.value(1)?);
    let result = match (exponent.known_number(), exponent.tensor()?) {
        (Some(number), given) if base.dtype().is_float() && given.rank() <= base.rank() => base.pow(number)?,
        (_, exponent) if base.dtype().is_float() || exponent.dtype().is_float() => {
            let is_narrow = |x: &Tensor| x.dtype().widened() == DType::F32;
            let dtype = if is_narrow(&base) && is_narrow(&exponent) { DType::F32 } else { DType::F64 };
            base.astype(dtype)?.pow(exponent.astype(dtype)?)?
        }
        (_, exponent) => truncated_power(base.astype(DType::I64)?.into(), exponent.astype(DType::I64)?.into())?,
    };
    result.astype(base.dtype())
}

fn bit_shift(a: &Attributes<'_>) -> Lowering {
    a.require(a.has("direction"), "the attribute \"direction\" is missing");
    binary(a.choice("direction", &[("LEFT", BinaryOp::Shl), ("RIGHT", BinaryOp::Shr)]))
}

fn compare(op: CompareOp) -> Lowering {
    let general = one(move |c| c.tensor(0)?.compare(op, c.tensor(1)?));
    or_on_sizes(Some(DType::Bool), move |sizes| sizes::compare(op, sizes), general)
}

fn equal(_: &Attributes<'_>) -> Lowering {
    let numbers = compare(CompareOp::Eq);
    values(move |c| match (c.value(0)?, c.value(1)?) {
        (Value::Strings(a), Value::Strings(b)) => {
            let (shape, flags) = super::text::pairwise(a, b, |a, b| u8::from(a == b))?;
            Ok(vec![Tensor::from_slice(&flags, shape)?.astype(DType::Bool)?.into()])
        }
        _ => numbers(c),
    })
}

fn select(_: &Attributes<'_>) -> Lowering {
    let general = one(|c| c.tensor(0)?.choose(c.tensor(1)?, c.tensor(2)?));
    or_on_sizes(None, sizes::SELECT, moving(|input| input > 0, general))
}

fn is_infinite(a: &Attributes<'_>) -> Lowering {
    let (negative, positive) = (a.flag_or("detect_negative", true), a.flag_or("detect_positive", true));
    one(move |c| {
        let x = c.value(0)?.numbers()?;
        x.eq(f64::INFINITY)?.and(positive)?.or(x.eq(f64::NEG_INFINITY)?.and(negative)?)
    })
}

fn clip(a: &Attributes<'_>) -> Lowering {
    let fixed = if a.opset < 11 { [a.float("min"), a.float("max")] } else { [None; 2] };
    one(move |c| {
        let x = c.tensor(0)?;
        // A limit that is left out is the end of the finite numbers, so infinities are clipped all the same.
        let largest = x.dtype().is_float().then_some(if x.dtype() == DType::F64 { f64::MAX } else { f32::MAX.into() });
        let limit = |side: usize, sign: f64| match c.optional(1 + side)? {
            // One of shape `(1,)` must not add an axis to a scalar.
            Some(limit) if limit.shape().element_count() == Size::ONE => limit.scalar().map(Some),
            Some(limit) => Ok(Some(limit)),
            None => fixed[side].or(largest.map(|largest| sign * largest)).map(|limit| x.number(limit)).transpose(),
        };
        clipped(&x, [limit(0, -1.0)?, limit(1, 1.0)?])
    })
}

/// A limit that is not learned counts as a number, so that a value which lies on it gets no gradient.
pub fn clipped(x: &Tensor, limits: [Option<Tensor>; 2]) -> Result<Tensor> {
    let operand = |limit: Tensor| match x.requires_grad() && !limit.requires_grad() {
        true => Operand::WeakFloat(limit),
        false => limit.into(),
    };
    let [low, high] = limits.map(|limit| limit.map(operand));
    elementwise::clip(x, low, high)
}
