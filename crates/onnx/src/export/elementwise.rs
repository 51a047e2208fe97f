//! Functions of single elements, with formulas for those that ONNX lacks.
//!
//! Both sides of a choice stay finite where they can, or the gradient of the loaded model would be NaN.

use std::f64::consts::{LN_2, LN_10, PI};

use pelton_ir::{BinaryOp, CompareOp, DType, Distribution, TensorType, UnaryOp, lookup};

use super::builder::{Attribute, Builder};
use super::wire::Wire;

pub(super) fn unary(op: UnaryOp, x: Wire<'_>) -> Option<Wire<'_>> {
    use UnaryOp::*;
    let dtype = x.dtype();
    let native = |op: UnaryOp| x.computable().then(&format!("{op:?}"));
    let result = lookup!(op, {
        Floor | Ceil | Round | Trunc if !dtype.is_float() => x,
        Abs if dtype == DType::Bool || dtype.is_unsigned() => x,
        Sign if dtype.is_unsigned() => !x.eq(0),
        Neg => -x,
        Not => !x,
        // ONNX names these operators as `UnaryOp` does.
        Abs | Sign | Floor | Ceil | Round | Sqrt | Exp | Log | Erf | Sin | Cos | Tan | Asin | Acos | Atan | Sinh | Cosh
        | Tanh | Asinh | Acosh | Atanh => native(op),
        Trunc => native(Floor).unless(x.lt(0), native(Ceil)),
        Expm1 => exp_minus_one(x.widened()),
        Log1p => log_of_one_plus(x.widened()),
        Log2 => x.widened().then("Log") / LN_2,
        Log10 => x.widened().then("Log") / LN_10,
    });
    Some(result?.cast(dtype))
}

/// Flags the elements that are so near zero that adding one would lose digits. Also gives `x` with the others zeroed.
fn near_zero(x: Wire<'_>) -> (Wire<'_>, Wire<'_>) {
    let is_near = x.then("Abs").lt(0.5);
    (is_near, x.number(0).unless(is_near, x))
}

fn exp_minus_one(x: Wire<'_>) -> Wire<'_> {
    let (is_near, near) = near_zero(x);
    let half = (near * 0.5).then("Tanh");
    (x.then("Exp") - 1).unless(is_near, half * 2 / (x.number(1) - half))
}

/// The second term puts back what the sum rounded off.
fn log_of_one_plus(x: Wire<'_>) -> Wire<'_> {
    let near = near_zero(x).1;
    let sum = near + 1;
    (x + 1).then("Log") + (near - (sum - 1)) / sum
}

pub(super) fn binary<'a>(op: BinaryOp, a: Wire<'a>, b: Wire<'a>) -> Option<Wire<'a>> {
    use BinaryOp::*;
    let dtype = a.dtype();
    let result = lookup!(op, {
        Add | Max if dtype == DType::Bool => a | b,
        Mul | Min if dtype == DType::Bool => a & b,
        Add => a + b,
        Sub => a - b,
        Mul => a * b,
        Div => a / b,
        FloorDiv if dtype.is_float() => divide_floats(a.widened(), b.widened())[0],
        Rem if dtype.is_float() => divide_floats(a.widened(), b.widened())[1],
        FloorDiv if dtype == DType::U64 => a.pair("Div", b),
        FloorDiv => floor_divide(a.computable(), b.computable()),
        Rem => a.pair("Mod", b),
        Pow if dtype.is_float() => a.arithmetic("Pow", b),
        Pow => a.cast(DType::I64).pair("Pow", b.cast(DType::I64)),
        Max => a.extreme("Max", b),
        Min => a.extreme("Min", b),
        Atan2 => angle(a.widened(), b.widened()),
        Hypot => length(a.widened(), b.widened()),
        CopySign => a.widened().then("Abs") * sign_of(b.widened()),
        And => a & b,
        Or => a | b,
        Xor => a ^ b,
        Shl => shift(a, b, "LEFT"),
        Shr if dtype.is_unsigned() => shift(a, b, "RIGHT"),
        Shr => {
            let signs = -a.lt(0).cast(dtype);
            shift(a ^ signs, b, "RIGHT") ^ signs
        }
    });
    Some(result?.cast(dtype))
}

/// Whether a remainder that has the dividend's sign, as ONNX's has, must become one with the divisor's.
fn has_wrong_sign<'a>(remainder: Wire<'a>, divisor: Wire<'a>) -> Wire<'a> {
    !remainder.eq(0) & (remainder.lt(0) ^ divisor.lt(0))
}

/// The operands must be int32 or int64.
pub(super) fn floor_divide<'a>(a: Wire<'a>, b: Wire<'a>) -> Wire<'a> {
    let quotient = a / b;
    quotient - has_wrong_sign(a - quotient * b, b).cast(a.dtype())
}

/// Python's `divmod`.
fn divide_floats<'a>(a: Wire<'a>, b: Wire<'a>) -> [Wire<'a>; 2] {
    let plain = a / b;
    let remainder = a.apply("Mod", &[b], vec![Attribute::int("fmod", 1)], plain.shape());
    let is_wrong = has_wrong_sign(remainder, b);
    let quotient = ((a - remainder) / b).then("Round") - is_wrong.cast(a.dtype());
    [quotient.unless(b.eq(0), plain), remainder.unless(is_wrong, remainder + b)]
}

/// Gives 1 or -1 by the sign bit, so that a negative zero counts as negative.
fn sign_of(x: Wire<'_>) -> Wire<'_> {
    x.number(1).unless(x.lt(0) | (x.number(1) / x).lt(0), -1)
}

fn angle<'a>(y: Wire<'a>, x: Wire<'a>) -> Wire<'a> {
    let (rise, run) = (y.then("Abs"), x.then("Abs"));
    let is_diagonal = rise.eq(f64::INFINITY) & run.eq(f64::INFINITY);
    let slope = rise.unless(is_diagonal, 1) / run.unless(is_diagonal | (rise.eq(0) & run.eq(0)), 1);
    let acute = slope.then("Atan");
    acute.unless(sign_of(x).lt(0), x.number(PI) - acute) * sign_of(y)
}

/// The hypotenuse. The sides are scaled first, so that the squares neither overflow nor vanish.
fn length<'a>(a: Wire<'a>, b: Wire<'a>) -> Wire<'a> {
    let (a, b) = (a.then("Abs"), b.then("Abs"));
    let (larger, is_infinite) = (a.pair("Max", b), a.eq(f64::INFINITY) | b.eq(f64::INFINITY));
    let scale = larger.unless(larger.eq(0) | is_infinite, 1);
    let (a, b) = (a / scale, b / scale);
    ((a * a + b * b).then("Sqrt") * scale).unless(is_infinite, f64::INFINITY)
}

/// ONNX shifts only unsigned integers, and leaves open what a count past their width does.
fn shift<'a>(x: Wire<'a>, count: Wire<'a>, direction: &'static str) -> Wire<'a> {
    let count = count.cast(DType::I64);
    let is_beyond = count.lt(0) | count.ge(64);
    let (bits, count) = (x.cast(DType::U64).unless(is_beyond, 0), count.unless(is_beyond, 0).cast(DType::U64));
    bits.apply("BitShift", &[count], vec![Attribute::text("direction", direction)], bits.shape()).cast(x.dtype())
}

pub(super) fn compare<'a>(op: CompareOp, a: Wire<'a>, b: Wire<'a>) -> Wire<'a> {
    match op {
        CompareOp::Eq => a.eq(b),
        CompareOp::Ne if a.name() == b.name() && a.dtype().is_float() => {
            a.builder.node("IsNaN", &[a.widened()], Vec::new(), TensorType::new(DType::Bool, a.shape()))
        }
        CompareOp::Ne => !a.eq(b),
        CompareOp::Lt => a.lt(b),
        CompareOp::Le => a.compare("LessOrEqual", b),
        CompareOp::Gt => a.compare("Greater", b),
        CompareOp::Ge => a.ge(b),
    }
}

pub(super) fn random<'a>(builder: &'a Builder, distribution: Distribution, ty: &TensorType) -> Wire<'a> {
    let draw = |op, dtype| builder.full(0, &TensorType::new(dtype, ty.shape.clone())).then(op);
    let uniform = |dtype| draw("RandomUniformLike", dtype);
    match distribution {
        // Rounding to half precision must not reach 1.
        Distribution::Uniform if ty.dtype.is_half() => {
            let steps = if ty.dtype == DType::F16 { 2048 } else { 256 };
            (uniform(DType::F32) * steps).then("Floor") / steps
        }
        Distribution::Uniform => uniform(ty.dtype),
        Distribution::Normal => draw("RandomNormalLike", ty.dtype.widened()),
        Distribution::Bernoulli { probability, value } => uniform(DType::F32).lt(probability).cast(ty.dtype) * value,
        Distribution::Integer { low, high } => {
            let offsets = (uniform(DType::F64) * (high as f64 - low as f64) + low as f64).then("Floor");
            offsets.cast(DType::I64).pair("Max", low).pair("Min", high - 1)
        }
    }
    .cast(ty.dtype)
}
