//! The table of elementwise kernels, which serves single operations and fused loops alike.

use std::ops::{BitAnd, BitOr, BitXor};

use half::{bf16, f16};
use pelton_ir::{Activation, BinaryOp, CompareOp, Composite, DType, Op, Result, UnaryOp, ensure, lookup};
use pelton_kernels::number::{Integer, Number, next_after};
use pelton_kernels::{activation, math};

use super::cast;
use crate::kernel::Kernel;
use crate::map::Map;
use crate::view::View;

/// The kernel for a function of `pelton_kernels` over runs of float32.
macro_rules! vector {
    ($function:path, $($input:ident),+) => {
        Kernel::floats::<{ [$(stringify!($input)),+].len() }>(|out, [$($input,)+ ..], len| {
            // SAFETY: runs hold `len` floats.
            unsafe { $function($($input.cast(),)+ out.cast(), len) }
        })
    };
}

/// The kernel of an operation whose last operand has this dtype, which has been widened if the operation needs that.
#[inline]
pub(super) fn kernel(op: &Op, dtype: DType) -> Option<Kernel> {
    lookup!(*op, {
        Op::Unary(op) => unary(op, dtype),
        Op::Binary(op) => binary(op, dtype),
        Op::Compare(op) => compare(op, dtype),
        Op::Select => with_bits!(dtype, T => Kernel::select::<T>()),
        Op::Cast(to) => cast::kernel(dtype, to),
        Op::Composite(Composite::QuantizeBytes { dtype }) => cast::quantizer(dtype),
        Op::Composite(Composite::Requantize { dtype }) => cast::requantizer(dtype),
        Op::Composite(Composite::DequantizeBytes { dtype }) => cast::dequantizer(dtype),
        Op::Composite(ref composite) if dtype == DType::F32 => activation(composite)?,
    })
}

/// Runs an operation that has a [`kernel`].
#[inline]
pub(super) fn run(op: &Op, map: Map<'_>) -> Result<View> {
    let last = &map.inputs[map.inputs.len() - 1];
    if let Op::Binary(binary) = *op
        && op.can_fail_on_values(last.dtype)
        && map.result.known_elements() > 0
    {
        with_integer!(last.dtype, T => check_right_operand::<T>(binary, last))?;
    }
    map.apply(kernel(op, last.dtype).expect("only elementwise operations are routed here"))
}

fn check_right_operand<T: Integer>(op: BinaryOp, operand: &View) -> Result<()> {
    let operand = operand.distinct().row_major()?;
    let mut values = operand.data::<T>().iter();
    if op == BinaryOp::Pow {
        ensure!(values.all(|&n| n >= T::ZERO), Value, "an integer has no negative powers; convert to a float first");
    } else {
        ensure!(values.all(|&n| n != T::ZERO), ZeroDivision, "integer division by zero");
    }
    Ok(())
}

fn unary(op: UnaryOp, dtype: DType) -> Kernel {
    use UnaryOp::*;
    match (op, dtype) {
        (Exp, DType::F32) => vector!(math::exp, x),
        (Expm1, DType::F32) => vector!(math::expm1, x),
        (Log, DType::F32) => vector!(math::log, x),
        (Log1p, DType::F32) => vector!(math::log1p, x),
        (Sin, DType::F32) => vector!(math::sin, x),
        (Cos, DType::F32) => vector!(math::cos, x),
        (Tanh, DType::F32) => vector!(math::tanh, x),
        (Erf, DType::F32) => vector!(math::erf, x),
        (Neg, _) => with_number!(dtype, T => Kernel::unary(T::negated)),
        (Abs, _) => with_number!(dtype, T => Kernel::unary(T::magnitude)),
        (Sign, _) => with_number!(dtype, T => Kernel::unary(T::sign)),
        (Not, DType::Bool) => Kernel::unary(|x: u8| u8::from(x == 0)),
        (Not, _) => with_bits!(dtype, T => Kernel::unary(|x: T| !x)),
        (Floor | Ceil | Round | Trunc, _) if !dtype.is_float() => with_bits!(dtype, T => Kernel::unary(|x: T| x)),
        (Floor, _) => with_real!(dtype, T => Kernel::unary(T::floor)),
        (Ceil, _) => with_real!(dtype, T => Kernel::unary(T::ceil)),
        (Round, _) => with_real!(dtype, T => Kernel::unary(T::round_ties_even)),
        (Trunc, _) => with_real!(dtype, T => Kernel::unary(T::trunc)),
        (Sqrt, _) => with_real!(dtype, T => Kernel::unary(T::sqrt)),
        (Exp, _) => Kernel::slices(math::wide::exp),
        (Expm1, _) => scalar(dtype, f64::exp_m1),
        (Log, _) => scalar(dtype, f64::ln),
        (Log1p, _) => scalar(dtype, f64::ln_1p),
        (Log2, _) => scalar(dtype, f64::log2),
        (Log10, _) => scalar(dtype, f64::log10),
        (Sin, _) => scalar(dtype, f64::sin),
        (Cos, _) => scalar(dtype, f64::cos),
        (Tan, _) => scalar(dtype, f64::tan),
        (Asin, _) => scalar(dtype, f64::asin),
        (Acos, _) => scalar(dtype, f64::acos),
        (Atan, _) => scalar(dtype, f64::atan),
        (Sinh, _) => scalar(dtype, f64::sinh),
        (Cosh, _) => scalar(dtype, f64::cosh),
        (Tanh, _) => scalar(dtype, f64::tanh),
        // The standard library lacks these functions, or overflows early in them.
        (Asinh, _) => scalar(dtype, libm::asinh),
        (Acosh, _) => scalar(dtype, |x| if x < 1.0 { f64::NAN } else { libm::acosh(x) }),
        (Atanh, _) => scalar(dtype, libm::atanh),
        (Erf, _) => scalar(dtype, libm::erf),
    }
}

