//! ONNX's element types.

use std::fmt;

use pelton_ir::{DType, Result, bail, error};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Element {
    Plain(DType),
    Narrow(Narrow),
    String,
}

/// A type for storage only. Each element is held as a code in the low bits of a byte.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Narrow {
    E4M3Fn,
    E4M3FnUz,
    E5M2,
    E5M2FnUz,
    E8M0,
    E2M3,
    E3M2,
    E2M1,
    I4,
    U4,
    I2,
    U2,
}

/// Each with its number in `TensorProto.DataType`, its name there, and its name in NumPy or ml_dtypes.
const ELEMENTS: [(i32, Element, &str, &str); 26] = {
    use {DType::*, Element::Narrow as Coded, Element::Plain, Narrow::*};
    [
        (1, Plain(F32), "float", "float32"),
        (2, Plain(U8), "uint8", "uint8"),
        (3, Plain(I8), "int8", "int8"),
        (4, Plain(U16), "uint16", "uint16"),
        (5, Plain(I16), "int16", "int16"),
        (6, Plain(I32), "int32", "int32"),
        (7, Plain(I64), "int64", "int64"),
        (8, Element::String, "string", "object"),
        (9, Plain(Bool), "bool", "bool"),
        (10, Plain(F16), "float16", "float16"),
        (11, Plain(F64), "double", "float64"),
        (12, Plain(U32), "uint32", "uint32"),
        (13, Plain(U64), "uint64", "uint64"),
        (16, Plain(BF16), "bfloat16", "bfloat16"),
        (17, Coded(E4M3Fn), "float8e4m3fn", "float8_e4m3fn"),
        (18, Coded(E4M3FnUz), "float8e4m3fnuz", "float8_e4m3fnuz"),
        (19, Coded(E5M2), "float8e5m2", "float8_e5m2"),
        (20, Coded(E5M2FnUz), "float8e5m2fnuz", "float8_e5m2fnuz"),
        (21, Coded(U4), "uint4", "uint4"),
        (22, Coded(I4), "int4", "int4"),
        (23, Coded(E2M1), "float4e2m1", "float4_e2m1fn"),
        (24, Coded(E8M0), "float8e8m0", "float8_e8m0fnu"),
        (25, Coded(U2), "uint2", "uint2"),
        (26, Coded(I2), "int2", "int2"),
        (27, Coded(E2M3), "float6e2m3", "float6_e2m3fn"),
        (28, Coded(E3M2), "float6e3m2", "float6_e3m2fn"),
    ]
};

impl Element {
    pub const FLOAT: Self = Self::Plain(DType::F32);

    pub fn all() -> impl Iterator<Item = Self> {
        ELEMENTS.iter().map(|row| row.1)
    }

    pub fn from_code(code: i64) -> Result<Self> {
        let found = ELEMENTS.iter().find(|row| i64::from(row.0) == code).map(|row| row.1);
        found.ok_or_else(|| match code {
            14 | 15 => error!(Unsupported, "complex numbers are not supported"),
            _ => error!(Unsupported, "the element type {code} is not known"),
        })
    }

    fn row(self) -> &'static (i32, Self, &'static str, &'static str) {
        ELEMENTS.iter().find(|row| row.1 == self).expect("the table has every element")
    }

    pub fn code(self) -> i32 {
        self.row().0
    }

    pub fn onnx_name(self) -> &'static str {
        self.row().2
    }

    pub fn numpy_name(self) -> &'static str {
        self.row().3
    }

    /// Of one element in a file.
    pub fn bits(self) -> usize {
        match self {
            Self::Plain(dtype) => 8 * dtype.bytes(),
            Self::Narrow(narrow) => narrow.bits(),
            Self::String => 0,
        }
    }

    pub fn dtype(self) -> Result<DType> {
        let Self::Plain(dtype) = self else { bail!(DType, "is not defined for {self}") };
        Ok(dtype)
    }
}

impl Narrow {
    pub fn bits(self) -> usize {
        match self {
            Self::E4M3Fn | Self::E4M3FnUz | Self::E5M2 | Self::E5M2FnUz | Self::E8M0 => 8,
            Self::E2M3 | Self::E3M2 => 6,
            Self::E2M1 | Self::I4 | Self::U4 => 4,
            Self::I2 | Self::U2 => 2,
        }
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::String { "string" } else { self.numpy_name() })
    }
}
