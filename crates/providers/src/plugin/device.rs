//! One device of an instance, and its buffers.

use std::any::Any;
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use pelton_abi::{PeltonBuffer, PeltonDevice, PeltonInstance};
use pelton_device::{Buffer, Device, Interop, Program, Stream, Value};
use pelton_ir::{Error, ErrorKind, Graph, Result, TensorType, ensure, error};

use super::Library;
use super::buffer::PluginBuffer;
use super::library::{Call, Kind, Owned, function};
use super::program::PluginProgram;
use super::status::checked;
use super::view::{with_graph, with_type};

#[derive(Clone)]
pub(super) struct PluginDevice {
    pub name: Arc<str>,
    pub instance: Arc<Owned<PeltonInstance>>,
    pub index: usize,
}

impl PluginDevice {
    pub fn library(&self) -> &Arc<Library> {
        &self.instance.library
    }

    /// Gives `work` the open device.
    pub fn with<R>(&self, work: impl FnOnce(&Call<'_>, *mut PeltonDevice) -> Result<R>) -> Result<R> {
        let call = self.library().enter().map_err(|error| error.within(&self.name))?;
        work(&call, call.device(self.index).map_err(|error| error.within(&self.name))?)
    }

    /// A failure that the values cause reads as it does on any other device. Others name this one.
    pub fn blamed(&self, error: Error) -> Error {
        match error.kind() {
            ErrorKind::Runtime | ErrorKind::Memory | ErrorKind::Unsupported => error.once_within(&self.name),
            _ => error,
        }
    }

    /// Takes charge of a buffer that the plugin has made.
    pub fn adopt(&self, call: &Call<'_>, raw: *mut PeltonBuffer, ticket: u64) -> Result<PluginBuffer> {
        ensure!(!raw.is_null(), Runtime, "the plugin of {} gave no buffer", self.name);
        let owned = Arc::new(Owned::new(self.library(), call, Kind::Buffer, call.device(self.index)?, raw));
        Ok(PluginBuffer { owned, device: self.clone(), ticket, sharing: OnceLock::new() })
    }

    /// Refuses a buffer that is not this device's.
    pub fn own<'a>(&self, buffer: &'a dyn Buffer) -> Result<&'a PluginBuffer> {
        let is_own =
            |it: &&PluginBuffer| Arc::ptr_eq(&it.owned.library, self.library()) && it.device.index == self.index;
        let own = (buffer as &dyn Any).downcast_ref().filter(is_own);
        own.ok_or_else(|| error!(Runtime, "{} got another device's buffer", self.name))
    }

    pub fn raw(&self, call: &Call<'_>, buffer: &dyn Buffer) -> Result<*mut PeltonBuffer> {
        Ok(self.own(buffer)?.owned.raw(call))
    }
}

impl Device for PluginDevice {
    fn stream(&self) -> Arc<Stream> {
        self.library().stream(self.index)
    }

    fn check(&self) -> Result<()> {
        self.with(|_, _| Ok(()))
    }

    fn upload(&self, ty: &TensorType, bytes: &[u8]) -> Result<Arc<dyn Buffer>> {
        ty.check_bytes(bytes)?;
        self.with(|call, device| {
            let (upload, mut raw) = (function!(call, upload), null_mut());
            // SAFETY: the bytes are those of the type.
            let outcome =
                with_type(ty, |ty| checked(|why| unsafe { upload(device, ty, bytes.as_ptr().cast(), &mut raw, why) }));
            outcome.map_err(|error| error.within(&format!("copying {ty} to {}", self.name)))?;
            Ok(Arc::new(self.adopt(call, raw, 0)?) as _)
        })
    }

    fn fetch(&self, from: &dyn Device, value: &Value) -> Result<Option<Arc<dyn Buffer>>> {
        let sibling = (from as &dyn Any).downcast_ref::<Self>().filter(|it| Arc::ptr_eq(it.library(), self.library()));
        match sibling.map_or(Ok(None), |from| self.copy(from, &*value.buffer, None)) {
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(None),
            outcome => outcome.map_err(|error| error.within(&format!("copying {} to {}", value.ty, self.name))),
        }
    }

    fn interop(&self) -> Option<&dyn Interop> {
        self.library().table().export_memory.map(|_| self as _)
    }

    fn download(&self, buffer: &dyn Buffer, bytes: &mut [u8]) -> Result<()> {
        self.with(|call, device| {
            let (download, raw) = (function!(call, download), self.raw(call, buffer)?);
            // SAFETY: the buffer is this device's, and the plugin is told how much room there is.
            let outcome = checked(|why| unsafe { download(device, raw, bytes.as_mut_ptr().cast(), bytes.len(), why) });
            outcome.map_err(|error| error.within(&format!("copying from {}", self.name)))
        })
    }

    fn supports(&self, node: &Graph) -> Result<bool> {
        self.with(|call, device| {
            // SAFETY: the view outlives the call.
            with_graph(node, |node| Ok(unsafe { function!(call, supports)(self.instance.raw(call), device, node) }))
        })
    }

    fn compile(&self, graph: Arc<Graph>) -> Result<Arc<dyn Program>> {
        Ok(Arc::new(PluginProgram::new(self, graph)))
    }

    fn finish(&self) -> Result<()> {
        self.library().finish(self.index).map_err(|error| error.within(&self.name))
    }

    fn empty_cache(&self) {
        self.library().empty_cache(self.index);
    }
}