/// A function without a vector kernel is computed in float64, one element at a time.
fn scalar(dtype: DType, f: impl Fn(f64) -> f64 + Sync + 'static) -> Kernel {
    match dtype {
        DType::F32 => Kernel::slices(move |x: &[f32], out: &mut [f32]| {
            out.iter_mut().zip(x).for_each(|(out, &x)| *out = f(x.into()) as f32);
        }),
        _ => Kernel::unary(f),
    }
}

fn binary(op: BinaryOp, dtype: DType) -> Kernel {
    use BinaryOp::*;
    match (op, dtype) {
        (Add, DType::Bool) | (Or, _) => with_bits!(dtype, T => Kernel::binary(<T as BitOr>::bitor)),
        (And, _) => with_bits!(dtype, T => Kernel::binary(<T as BitAnd>::bitand)),
        (Xor, _) => with_bits!(dtype, T => Kernel::binary(<T as BitXor>::bitxor)),
        (Add, _) => with_number!(dtype, T => Kernel::binary(T::plus)),
        (Sub, _) => with_number!(dtype, T => Kernel::binary(T::minus)),
        (Mul, _) => with_number!(dtype, T => Kernel::binary(T::times)),
        (Div, _) => with_real!(dtype, T => Kernel::binary(<T as std::ops::Div>::div)),
        (FloorDiv, _) => with_number!(dtype, T => Kernel::binary(|a: T, b| a.floor_div_rem(b).0)),
        (Rem, _) => with_number!(dtype, T => Kernel::binary(|a: T, b| a.floor_div_rem(b).1)),
        (Pow, DType::F32) => Kernel::two_slices(math::wide::pow),
        (Pow, _) => with_number!(dtype, T => Kernel::binary(T::power)),
        (Max, _) => with_number!(dtype, T => Kernel::binary(T::larger)),
        (Min, _) => with_number!(dtype, T => Kernel::binary(T::smaller)),
        (Atan2, DType::F32) => Kernel::two_slices(math::wide::atan2),
        (Atan2, _) => Kernel::binary(f64::atan2),
        (Hypot, _) => with_real!(dtype, T => Kernel::binary(T::hypot)),
        (CopySign, _) => with_real!(dtype, T => Kernel::binary(T::copysign)),
        (NextAfter, DType::F16) => Kernel::binary(next_after::<f16, u16>),
        (NextAfter, DType::BF16) => Kernel::binary(next_after::<bf16, u16>),
        (NextAfter, DType::F32) => Kernel::binary(next_after::<f32, u32>),
        (NextAfter, _) => Kernel::binary(next_after::<f64, u64>),
        (Shl, _) => with_integer!(dtype, T => Kernel::binary(T::shifted_left)),
        (Shr, _) => with_integer!(dtype, T => Kernel::binary(T::shifted_right)),
    }
}

fn compare(op: CompareOp, dtype: DType) -> Kernel {
    let kernel = with_number!(dtype, T => match op {
        CompareOp::Eq => Kernel::binary(|a: T, b| u8::from(a == b)),
        CompareOp::Ne => Kernel::binary(|a: T, b| u8::from(a != b)),
        CompareOp::Lt | CompareOp::Gt => Kernel::binary(|a: T, b| u8::from(a < b)),
        CompareOp::Le | CompareOp::Ge => Kernel::binary(|a: T, b| u8::from(a <= b)),
    });
    Kernel { is_mirrored: matches!(op, CompareOp::Gt | CompareOp::Ge), ..kernel }
}

fn activation(composite: &Composite) -> Option<Kernel> {
    use Activation::*;
    lookup!(*composite, {
        Composite::Activation(Relu) => vector!(activation::relu, x),
        Composite::Activation(Sigmoid) => vector!(activation::sigmoid, x),
        Composite::Activation(Silu) => vector!(activation::silu, x),
        Composite::Activation(Gelu) => vector!(activation::gelu, x),
        Composite::Activation(GeluTanh) => vector!(activation::gelu_tanh, x),
        Composite::ActivationGrad(Relu) => vector!(activation::relu_grad, grad, saved),
        Composite::ActivationGrad(Sigmoid) => vector!(activation::sigmoid_grad, grad, saved),
        Composite::ActivationGrad(Silu) => vector!(activation::silu_grad, grad, saved),
        Composite::ActivationGrad(Gelu) => vector!(activation::gelu_grad, grad, saved),
        Composite::ActivationGrad(GeluTanh) => vector!(activation::gelu_tanh_grad, grad, saved),
        Composite::TanhGrad => vector!(activation::tanh_grad, grad, y),
    })
}
