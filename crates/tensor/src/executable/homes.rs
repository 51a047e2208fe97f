//! On which devices a call runs, and leaves its outputs.

use pelton_device::DeviceHandle;
use pelton_ir::{ErrorKind, Result};

use super::compiled::Target;
use super::{Call, Executable, Mismatch, Source, Write};
use crate::placement::mixed;
use crate::{Tensor, side_thread};

/// Where things were in the trace.
pub(crate) struct Homes {
    pub ports: Vec<DeviceHandle>,
    pub results: Vec<DeviceHandle>,
    /// For each node, the stage of a pipeline that it was marked with.
    pub marks: Vec<Option<usize>>,
}

impl Homes {
    /// A function may have looked at the devices, so its trace holds only for the same ones.
    pub(super) fn check(&self, values: &[Tensor]) -> Result<(), Mismatch> {
        let Some(at) = self.ports.iter().zip(values).position(|(home, value)| home != value.device()) else {
            return Ok(());
        };
        let reason = format!("is on {}, but was traced on {}", values[at].device(), self.ports[at]);
        Err(Mismatch::at(at, ErrorKind::Runtime, reason))
    }
}

impl Executable {
    /// The device that the call names, or else that of the tensors which were on the main one in the trace.
    pub(super) fn main_device(&self, call: &Call<'_>) -> Result<DeviceHandle> {
        if let Some(device) = call.device {
            return Ok(device.clone());
        }
        let mut main: Option<DeviceHandle> = None;
        for (home, handle) in self.homes.ports.iter().zip(call.handles) {
            if home.is_anywhere() || *home != self.forward.main {
                continue;
            }
            let device = handle.peek(|value| value.device().clone());
            match &main {
                _ if device.is_anywhere() => {}
                // A mismatch will say more.
                Some(main) if *main != device && !call.follows_tape => {
                    return side_thread::device().ok_or_else(|| mixed(main, &device));
                }
                Some(_) => {}
                None => main = Some(device),
            }
        }
        Ok(main.unwrap_or_else(|| self.forward.main.clone()))
    }

    /// State stays where it is.
    pub(super) fn target(&self, call: &Call<'_>, main: DeviceHandle, values: &[Tensor]) -> Target {
        let of_port = |port: usize| values[port].device().clone();
        let inputs = self.interface.sources.iter().map(|&(Source::Value(port) | Source::Grad(port))| of_port(port));
        let results = self.homes.results.iter().map(|home| call.deliver_to.unwrap_or(self.forward.moved(home, &main)));
        let writes = self.writes.iter().map(|&(Write::Value(port) | Write::Grad(port), _)| of_port(port));
        let mut outputs: Vec<_> = results.cloned().chain(writes).collect();
        outputs.resize(self.graph().outputs().len(), main.clone());
        Target { inputs: inputs.collect(), outputs, main }
    }
}
