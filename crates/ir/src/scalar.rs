use crate::{DType, Kind, Result, Size, ensure};

/// A number with a kind but no dtype of its own, like a Python number.
#[derive(Debug, Clone, PartialEq)]
pub enum Scalar {
    Bool(bool),
    /// Wide enough for both int64 and uint64.
    Int(i128),
    Float(f64),
    /// Becomes an `Int` when sizes are bound.
    Size(Size),
}

impl Scalar {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Bool(_) => Kind::Bool,
            Self::Int(_) | Self::Size(_) => Kind::Integer,
            Self::Float(_) => Kind::Float,
        }
    }

    /// The dtype of an operation between this and a tensor, whose dtype wins unless it is of an earlier kind.
    pub fn dtype_beside(&self, tensor: DType) -> DType {
        if self.kind() > tensor.kind() { self.kind().default_dtype() } else { tensor }
    }

    /// Refuses a value that an integer dtype would wrap.
    pub fn check_fits(&self, dtype: DType) -> Result<()> {
        if dtype.is_integer() {
            let fits = |value| dtype.integer_range().contains(&value);
            match *self {
                Self::Int(value) => {
                    ensure!(fits(value), Overflow, "{value} does not fit in {dtype}; use a wider dtype");
                }
                Self::Float(value) => {
                    ensure!(!value.is_nan() && fits(value as i128), Overflow, "{value} does not fit in {dtype}");
                }
                Self::Bool(_) | Self::Size(_) => {}
            }
        }
        Ok(())
    }
}

impl From<bool> for Scalar {
    fn from(value: bool) -> Self {
        Self::Bool(value)
    }
}

impl From<i64> for Scalar {
    fn from(value: i64) -> Self {
        Self::Int(value.into())
    }
}

impl From<f64> for Scalar {
    fn from(value: f64) -> Self {
        Self::Float(value)
    }
}

impl From<Size> for Scalar {
    fn from(size: Size) -> Self {
        size.constant().map_or(Self::Size(size), Self::from)
    }
}
