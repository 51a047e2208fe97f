//! What a device offers to other libraries in this process, and to the devices of other processes.

use std::any::Any;
use std::sync::Arc;

use pelton_ir::{Result, TensorType};

use crate::{Buffer, Value};

/// Whatever keeps another library's memory in place.
pub type Owner = Box<dyn Any + Send + Sync>;

/// Where elements lie in a device's memory.
pub struct Location {
    pub address: u64,
    /// In elements.
    pub strides: Vec<i64>,
}

pub trait Interop {
    /// Also makes a stream, as DLPack numbers it, wait for the work so far.
    fn locate(&self, value: &Value, stream: Option<i64>) -> Result<Location>;

    /// Makes the buffer a shared one, and tells whether it now is. It must be so already, or else `is_private`: held by
    /// nobody but the caller, whose tensor may see the other library's writes.
    fn share(&self, value: &Value, is_private: bool) -> Result<bool>;

    /// A shared buffer in memory that lasts as long as `owner`.
    fn import(&self, ty: &TensorType, location: Location, owner: Owner, is_donated: bool) -> Result<Arc<dyn Buffer>>;

    /// Writes the elements of `source` into a shared, row-major buffer of its type.
    fn write(&self, source: &dyn Buffer, target: &dyn Buffer) -> Result<()>;

    /// This device's part in a collective, a send or a receive. `rank` is the root, or the other end.
    fn exchange(
        &self,
        kind: &str,
        rank: usize,
        operand: Option<&dyn Buffer>,
        result: Option<&TensorType>,
    ) -> Result<Option<Arc<dyn Buffer>>>;
}
