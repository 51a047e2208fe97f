//! One device of an instance, and its buffers.

use std::any::Any;
use std::ptr::null_mut;
use std::sync::Arc;

use pelton_abi::{PeltonBuffer, PeltonDevice, PeltonInstance};
use pelton_device::{Buffer, Device, Program, Stream};
use pelton_ir::{Graph, Result, TensorType, ensure, error};

use super::Library;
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

pub(super) struct PluginBuffer {
    owned: Owned<PeltonBuffer>,
    index: usize,
    /// Of the run that writes it.
    ticket: u64,
    /// After `owned`, since a buffer is released before the instance whose run made it.
    _instance: Arc<Owned<PeltonInstance>>,
}

impl Buffer for PluginBuffer {
    fn is_complete(&self) -> bool {
        self.owned.library.has_reached(self.index, self.ticket, 0)
    }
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

    /// Takes charge of a buffer that the plugin has made.
    pub fn adopt(&self, call: &Call<'_>, raw: *mut PeltonBuffer, ticket: u64) -> Result<Arc<dyn Buffer>> {
        ensure!(!raw.is_null(), Runtime, "the plugin of {} gave no buffer", self.name);
        let owned = Owned::new(self.library(), call, Kind::Buffer, call.device(self.index)?, raw);
        Ok(Arc::new(PluginBuffer { owned, index: self.index, ticket, _instance: self.instance.clone() }))
    }

    /// The plugin's pointer, if the buffer is this device's.
    pub fn raw(&self, call: &Call<'_>, buffer: &dyn Buffer) -> Result<*mut PeltonBuffer> {
        let is_own = |it: &&PluginBuffer| Arc::ptr_eq(&it.owned.library, self.library()) && it.index == self.index;
        let own = (buffer as &dyn Any).downcast_ref().filter(is_own);
        own.map(|own| own.owned.raw(call)).ok_or_else(|| error!(Runtime, "{} got another device's buffer", self.name))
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
            self.adopt(call, raw, 0)
        })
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
        Ok(Arc::new(PluginProgram { device: self.clone(), graph }))
    }

    fn finish(&self) -> Result<()> {
        self.library().finish(self.index).map_err(|error| error.within(&self.name))
    }

    fn empty_cache(&self) {
        self.library().empty_cache(self.index);
    }
}
