use std::ops::{BitAnd, BitOr, BitXor};

use half::{bf16, f16};
use pelton_ir::{Activation, BinaryOp, CompareOp, DType, Result, UnaryOp, ensure};
use pelton_kernels::number::{Integer, Number, Real, next_after};
use pelton_kernels::{activation, math};

use crate::map::Map;
use crate::view::View;

pub(super) fn unary(op: UnaryOp, map: Map<'_>) -> Result<View> {
    use UnaryOp::*;
    let dtype = map.result.dtype;
    match (op, dtype) {
        (Exp, DType::F32) => map.unary_kernel(math::exp),
        (Expm1, DType::F32) => map.unary_kernel(math::expm1),
        (Log, DType::F32) => map.unary_kernel(math::log),
        (Log1p, DType::F32) => map.unary_kernel(math::log1p),
        (Sin, DType::F32) => map.unary_kernel(math::sin),
        (Cos, DType::F32) => map.unary_kernel(math::cos),
        (Tanh, DType::F32) => map.unary_kernel(math::tanh),
        (Erf, DType::F32) => map.unary_kernel(math::erf),
        (Neg, _) => with_number!(dtype, T => map.unary(T::negated)),
        (Abs, _) => with_number!(dtype, T => map.unary(T::magnitude)),
        (Sign, _) => with_number!(dtype, T => map.unary(T::sign)),
        (Not, DType::Bool) => map.unary(|x: u8| u8::from(x == 0)),
        (Not, _) => with_bits!(dtype, T => map.unary(|x: T| !x)),
        (Floor | Ceil | Round | Trunc, _) if !dtype.is_float() => with_bits!(dtype, T => map.unary(|x: T| x)),
        (Floor, _) => with_real!(dtype, T => map.unary(T::floor)),
        (Ceil, _) => with_real!(dtype, T => map.unary(T::ceil)),
        (Round, _) => with_real!(dtype, T => map.unary(T::round_ties_even)),
        (Trunc, _) => with_real!(dtype, T => map.unary(T::trunc)),
        (Sqrt, _) => with_real!(dtype, T => map.unary(T::sqrt)),
        (Exp, _) => scalar(map, f64::exp),
        (Expm1, _) => scalar(map, f64::exp_m1),
        (Log, _) => scalar(map, f64::ln),
        (Log1p, _) => scalar(map, f64::ln_1p),
        (Log2, _) => scalar(map, f64::log2),
        (Log10, _) => scalar(map, f64::log10),
        (Sin, _) => scalar(map, f64::sin),
        (Cos, _) => scalar(map, f64::cos),
        (Tan, _) => scalar(map, f64::tan),
        (Asin, _) => scalar(map, f64::asin),
        (Acos, _) => scalar(map, f64::acos),
        (Atan, _) => scalar(map, f64::atan),
        (Sinh, _) => scalar(map, f64::sinh),
        (Cosh, _) => scalar(map, f64::cosh),
        (Tanh, _) => scalar(map, f64::tanh),
        (Asinh, _) => scalar(map, f64::inverse_sinh),
        (Acosh, _) => scalar(map, f64::inverse_cosh),
        (Atanh, _) => scalar(map, f64::inverse_tanh),
        (Erf, _) => scalar(map, f64::error_function),
    }
}

/// A function without a vector kernel is computed in float64, one element at a time.
fn scalar(map: Map<'_>, f: fn(f64) -> f64) -> Result<View> {
    if map.result.dtype == DType::F32 { map.unary(|x: f32| f(x.into()) as f32) } else { map.unary(f) }
}

pub(super) fn binary(op: BinaryOp, map: Map<'_>) -> Result<View> {
    use BinaryOp::*;
    let dtype = map.result.dtype;
    if dtype.is_integer() && matches!(op, FloorDiv | Rem | Pow) && map.result.known_elements() > 0 {
        with_integer!(dtype, T => check_right_operand::<T>(op, &map.inputs[1]))?;
    }
    match (op, dtype) {
        (Add, DType::Bool) | (Or, _) => with_bits!(dtype, T => map.binary(<T as BitOr>::bitor)),
        (And, _) => with_bits!(dtype, T => map.binary(<T as BitAnd>::bitand)),
        (Xor, _) => with_bits!(dtype, T => map.binary(<T as BitXor>::bitxor)),
        (Add, _) => with_number!(dtype, T => map.binary(T::plus)),
        (Sub, _) => with_number!(dtype, T => map.binary(T::minus)),
        (Mul, _) => with_number!(dtype, T => map.binary(T::times)),
        (Div, _) => with_real!(dtype, T => map.binary(<T as std::ops::Div>::div)),
        (FloorDiv, _) => with_number!(dtype, T => map.binary(|a: T, b| a.floor_div_rem(b).0)),
        (Rem, _) => with_number!(dtype, T => map.binary(|a: T, b| a.floor_div_rem(b).1)),
        (Pow, _) => with_number!(dtype, T => map.binary(T::power)),
        (Max, _) => with_number!(dtype, T => map.binary(T::larger)),
        (Min, _) => with_number!(dtype, T => map.binary(T::smaller)),
        (Atan2, _) => with_real!(dtype, T => map.binary(T::atan2)),
        (Hypot, _) => with_real!(dtype, T => map.binary(T::hypot)),
        (CopySign, _) => with_real!(dtype, T => map.binary(T::copysign)),
        (NextAfter, DType::F16) => map.binary(next_after::<f16, u16>),
        (NextAfter, DType::BF16) => map.binary(next_after::<bf16, u16>),
        (NextAfter, DType::F32) => map.binary(next_after::<f32, u32>),
        (NextAfter, _) => map.binary(next_after::<f64, u64>),
        (Shl, _) => with_integer!(dtype, T => map.binary(T::shifted_left)),
        (Shr, _) => with_integer!(dtype, T => map.binary(T::shifted_right)),
    }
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

pub(super) fn compare(op: CompareOp, map: Map<'_>) -> Result<View> {
    let mirrored = [map.inputs[1], map.inputs[0]];
    let map = if matches!(op, CompareOp::Gt | CompareOp::Ge) { Map { inputs: &mirrored, ..map } } else { map };
    with_number!(mirrored[0].dtype, T => match op {
        CompareOp::Eq => map.binary(|a: T, b| u8::from(a == b)),
        CompareOp::Ne => map.binary(|a: T, b| u8::from(a != b)),
        CompareOp::Lt | CompareOp::Gt => map.binary(|a: T, b| u8::from(a < b)),
        CompareOp::Le | CompareOp::Ge => map.binary(|a: T, b| u8::from(a <= b)),
    })
}

pub(super) fn activation(activation: Activation, map: Map<'_>) -> Result<View> {
    map.unary_kernel(match activation {
        Activation::Relu => activation::relu,
        Activation::Sigmoid => activation::sigmoid,
        Activation::Silu => activation::silu,
        Activation::Gelu => activation::gelu,
        Activation::GeluTanh => activation::gelu_tanh,
    })
}

pub(super) fn activation_grad(activation: Activation, map: Map<'_>) -> Result<View> {
    map.binary_kernel(match activation {
        Activation::Relu => activation::relu_grad,
        Activation::Sigmoid => activation::sigmoid_grad,
        Activation::Silu => activation::silu_grad,
        Activation::Gelu => activation::gelu_grad,
        Activation::GeluTanh => activation::gelu_tanh_grad,
    })
}
