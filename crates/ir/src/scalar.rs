use crate::{DType, Kind, Result, Size, bail};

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

    /// The number as an integer, truncated if need be, and as a float. A size that is still symbolic is an error.
    #[inline]
    pub fn whole_and_real(&self) -> Result<(i128, f64)> {
        Ok(match *self {
            Self::Bool(value) => (value.into(), value.into()),
            Self::Int(value) => (value, value as f64),
            Self::Float(value) => (value as i128, value),
            Self::Size(ref size) => size.known().map(|size| (size as i128, size as f64))?,
        })
    }

    /// The dtype of an operation between this and a tensor, whose dtype wins unless it is of an earlier kind.
    pub fn dtype_beside(&self, tensor: DType) -> DType {
        if self.kind() > tensor.kind() { self.kind().default_dtype() } else { tensor }
    }

    /// Refuses a value that an integer dtype would wrap.
    pub fn check_fits(&self, dtype: DType) -> Result<()> {
        let fits = |value| dtype.integer_range().contains(&value);
        match *self {
            _ if !dtype.is_integer() => Ok(()),
            Self::Int(value) if !fits(value) => bail!(Overflow, "{value} does not fit in {dtype}; use a wider dtype"),
            Self::Float(x) if x.is_nan() || !fits(x as i128) => bail!(Overflow, "{x} does not fit in {dtype}"),
            _ => Ok(()),
        }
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
