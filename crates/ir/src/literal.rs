use std::fmt;
use std::sync::Arc;

use crate::{Result, TensorType, ensure};

/// A tensor's values as data: row-major, in the machine's byte order. Clones share the bytes.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Literal(Arc<(TensorType, Vec<u8>)>);

impl Literal {
    pub fn new(ty: TensorType, bytes: Vec<u8>) -> Result<Self> {
        ty.check_bytes(&bytes)?;
        Ok(Self(Arc::new((ty, bytes))))
    }

    pub fn ty(&self) -> &TensorType {
        &self.0.0
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0.1
    }
}

impl fmt::Debug for Literal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.bytes().len())
    }
}

impl TensorType {
    /// Refuses bytes that are not exactly the elements of this type.
    pub fn check_bytes(&self, bytes: &[u8]) -> Result<()> {
        self.check()?;
        let expected = self.shape.element_count().known()? * self.dtype.bytes();
        ensure!(bytes.len() == expected, Value, "{self} takes {expected} bytes, not {}", bytes.len());
        Ok(())
    }
}
