use std::fmt;
use std::ops::RangeInclusive;

use crate::{Result, bail};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum DType {
    Bool,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    F16,
    BF16,
    F32,
    F64,
}

/// In the order of promotion: the later kind wins.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Bool,
    Integer,
    Float,
}

use DType::*;

impl DType {
    pub const ALL: [Self; 13] = [Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64];

    pub fn name(self) -> &'static str {
        match self {
            Bool => "bool",
            I8 => "int8",
            I16 => "int16",
            I32 => "int32",
            I64 => "int64",
            U8 => "uint8",
            U16 => "uint16",
            U32 => "uint32",
            U64 => "uint64",
            F16 => "float16",
            BF16 => "bfloat16",
            F32 => "float32",
            F64 => "float64",
        }
    }

    #[inline]
    pub fn bytes(self) -> usize {
        match self {
            Bool | I8 | U8 => 1,
            I16 | U16 | F16 | BF16 => 2,
            I32 | U32 | F32 => 4,
            I64 | U64 | F64 => 8,
        }
    }

    #[inline]
    pub fn kind(self) -> Kind {
        match self {
            Bool => Kind::Bool,
            F16 | BF16 | F32 | F64 => Kind::Float,
            _ => Kind::Integer,
        }
    }

    #[inline]
    pub fn is_float(self) -> bool {
        self.kind() == Kind::Float
    }

    #[inline]
    pub fn is_integer(self) -> bool {
        self.kind() == Kind::Integer
    }

    pub fn is_unsigned(self) -> bool {
        matches!(self, U8 | U16 | U32 | U64)
    }

    #[inline]
    pub fn is_half(self) -> bool {
        matches!(self, F16 | BF16)
    }

    /// The dtype in which arithmetic on this one is done.
    #[inline]
    pub fn widened(self) -> Self {
        if self.is_half() { F32 } else { self }
    }

    /// The values of an integer dtype.
    pub fn integer_range(self) -> RangeInclusive<i128> {
        let count = 1i128 << (8 * self.bytes());
        if self.is_unsigned() { 0..=count - 1 } else { -count / 2..=count / 2 - 1 }
    }

    /// The Array API's promotion within a kind. Across kinds the later kind's dtype is kept, so that an integer
    /// mask never turns a float32 network into a float64 one.
    pub fn promote(self, other: Self) -> Result<Self> {
        if self == other {
            return Ok(self);
        }
        if self.kind() != other.kind() {
            return Ok(if self.kind() > other.kind() { self } else { other });
        }
        let (narrow, wide) = if self.bytes() <= other.bytes() { (self, other) } else { (other, self) };
        Ok(match (narrow, wide) {
            (F16, BF16) | (BF16, F16) => F32,
            _ if narrow.is_unsigned() == wide.is_unsigned() => wide,
            _ if narrow.is_unsigned() && narrow.bytes() < wide.bytes() => wide,
            _ if wide.bytes() == 1 => I16,
            _ if wide.bytes() == 2 => I32,
            _ if wide.bytes() == 4 => I64,
            _ => bail!(DType, "no integer dtype holds both {self} and {other}; convert one with astype"),
        })
    }
}

impl Kind {
    pub fn default_dtype(self) -> DType {
        match self {
            Self::Bool => Bool,
            Self::Integer => I64,
            Self::Float => F32,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A float32 that rounds to the same 16-bit float as `x` does. The nearest one may be a tie where `x` is none.
#[inline]
pub fn rounded_to_odd(x: f64) -> f32 {
    let nearest = x as f32;
    if !x.is_finite() || f64::from(nearest) == x {
        return nearest;
    }
    f32::from_bits((nearest.to_bits() - u32::from(f64::from(nearest).abs() > x.abs())) | 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_promote_to_the_smallest_dtype_that_holds_both() {
        let integers = || DType::ALL.into_iter().filter(|dtype| dtype.is_integer());
        let holds = |outer: DType, inner: DType| {
            let (outer, inner) = (outer.integer_range(), inner.integer_range());
            outer.contains(inner.start()) && outer.contains(inner.end())
        };
        for (a, b) in integers().flat_map(|a| integers().map(move |b| (a, b))) {
            let smallest = integers().filter(|&c| holds(c, a) && holds(c, b)).min_by_key(|c| c.bytes());
            assert_eq!(a.promote(b).ok(), smallest, "{a} with {b}");
        }
    }
}
