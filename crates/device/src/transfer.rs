//! Copies between devices.

use std::sync::Arc;

use pelton_ir::{Result, TensorType, error};
use pelton_runtime::profile::{self, Category, Details};

use crate::{Array, BoundProgram, Buffer, Device, DeviceHandle, Host, ProgramLaunch, Value};

/// The elements of a buffer, in row-major order.
pub fn read(value: &Value, device: &dyn Device) -> Result<Vec<u8>> {
    let mut bytes = zeroed(value.ty.known_bytes())?;
    device.download(&*value.buffer, &mut bytes).map(|()| bytes)
}

pub fn zeroed(len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len).map_err(|_| error!(Memory, "there is no memory for a copy of {len} bytes"))?;
    bytes.resize(len, 0);
    Ok(bytes)
}

/// A buffer on `to` with the elements of one on `from`.
pub fn copy(value: &Value, from: &dyn Device, to: &dyn Device) -> Result<Arc<dyn Buffer>> {
    if from.is_host() && to.is_host() {
        return Ok(value.buffer.clone());
    }
    let _span = span(if from.is_host() { "upload" } else { "download" }, &value.ty);
    if let Some(bytes) = value.buffer.bytes() {
        return to.upload(&value.ty, bytes);
    }
    to.fetch(from, value)?.map_or_else(|| to.filled(&value.ty, &|bytes| from.download(&*value.buffer, bytes)), Ok)
}

#[must_use]
pub fn span(name: &'static str, ty: &TensorType) -> Option<profile::Timer> {
    let (note, site) = (|| ty.to_string(), pelton_runtime::site::current);
    profile::span(Category::Copy, || Details {
        note: note(),
        site: site(),
        bytes: ty.known_bytes(),
        ..Details::named(name)
    })
}

/// The array on another device. It returns at once, and a failure goes into the result.
pub fn transfer(array: &Arc<Array>, to: &DeviceHandle) -> Result<Arc<Array>> {
    let from = array.device();
    if let Some(buffer) = array.buffer().filter(|_| from.is_host() && to.is_host()) {
        return Ok(Array::ready(array.ty().clone(), to.clone(), buffer.clone()));
    }
    from.check().and_then(|()| to.check())?;
    let device = if from.is_host() { to } else { from };
    let run = ProgramLaunch {
        device,
        program: Arc::new(Transfer { ty: array.ty().clone(), from: from.device(), to: to.device() }),
        host: Arc::new(()),
        operands: vec![array.clone()],
        results: &[Some(array.ty().clone())],
        places: std::slice::from_ref(to),
        fallbacks: vec![None],
    };
    Ok(run.start(device.stream().ticket()?, |_| {})?.0.remove(0))
}

struct Transfer {
    ty: TensorType,
    from: Arc<dyn Device>,
    to: Arc<dyn Device>,
}

impl BoundProgram for Transfer {
    fn nanoseconds(&self) -> usize {
        if self.from.is_host() && self.to.is_host() { 0 } else { usize::MAX }
    }

    fn run(&self, inputs: &mut [Arc<dyn Buffer>], _: &dyn Host) -> Result<Vec<Value>> {
        let value = Value { ty: self.ty.clone(), buffer: inputs[0].clone() };
        Ok(vec![Value { buffer: copy(&value, &*self.from, &*self.to)?, ..value }])
    }
}
