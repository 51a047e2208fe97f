//! Work that must be done in its stream's order whatever happens, because other processes take part in it.

use std::sync::Arc;

use pelton_ir::{Result, TensorType};
use pelton_runtime::{fork, site};

use crate::schedule::{guarded, submit};
use crate::{Array, Buffer, DeviceHandle, Event, Load, Stream};

/// Queues `work`, which gets the operand's buffer or its failure, and gives the buffer of the result.
pub fn promise(
    stream: &Stream,
    operand: Arc<Array>,
    (ty, device): (TensorType, &DeviceHandle),
    work: impl FnOnce(Result<Arc<dyn Buffer>>) -> Result<Arc<dyn Buffer>> + Send + 'static,
) -> Result<Arc<Array>> {
    let (load, site) = (Load::of_moving(ty.known_bytes()), site::current());
    let result = Array::new(ty, device.clone(), Event::pending());
    let target = result.clone();
    let work = move || {
        let input = operand.into_outcome(None);
        let outcome = fork::away(|| guarded(|| work(input.clone().map_err(|failure| failure.peek()))));
        let outcome = input.and_then(|_| outcome.map_err(|error| target.device().stream().fail(error.called_at(site))));
        target.complete(outcome);
    };
    submit(stream.ticket()?, false, load, || (), work).map(|()| result)
}
