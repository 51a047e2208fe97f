//! An open wgpu device, whose failures come back as errors.

use std::sync::{Arc, OnceLock};

use pelton_ir::{Error, Result, bail, error};
use pelton_provider::Counters;
use wgpu::{BufferDescriptor, BufferUsages, DeviceDescriptor, ErrorFilter};

use crate::adapters::Adapter;

#[derive(Clone)]
pub struct Gpu {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub counters: Arc<Counters>,
    /// Why no result of this device can be trusted any more.
    fault: Arc<OnceLock<String>>,
}

impl Gpu {
    pub fn open(adapter: &Adapter, counters: &Arc<Counters>) -> Result<Self> {
        let descriptor = DeviceDescriptor {
            required_features: adapter.features(),
            required_limits: adapter.handle.limits(),
            // Buffers are pooled above wgpu, which then need not keep large blocks in reserve.
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        let (device, queue) = pollster::block_on(adapter.handle.request_device(&descriptor))
            .map_err(|cause| error!(Runtime, "cannot open {}: {cause}", adapter.info.name))?;
        let fault = Arc::new(OnceLock::new());
        let [lost, uncaptured] = [&fault; 2].map(Arc::clone);
        device.set_device_lost_callback(move |_, why| _ = lost.set(format!("it was lost ({why})")));
        device.on_uncaptured_error(Arc::new(move |cause: wgpu::Error| _ = uncaptured.set(cause.to_string())));
        Ok(Self { device, queue, counters: Arc::clone(counters), fault })
    }

    pub fn check_health(&self) -> Result<()> {
        match self.fault.get() {
            Some(why) => bail!(Runtime, "the GPU cannot be used any more in this process: {why}"),
            None => Ok(()),
        }
    }

    /// For a failure after which the contents of buffers are unknown.
    pub fn give_up(&self, cause: Error) -> Error {
        _ = self.fault.set(cause.to_string());
        cause
    }

    /// Makes calls to wgpu, which reports their failures on the side.
    pub fn attempt<T>(&self, calls: impl FnOnce(&wgpu::Device) -> T) -> Result<T> {
        self.check_health()?;
        let validation = self.device.push_error_scope(ErrorFilter::Validation);
        let internal = self.device.push_error_scope(ErrorFilter::Internal);
        let memory = self.device.push_error_scope(ErrorFilter::OutOfMemory);
        let value = calls(&self.device);
        let failures = [memory, internal, validation].map(|scope| pollster::block_on(scope.pop()));
        match failures.into_iter().flatten().next() {
            Some(wgpu::Error::OutOfMemory { .. }) => bail!(Memory, "the GPU is out of memory"),
            Some(cause) => bail!(Runtime, "the GPU refused a call: {cause}"),
            None => self.check_health().map(|()| value),
        }
    }

    pub fn buffer(&self, size: u64, usage: BufferUsages) -> Result<wgpu::Buffer> {
        let descriptor = BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        self.attempt(|device| device.create_buffer(&descriptor))
    }

    /// A new buffer that holds these bytes, and is padded to whole words.
    pub fn buffer_of(&self, bytes: &[u8], usage: BufferUsages) -> Result<wgpu::Buffer> {
        let size = (bytes.len() as u64).next_multiple_of(wgpu::COPY_BUFFER_ALIGNMENT);
        let descriptor = BufferDescriptor { label: None, size, usage, mapped_at_creation: true };
        let buffer = self.attempt(|device| device.create_buffer(&descriptor))?;
        let mapped = buffer.get_mapped_range_mut(..);
        mapped
            .map_err(|cause| error!(Runtime, "cannot write to the GPU: {cause}"))?
            .slice(..bytes.len())
            .copy_from_slice(bytes);
        self.attempt(|_| buffer.unmap()).map(|()| buffer)
    }
}
