//! Choosing the devices on which a call runs and leaves its outputs.

use pelton_device::DeviceHandle;
use pelton_ir::Result;
use pelton_tensor::boundary::{Boundary, Source};
use pelton_tensor::placement::mixed;
use pelton_tensor::{Tensor, side_thread};

use crate::compiled::Target;
use crate::{Call, Executable};

impl Executable {
    /// Gives the main device, which takes the place of the one that the function was traced for. It is the device that
    /// the call names, or else the present device of the tensors that were on the traced one.
    pub(crate) fn main_device(&self, call: &Call<'_>) -> Result<DeviceHandle> {
        if let Some(device) = call.device {
            return Ok(device.clone());
        }
        let mut main: Option<DeviceHandle> = None;
        for (home, handle) in self.boundary.homes.ports.iter().zip(call.handles) {
            if home.is_anywhere() || *home != self.forward.main {
                continue;
            }
            let device = handle.peek(|value| value.device().clone());
            match &main {
                _ if device.is_anywhere() => {}
                // With `follows_tape`, the check of the inputs refuses mixed devices later, and names the tensor.
                Some(main) if *main != device && !call.follows_tape => {
                    return side_thread::device().ok_or_else(|| mixed(main, &device));
                }
                Some(_) => {}
                None => main = Some(device),
            }
        }
        Ok(main.unwrap_or_else(|| self.forward.main.clone()))
    }

    /// Gives the devices of the call's inputs and outputs. A tensor that the call changes stays on its device.
    pub(crate) fn target(&self, call: &Call<'_>, main: DeviceHandle, values: &[Tensor]) -> Target {
        let Boundary { interface, homes, writes, .. } = &self.boundary;
        let device_of = |source: &Source| values[source.port()].device().clone();
        let inputs = interface.sources.iter().map(device_of);
        let results = homes.results.iter().map(|home| call.deliver_to.unwrap_or(self.forward.moved(home, &main)));
        let writes = writes.iter().map(|(write, _)| device_of(write));
        let mut outputs: Vec<_> = results.cloned().chain(writes).collect();
        outputs.resize(self.graph().outputs().len(), main.clone());
        Target { inputs: inputs.collect(), outputs, main }
    }
}
