//! Device memory, kept for reuse.
//!
//! A block comes back as soon as the last command that uses it has been recorded. That is safe because commands run
//! in the order of their recording, and nothing but commands ever writes to a block.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use pelton_ir::{Result, ensure};
use wgpu::BufferUsages;

use crate::adapters::ALIGNMENT;
use crate::gpu::Gpu;
use crate::lock;

const MOST_IDLE_BYTES: u64 = 1 << 30;
const MOST_IDLE_BUFFERS: usize = 4096;
/// Sizes are rounded up to one of so many in each doubling, so that similar tensors share buffers.
const SIZES_PER_DOUBLING: u64 = 8;

pub struct Pool {
    gpu: Gpu,
    largest: u64,
    idle: Mutex<Idle>,
}

#[derive(Default)]
struct Idle {
    /// By size, and then by the time of their return.
    buffers: BTreeMap<(u64, u64), wgpu::Buffer>,
    clock: u64,
}

/// A buffer that returns to its pool when it is dropped.
pub struct Block {
    pub buffer: wgpu::Buffer,
    pool: Arc<Pool>,
}

impl Pool {
    pub fn new(gpu: &Gpu) -> Arc<Self> {
        let largest = gpu.device.limits().max_buffer_size / ALIGNMENT as u64 * ALIGNMENT as u64;
        Arc::new(Self { gpu: gpu.clone(), largest, idle: Mutex::default() })
    }

    /// Room for at least so many bytes, with any contents.
    pub fn take(self: &Arc<Self>, bytes: usize) -> Result<Block> {
        let (bytes, largest, counters) = (bytes.max(ALIGNMENT) as u64, self.largest, &self.gpu.counters);
        ensure!(bytes <= largest, Memory, "a tensor needs {bytes} bytes, but this GPU's largest buffer has {largest}");
        let size = bytes.next_multiple_of((1 << bytes.ilog2()) / SIZES_PER_DOUBLING).min(largest);
        let buffer = match self.reuse(size) {
            Some(buffer) => buffer,
            None => self.gpu.buffer(size, BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST)?,
        };
        counters.live_bytes.add(size);
        Ok(Block { buffer, pool: Arc::clone(self) })
    }

    pub fn empty(&self) {
        let buffers = std::mem::take(&mut lock(&self.idle).buffers);
        self.gpu.counters.pooled_bytes.subtract(buffers.keys().map(|&(size, _)| size).sum());
    }

    fn reuse(&self, size: u64) -> Option<wgpu::Buffer> {
        let buffers = &mut lock(&self.idle).buffers;
        let (&latest, _) = buffers.range((size, 0)..(size + 1, 0)).next_back()?;
        self.gpu.counters.pooled_bytes.subtract(size);
        self.gpu.counters.pool_hits.add(1);
        buffers.remove(&latest)
    }

    fn put_back(&self, buffer: &wgpu::Buffer) {
        let (Idle { buffers, clock }, counters) = (&mut *lock(&self.idle), &self.gpu.counters);
        *clock += 1;
        buffers.insert((buffer.size(), *clock), buffer.clone());
        counters.live_bytes.subtract(buffer.size());
        counters.pooled_bytes.add(buffer.size());
        while (counters.pooled_bytes.get() > MOST_IDLE_BYTES || buffers.len() > MOST_IDLE_BUFFERS)
            && let Some(&oldest) = buffers.keys().min_by_key(|&&(_, returned)| returned)
        {
            buffers.remove(&oldest);
            counters.pooled_bytes.subtract(oldest.0);
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.pool.put_back(&self.buffer);
    }
}
