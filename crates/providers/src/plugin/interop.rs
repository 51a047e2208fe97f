//! A plugin's memory in the hands of other libraries and other processes.

use std::ffi::CString;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use pelton_abi::{PeltonExchange, PeltonMemory, PeltonType};
use pelton_device::{Buffer, Interop, Location, Owner, Value};
use pelton_ir::{Error, Result, Size, TensorType, ensure, error};

use super::buffer::Sharing;
use super::device::PluginDevice;
use super::status::checked;
use super::view::with_type;

const NO_STREAM: i64 = -1;

impl PluginDevice {
    fn cannot(&self, what: &str) -> Error {
        error!(Unsupported, "{} cannot {what}", self.name)
    }

    /// From one of the plugin's devices into `target`, or else into a new buffer, which it gives.
    pub(super) fn copy(
        &self,
        from: &Self,
        source: &dyn Buffer,
        target: Option<&dyn Buffer>,
    ) -> Result<Option<Arc<dyn Buffer>>> {
        self.with(|call, device| {
            let copy = call.table().copy.ok_or_else(|| self.cannot("copy a buffer"))?;
            let (origin, source, mut tickets) = (call.device(from.index)?, from.raw(call, source)?, [0; 2]);
            let mut raw = target.map_or(Ok(null_mut()), |target| self.raw(call, target))?;
            // SAFETY: each buffer belongs to the device that it comes with.
            checked(|why| unsafe { copy(origin, source, device, &mut raw, tickets.as_mut_ptr(), why) })?;
            self.library().note_ticket(from.index, tickets[0]);
            self.library().note_ticket(self.index, tickets[1]);
            target.is_none().then(|| Ok(Arc::new(self.adopt(call, raw, tickets[1])?) as _)).transpose()
        })
    }

    /// Also tells whether the buffer is the only view of its memory.
    fn export(&self, value: &Value, stream: i64) -> Result<(Location, bool)> {
        let mut strides = vec![0; value.ty.rank()];
        let size = size_of::<PeltonMemory>();
        let mut memory = PeltonMemory { size, address: 0, strides: strides.as_mut_ptr(), is_private: false };
        self.with(|call, device| {
            let export = call.table().export_memory.ok_or_else(|| self.cannot("share its memory"))?;
            let raw = self.raw(call, &*value.buffer)?;
            // SAFETY: the buffer is this device's, and there is room for a stride for each of its axes.
            checked(|why| unsafe { export(device, raw, stream, &mut memory, why) })
        })?;
        Ok((Location { address: memory.address, strides }, memory.is_private))
    }
}

impl Interop for PluginDevice {
    fn locate(&self, value: &Value, stream: Option<i64>) -> Result<Location> {
        Ok(self.export(value, stream.unwrap_or(NO_STREAM))?.0)
    }

    fn share(&self, value: &Value, is_private: bool) -> Result<bool> {
        let (location, is_only_view) = self.export(value, NO_STREAM)?;
        let repeats = location.strides.iter().zip(value.ty.shape.iter()).any(|(&by, len)| by <= 0 && *len != Size::ONE);
        if is_private && is_only_view && (!repeats || value.ty.known_elements() == 0) {
            let sharing = || Arc::new(Sharing { device: self.clone(), owner: None, is_donated: false });
            self.own(&*value.buffer)?.sharing.get_or_init(sharing);
        }
        Ok(value.buffer.is_shared())
    }

    fn import(&self, ty: &TensorType, location: Location, owner: Owner, is_donated: bool) -> Result<Arc<dyn Buffer>> {
        let Location { address, mut strides } = location;
        ensure!(strides.len() == ty.rank(), Value, "{ty} cannot have {} strides", strides.len());
        let memory =
            PeltonMemory { size: size_of::<PeltonMemory>(), address, strides: strides.as_mut_ptr(), is_private: true };
        let buffer = self.with(|call, device| {
            let import = call.table().import_memory.ok_or_else(|| self.cannot("use another library's memory"))?;
            let mut raw = null_mut();
            // SAFETY: there is a stride for each axis of the type.
            with_type(ty, |ty| checked(|why| unsafe { import(device, ty, &memory, &mut raw, why) }))?;
            self.adopt(call, raw, 0)
        })?;
        buffer.sharing.get_or_init(|| Arc::new(Sharing { device: self.clone(), owner: Some(owner), is_donated }));
        Ok(Arc::new(buffer))
    }

    fn write(&self, source: &dyn Buffer, target: &dyn Buffer) -> Result<()> {
        ensure!(target.is_shared(), Value, "only shared memory can be written");
        self.copy(self, source, Some(target)).map(drop)
    }

    fn exchange(
        &self,
        kind: &str,
        rank: usize,
        operand: Option<&dyn Buffer>,
        result: Option<&TensorType>,
    ) -> Result<Option<Arc<dyn Buffer>>> {
        let kind = CString::new(kind).map_err(|_| error!(Value, "there is no exchange {kind:?}"))?;
        self.with(|call, device| {
            let exchange = call.table().exchange.ok_or_else(|| self.cannot("exchange tensors with other ranks"))?;
            let operand = operand.map_or(Ok(null_mut()), |operand| self.raw(call, operand))?;
            let with = |result_type: *const PeltonType| {
                let (size, kind) = (size_of::<PeltonExchange>(), kind.as_ptr());
                let mut step = PeltonExchange { size, kind, rank, operand, result_type, result: null_mut(), ticket: 0 };
                // SAFETY: the operand is this device's, and the rest outlives the call.
                checked(|why| unsafe { exchange(device, &mut step, why) }).map(|()| (step.result, step.ticket))
            };
            let outcome = result.map_or_else(|| with(null()), |ty| with_type(ty, |ty| with(ty)));
            let (raw, ticket) = outcome.map_err(|error| self.blamed(error))?;
            self.library().note_ticket(self.index, ticket);
            result.map(|_| Ok(Arc::new(self.adopt(call, raw, ticket)?) as _)).transpose()
        })
    }
}
