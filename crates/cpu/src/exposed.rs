use std::sync::Arc;

use pelton_device::Buffer;
use pelton_ir::{Result, TensorType};

use crate::view::{Output, View};

/// Row-major elements whose address another library may be given, for as long as this lives.
pub struct Exposed(View);

impl Exposed {
    /// Only for reading. It copies nothing if the buffer is row-major.
    pub fn of(buffer: &dyn Buffer) -> Result<Self> {
        View::of(buffer).row_major().map(Self)
    }

    /// For writing, until [`Self::buffer`] is called.
    pub fn unwritten(ty: &TensorType) -> Result<Self> {
        Ok(Self(Output::of(ty)?.finish()))
    }

    pub fn address(&self) -> usize {
        self.0.start().expose_provenance()
    }

    pub fn bytes(&self) -> usize {
        self.0.len() * self.0.dtype.bytes()
    }

    pub fn buffer(&self) -> Arc<dyn Buffer> {
        Arc::new(self.0.clone())
    }
}
