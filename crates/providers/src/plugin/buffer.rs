//! A plugin's buffer, and the flag in which a run notes a failure.

use std::sync::{Arc, OnceLock};

use pelton_abi::{PELTON_DONATED, PELTON_KEPT, PELTON_SHARED, PeltonAccess, PeltonBuffer};
use pelton_device::{Buffer, Owner, Verdict};
use pelton_ir::{Result, error};

use super::device::PluginDevice;
use super::library::Owned;
use super::status::checked;

pub(super) struct PluginBuffer {
    pub owned: Arc<Owned<PeltonBuffer>>,
    /// After `owned`, since a buffer is released before the instance whose run made it.
    pub device: PluginDevice,
    /// Of the run that writes it.
    pub ticket: u64,
    pub sharing: OnceLock<Arc<Sharing>>,
}

/// The bond between another library and the buffers that are views of memory which it can write.
pub(super) struct Sharing {
    pub device: PluginDevice,
    /// There is none if the memory is the plugin's own.
    pub owner: Option<Owner>,
    pub is_donated: bool,
}

impl Drop for Sharing {
    /// The owner may hand the memory out again at once.
    fn drop(&mut self) {
        if self.owner.is_some() {
            self.device.library().drain(self.device.index);
        }
    }
}

impl Buffer for PluginBuffer {
    fn is_shared(&self) -> bool {
        self.sharing.get().is_some()
    }

    fn donation(&self) -> Option<Arc<dyn Buffer>> {
        self.sharing.get().filter(|sharing| sharing.is_donated)?;
        let (owned, device) = (self.owned.clone(), self.device.clone());
        Some(Arc::new(Self { owned, device, ticket: self.ticket, sharing: OnceLock::new() }))
    }

    fn is_complete(&self) -> bool {
        self.owned.library.has_reached(self.device.index, self.ticket, 0)
    }
}

pub(super) fn access(input: &mut Arc<dyn Buffer>) -> PeltonAccess {
    match input.is_shared() {
        true => PELTON_SHARED,
        false if Arc::strong_count(input) == 1 && Arc::get_mut(input).is_some() => PELTON_DONATED,
        false => PELTON_KEPT,
    }
}

pub(super) struct Flag(pub PluginBuffer);

impl Verdict for Flag {
    fn is_known(&self) -> bool {
        self.0.is_complete()
    }

    fn wait(&self) -> Result<()> {
        let outcome = self.0.device.with(|call, device| {
            let judge =
                call.table().judge.ok_or_else(|| error!(Runtime, "the plugin gave a flag, but cannot judge"))?;
            // SAFETY: the flag is this device's.
            checked(|why| unsafe { judge(device, self.0.owned.raw(call), why) })
        });
        outcome.map_err(|error| self.0.device.blamed(error))
    }
}
