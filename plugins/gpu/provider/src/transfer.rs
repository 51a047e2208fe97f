//! Copies between the host and the device. They are commands like any other, so they keep their place in the order.

use std::sync::mpsc;

use pelton_gpu_generator::{Layout, storage_bytes, word_bytes};
use pelton_ir::{DType, Result, ensure, error};
use wgpu::{BufferUsages, MapMode};

use crate::batches::Command;
use crate::context::{Context, Tensor};
use crate::words::{narrow, widen};

/// The elements that go through one staging buffer, so that a large tensor is never held twice.
const STAGED: usize = 1 << 22;

impl Tensor {
    /// What its elements take in the host's memory.
    pub fn host_bytes(&self) -> usize {
        self.layout.count() * self.dtype.bytes()
    }

    /// Where the element with this row-major position lies.
    fn address(&self, position: usize) -> (wgpu::Buffer, u64) {
        (self.block.buffer.clone(), ((self.layout.offset as usize + position) * word_bytes(self.dtype)) as u64)
    }
}

impl Context {
    pub fn upload(&self, dtype: DType, dims: &[usize], elements: &[u8]) -> Result<Tensor> {
        let block = self.allocate(storage_bytes(dtype, dims)?)?;
        let tensor = Tensor { block, dtype, layout: Layout::row_major(dims) };
        self.write(&tensor, elements).map(|()| tensor)
    }

    /// Fills a new row-major tensor.
    pub fn write(&self, tensor: &Tensor, elements: &[u8]) -> Result<()> {
        check_size(tensor, elements)?;
        self.gpu.counters.uploads.add(1);
        for (part, elements) in elements.chunks(STAGED * tensor.dtype.bytes()).enumerate() {
            let words = widen(tensor.dtype, elements);
            let staging = self.gpu.buffer_of(&words, BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC)?;
            let (to, bytes) = (tensor.address(part * STAGED), staging.size());
            self.batches.record(Command::Copy { from: (staging, 0), to, bytes })?;
        }
        Ok(())
    }

    /// Waits for the elements of a row-major tensor.
    pub fn read(&self, tensor: &Tensor, elements: &mut [u8]) -> Result<()> {
        check_size(tensor, elements)?;
        self.gpu.counters.downloads.add(1);
        let dtype = tensor.dtype;
        for (part, elements) in elements.chunks_mut(STAGED * dtype.bytes()).enumerate() {
            let bytes = (elements.len() / dtype.bytes() * word_bytes(dtype)) as u64;
            let staging = self.gpu.buffer(bytes, BufferUsages::MAP_READ | BufferUsages::COPY_DST)?;
            self.batches.record(Command::Copy {
                from: tensor.address(part * STAGED),
                to: (staging.clone(), 0),
                bytes,
            })?;
            narrow(dtype, &self.map(&staging)?, elements);
        }
        Ok(())
    }

    fn map(&self, staging: &wgpu::Buffer) -> Result<wgpu::BufferView> {
        let failure = |cause: &dyn std::error::Error| error!(Runtime, "cannot read from the GPU: {cause}");
        let (ticket, (sender, receiver)) = (self.batches.ticket(), mpsc::channel());
        self.batches.wait(ticket, None)?;
        self.gpu.attempt(|_| staging.map_async(MapMode::Read, .., move |outcome| _ = sender.send(outcome)))?;
        // Waiting again runs the callback, unless another thread's wait has taken it.
        self.batches.wait(ticket, None)?;
        receiver.recv().map_err(|cause| failure(&cause))?.map_err(|cause| failure(&cause))?;
        staging.get_mapped_range(..).map_err(|cause| failure(&cause))
    }
}

fn check_size(tensor: &Tensor, elements: &[u8]) -> Result<()> {
    let (needed, given) = (tensor.host_bytes(), elements.len());
    ensure!(needed == given, Value, "the tensor takes {needed} bytes, not {given}");
    Ok(())
}
