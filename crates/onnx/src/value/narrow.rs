//! Between the codes of the narrow types and numbers.

use std::ops::RangeInclusive;

use pelton_ir::{BinaryOp, DType, Result};
use pelton_tensor::Tensor;

use super::Narrow;

/// How a number becomes a code where it has none of its own.
#[derive(Clone, Copy)]
pub struct Rounding {
    /// Whether one that is too large becomes the largest, rather than infinity or NaN.
    pub saturates: bool,
    /// For E8M0, the factor over a power of two from which the next one is taken.
    pub threshold: f64,
}

impl Rounding {
    pub const UP: f64 = 1.0f64.next_up();
    pub const NEAREST: f64 = 1.5;
    pub const DOWN: f64 = 2.0;
}

/// A signed float. Its codes without the sign count its magnitudes upwards.
struct Format {
    mantissa_bits: i32,
    bias: i32,
    largest: i32,
    infinity: Option<i32>,
    /// Where it is the code of a negative zero, there is no such zero.
    nan: Option<i32>,
}

impl Format {
    fn magnitude(&self, code: i32) -> f64 {
        let (exponent, fraction) = (code >> self.mantissa_bits, code & ((1 << self.mantissa_bits) - 1));
        let significand = fraction + if exponent > 0 { 1 << self.mantissa_bits } else { 0 };
        f64::from(significand) * 2f64.powi(exponent.max(1) - self.bias - self.mantissa_bits)
    }
}

const E8M0_NAN: i32 = 255;

impl Narrow {
    fn format(self) -> Option<Format> {
        let (mantissa_bits, bias, largest, infinity, nan) = match self {
            Self::E4M3Fn => (3, 7, 0x7e, None, Some(0x7f)),
            Self::E4M3FnUz => (3, 8, 0x7f, None, Some(0x80)),
            Self::E5M2 => (2, 15, 0x7b, Some(0x7c), Some(0x7e)),
            Self::E5M2FnUz => (2, 16, 0x7f, None, Some(0x80)),
            Self::E2M3 => (3, 1, 0x1f, None, None),
            Self::E3M2 => (2, 3, 0x1f, None, None),
            Self::E2M1 => (1, 1, 0x7, None, None),
            _ => return None,
        };
        Some(Format { mantissa_bits, bias, largest, infinity, nan })
    }

    pub fn integer_range(self) -> Option<RangeInclusive<i64>> {
        let count = 1 << self.bits();
        match self {
            Self::I4 | Self::I2 => Some(-count / 2..=count / 2 - 1),
            Self::U4 | Self::U2 => Some(0..=count - 1),
            _ => None,
        }
    }

    fn number(self, code: i32) -> f64 {
        let Some(format) = self.format() else {
            return if code == E8M0_NAN { f64::NAN } else { 2f64.powi(code - 127) };
        };
        let sign_bit = 1 << (self.bits() - 1);
        let (sign, rest) = (if code & sign_bit == 0 { 1.0 } else { -1.0 }, code & !sign_bit);
        match () {
            () if Some(rest) == format.infinity => sign * f64::INFINITY,
            () if Some(code) == format.nan || rest > format.largest => f64::NAN,
            () => sign * format.magnitude(rest),
        }
    }

    /// Gives int8 or float32.
    pub fn decode(self, codes: &Tensor) -> Result<Tensor> {
        let (count, spare) = (1 << self.bits(), 8 - self.bits() as i64);
        match self.integer_range() {
            Some(range) if *range.start() < 0 => codes.astype(DType::I8)?.shl(spare)?.shr(spare),
            Some(_) => codes.and(i64::from(count - 1))?.astype(DType::I8),
            None => {
                let numbers: Vec<_> = (0..256).map(|code| self.number(code % count) as f32).collect();
                Tensor::from_slice(&numbers, [numbers.len()])?.take(codes, 0)
            }
        }
    }

    /// A float code is the nearest, or the even one of two. Among integers, an integer that is out of range wraps, and
    /// a float becomes zero, as in ml_dtypes.
    pub fn encode(self, x: &Tensor, rounding: Rounding) -> Result<Tensor> {
        if let Some(range) = self.integer_range() {
            let whole = x.astype(DType::I64)?;
            let is_lost = whole.clamp(*range.start(), *range.end())?.ne(&whole)?.and(x.dtype().is_float())?;
            return whole.unless(&is_lost, 0)?.and((1 << self.bits()) - 1)?.astype(DType::U8);
        }
        let x = x.detach().astype(DType::F64)?;
        let (magnitude, is_nan) = (x.abs()?, x.ne(&x)?);
        let count_up_to = |bounds: Vec<f64>, with_equal| {
            Tensor::from_slice(&bounds, [bounds.len()])?.search_sorted((&magnitude).into(), with_equal)
        };
        let Some(format) = self.format() else {
            let codes = count_up_to((0..E8M0_NAN).map(|code| self.number(code) * rounding.threshold).collect(), true)?;
            let codes = match rounding.saturates {
                true => codes.minimum(i64::from(E8M0_NAN - 1))?,
                false => codes.unless(&magnitude.lt(self.number(0))?, i64::from(E8M0_NAN))?,
            };
            return codes.unless(&is_nan, i64::from(E8M0_NAN))?.astype(DType::U8);
        };
        let middle = |code| (format.magnitude(code) + format.magnitude(code + 1)) / 2.0;
        let middles: Vec<_> = (0..=format.largest).map(middle).collect();
        let (below, above) = (count_up_to(middles.clone(), false)?, count_up_to(middles, true)?);
        let codes = below.and(1)?.eq(0)?.choose(&below, above)?;
        let too_large = format.infinity.or(format.nan).filter(|_| !rounding.saturates).unwrap_or(format.largest);
        let codes = codes.unless(&codes.gt(i64::from(format.largest))?, i64::from(too_large))?;

        let sign_bit = 1 << (self.bits() - 1);
        let mut is_negative = x.number(1)?.binary(BinaryOp::CopySign, &x)?.lt(0)?;
        if format.nan == Some(sign_bit) {
            is_negative = is_negative.and(codes.ne(0)?)?;
        }
        let codes = codes.or(is_negative.choose(i64::from(sign_bit), 0)?)?;
        codes.unless(&is_nan, i64::from(format.nan.unwrap_or(sign_bit)))?.astype(DType::U8)
    }
}
