//! Device memory, kept for reuse.
//!
//! A block comes back as soon as the last work that uses it has been given to the device. That is safe because the device
//! keeps the order of its work, and nothing else ever writes to a block.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use pelton_ir::{ErrorKind, Result, ensure, error};

use crate::{Backend, Counters, Memory, lock};

const MOST_IDLE_BUFFERS: usize = 1 << 14;
const SMALLEST_BYTES: usize = 256;
/// Sizes are rounded up to one of so many in each doubling, so that similar tensors share buffers.
const SIZES_PER_DOUBLING: usize = 8;

pub struct Pool<B: Backend> {
    pub backend: B,
    pub counters: Arc<Counters>,
    pub memory: Memory,
    idle: Mutex<Idle<B>>,
}

struct Idle<B: Backend> {
    /// By size and serial number, each with the time of its return.
    buffers: BTreeMap<(usize, u64), (B::Buffer, u64)>,
    clock: u64,
    /// The most bytes that have been in use at once. A training step needs them all again.
    peak: usize,
}

/// A buffer that returns to its pool when it is dropped, unless it is borrowed from another library.
pub struct Block<B: Backend> {
    buffer: Option<B::Buffer>,
    /// Its size and its serial number.
    key: (usize, u64),
    pool: Option<Arc<Pool<B>>>,
}

impl<B: Backend> Block<B> {
    pub fn borrowed(buffer: B::Buffer) -> Self {
        Self { buffer: Some(buffer), key: (0, 0), pool: None }
    }

    pub fn buffer(&self) -> &B::Buffer {
        self.buffer.as_ref().expect("it is there until the block is dropped")
    }
}

impl<B: Backend> Pool<B> {
    pub fn new(backend: B, counters: &Arc<Counters>) -> Arc<Self> {
        let idle = Mutex::new(Idle { buffers: BTreeMap::new(), clock: 0, peak: 0 });
        Arc::new(Self { memory: backend.memory(), backend, counters: Arc::clone(counters), idle })
    }

    /// Room for at least so many bytes, with any contents.
    pub fn take(self: &Arc<Self>, bytes: usize) -> Result<Arc<Block<B>>> {
        Ok(self.take_all(&[bytes], &mut [0])?.remove(0))
    }

    /// `serials` names the blocks that the caller had last time, and then these. It gets them again if they are idle,
    /// so that a recorded sequence of launches need not be changed.
    pub fn take_all(self: &Arc<Self>, bytes: &[usize], serials: &mut [u64]) -> Result<Vec<Arc<Block<B>>>> {
        let sizes = bytes.iter().map(|&bytes| self.size_for(bytes)).collect::<Result<Vec<_>>>()?;
        let mut idle = lock(&self.idle);
        let mut remove = |key: (usize, u64)| Some((key, idle.buffers.remove(&key)?.0));
        let mut found: Vec<_> = sizes.iter().zip(&*serials).map(|(&size, &serial)| remove((size, serial))).collect();
        for (found, &size) in found.iter_mut().zip(&sizes).filter(|(found, _)| found.is_none()) {
            let key = idle.buffers.range((size, 0)..(size + 1, 0)).next().map(|(&key, _)| key);
            *found = key.and_then(|key| Some((key, idle.buffers.remove(&key)?.0)));
        }
        drop(idle);
        let reused = |(key, buffer): ((usize, u64), _)| {
            self.counters.pooled_bytes.subtract(key.0);
            self.counters.pool_hits.add(1);
            self.block(key, buffer)
        };
        let found: Vec<_> = found.into_iter().map(|found| found.map(reused)).collect();
        let block = |((found, size), serial): ((Option<Block<B>>, _), &mut u64)| {
            let block = found.map_or_else(|| self.allocate(size), Ok)?;
            *serial = block.key.1;
            Ok(Arc::new(block))
        };
        found.into_iter().zip(sizes).zip(serials).map(block).collect()
    }

    pub fn empty(&self) -> Result<()> {
        let buffers = std::mem::take(&mut lock(&self.idle).buffers);
        self.free(buffers.into_iter().map(|((size, _), (buffer, _))| (size, buffer)).collect())
    }

    fn size_for(&self, bytes: usize) -> Result<usize> {
        let (bytes, largest) = (bytes.max(SMALLEST_BYTES), self.memory.largest);
        ensure!(bytes <= largest, Memory, "a tensor needs {bytes} bytes, but this GPU's largest buffer has {largest}");
        Ok(bytes.next_multiple_of((1 << bytes.ilog2()) / SIZES_PER_DOUBLING).min(largest))
    }

    fn allocate(self: &Arc<Self>, size: usize) -> Result<Block<B>> {
        let buffer = match self.backend.allocate(size) {
            Err(error) if error.kind() == ErrorKind::Memory => self.empty().and_then(|()| self.backend.allocate(size)),
            outcome => outcome,
        };
        let buffer = buffer.map_err(|error| match error.kind() {
            ErrorKind::Memory => error!(
                Memory,
                "the GPU has no room for {size} more bytes beside the {} that Pelton has in use; use a smaller batch or model",
                self.counters.live_bytes.get()
            ),
            _ => error,
        })?;
        let mut idle = lock(&self.idle);
        idle.clock += 1;
        Ok(self.block((size, idle.clock), buffer))
    }

    fn block(self: &Arc<Self>, key: (usize, u64), buffer: B::Buffer) -> Block<B> {
        self.counters.live_bytes.add(key.0);
        Block { buffer: Some(buffer), key, pool: Some(Arc::clone(self)) }
    }

    fn free(&self, buffers: Vec<(usize, B::Buffer)>) -> Result<()> {
        self.counters.pooled_bytes.subtract(buffers.iter().map(|(size, _)| size).sum());
        self.backend.free(buffers.into_iter().map(|(_, buffer)| buffer).collect())
    }

    fn put_back(&self, key: (usize, u64), buffer: B::Buffer) {
        let mut idle = lock(&self.idle);
        let Idle { buffers, clock, peak } = &mut *idle;
        (*clock, *peak) = (*clock + 1, (*peak).max(self.counters.live_bytes.get() as usize));
        let most_idle = self.memory.most_idle.max(*peak + *peak / 2);
        buffers.insert(key, (buffer, *clock));
        self.counters.live_bytes.subtract(key.0);
        self.counters.pooled_bytes.add(key.0);
        let mut bytes = self.counters.pooled_bytes.get() as usize;
        if bytes <= most_idle && buffers.len() <= MOST_IDLE_BUFFERS {
            return;
        }
        // Freeing waits for the device, so it frees enough to be rare: the oldest, down to three quarters of the bounds.
        let mut ages: Vec<_> = buffers.iter().map(|(&key, &(_, returned))| (returned, key)).collect();
        ages.sort_unstable();
        let mut spare = Vec::new();
        for (_, key) in ages {
            if bytes <= most_idle / 4 * 3 && buffers.len() <= MOST_IDLE_BUFFERS / 4 * 3 {
                break;
            }
            bytes = bytes.saturating_sub(key.0);
            spare.extend(buffers.remove(&key).map(|(buffer, _)| (key.0, buffer)));
        }
        drop(idle);
        // A device that fails here fails every later call too.
        _ = self.free(spare);
    }
}

impl<B: Backend> Drop for Block<B> {
    fn drop(&mut self) {
        if let Some((pool, buffer)) = self.pool.take().zip(self.buffer.take()) {
            pool.put_back(self.key, buffer);
        }
    }
}
