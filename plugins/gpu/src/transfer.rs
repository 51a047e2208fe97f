//! Copies between the host and the device. They are commands like any other, so they keep their place in the order.

use std::sync::mpsc;

use pelton_ir::{Result, error};
use pelton_provider::Place;
use wgpu::{BufferUsages, MapMode};

use crate::backend::Wgpu;
use crate::batches::Command;

/// The bytes that go through one staging buffer, so that a large tensor is never held twice.
const STAGED: usize = 1 << 24;
/// A copy moves whole words.
const WORD: usize = wgpu::COPY_BUFFER_ALIGNMENT as usize;

impl Wgpu {
    pub fn upload(&self, Place { buffer, offset }: Place<'_, Self>, bytes: &[u8]) -> Result<()> {
        for (part, bytes) in bytes.chunks(STAGED).enumerate() {
            let staging = self.gpu.buffer_of(bytes, BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC)?;
            let (to, bytes) = ((buffer.clone(), (offset + part * STAGED) as u64), staging.size());
            self.batches.record(Command::Copy { from: (staging, 0), to, bytes })?;
        }
        Ok(())
    }

    pub fn download(&self, Place { buffer, offset }: Place<'_, Self>, bytes: &mut [u8]) -> Result<()> {
        for (part, bytes) in bytes.chunks_mut(STAGED).enumerate() {
            let (start, skipped) = (offset / WORD * WORD + part * STAGED, offset % WORD);
            let len = (skipped + bytes.len()).next_multiple_of(WORD) as u64;
            let staging = self.gpu.buffer(len, BufferUsages::MAP_READ | BufferUsages::COPY_DST)?;
            self.batches.record(Command::Copy {
                from: (buffer.clone(), start as u64),
                to: (staging.clone(), 0),
                bytes: len,
            })?;
            bytes.copy_from_slice(&self.map(&staging)?[skipped..][..bytes.len()]);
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
