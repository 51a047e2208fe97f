//! Copies between the host and the device. They go through pinned memory, so that an upload need not wait for the device,
//! and the host can fill or empty one chunk while the device moves another.

use std::collections::VecDeque;
use std::sync::Mutex;

use pelton_ir::Result;
use pelton_provider::{Backend, Ticket, lock};

use crate::Cuda;
use crate::driver::{Address, Driver, Space};

const CHUNK_BYTES: usize = 4 << 20;
/// Beyond so many chunks under way, an upload waits for the oldest.
const MOST_UPLOADING: usize = 8;
const ALIGNMENT: usize = 256;

/// The pinned chunks. Each is used by one thread at a time.
#[derive(Default)]
pub struct Staging {
    idle: Mutex<Vec<Address>>,
    uploading: Mutex<Uploading>,
}

#[derive(Default)]
struct Uploading {
    /// Each with the ticket of its last copy. Small uploads share the last, which has `room` left at its end.
    chunks: VecDeque<(Address, Ticket)>,
    room: usize,
}

impl Staging {
    /// Gives up all chunks.
    pub fn take(&mut self) -> Vec<Address> {
        lock(&self.uploading).chunks.drain(..).map(|(chunk, _)| chunk).chain(lock(&self.idle).drain(..)).collect()
    }
}

impl<D: Driver> Cuda<D> {
    pub(crate) fn upload(&self, target: Address, bytes: &[u8]) -> Result<()> {
        for (part, bytes) in bytes.chunks(CHUNK_BYTES).enumerate() {
            let Uploading { chunks, room } = &mut *lock(&self.staging.uploading);
            if *room < bytes.len() {
                chunks.back().map(|&(_, ticket)| self.timeline.mark(&self.driver, ticket)).transpose()?;
                let oldest = chunks.front().filter(|_| chunks.len() == MOST_UPLOADING).copied();
                oldest.map(|(_, ticket)| self.wait(ticket, None)).transpose()?;
                let chunk =
                    oldest.and_then(|_| chunks.pop_front()).map_or_else(|| self.chunk(), |(chunk, _)| Ok(chunk))?;
                chunks.push_back((chunk, 0));
                *room = CHUNK_BYTES;
            }
            let (chunk, ticket) = chunks.back_mut().expect("one has room");
            let staged = *chunk + (CHUNK_BYTES - *room) as u64;
            *room -= bytes.len().next_multiple_of(ALIGNMENT);
            // SAFETY: no copy has used these bytes since the chunk was waited for, and the pool keeps the target's order.
            unsafe {
                self.driver.with_pinned(staged, bytes.len(), &mut |pinned| pinned.copy_from_slice(bytes))?;
                self.driver.copy(target + (part * CHUNK_BYTES) as u64, staged, bytes.len())?;
            }
            *ticket = self.timeline.advance();
        }
        Ok(())
    }

    pub(crate) fn download(&self, source: Address, bytes: &mut [u8]) -> Result<()> {
        let mut under_way = None;
        for (part, bytes) in bytes.chunks_mut(CHUNK_BYTES).enumerate() {
            let chunk = self.chunk()?;
            // SAFETY: the chunk is this thread's until it is put back, and the caller holds the source.
            unsafe { self.driver.copy(chunk, source + (part * CHUNK_BYTES) as u64, bytes.len()) }?;
            let (ticket, _) = self.timeline.mark(&self.driver, self.timeline.advance())?;
            under_way.replace((chunk, ticket, bytes)).map(|earlier| self.unload(earlier)).transpose()?;
        }
        under_way.map_or(Ok(()), |last| self.unload(last))
    }

    fn unload(&self, (chunk, ticket, bytes): (Address, Ticket, &mut [u8])) -> Result<()> {
        self.timeline.wait(&self.driver, ticket, None, &self.counters)?;
        // SAFETY: the copy into this thread's chunk is done.
        unsafe { self.driver.with_pinned(chunk, bytes.len(), &mut |pinned| bytes.copy_from_slice(pinned)) }?;
        lock(&self.staging.idle).push(chunk);
        Ok(())
    }

    fn chunk(&self) -> Result<Address> {
        let idle = lock(&self.staging.idle).pop();
        idle.map_or_else(|| self.driver.allocate(Space::Pinned, CHUNK_BYTES), Ok)
    }
}
