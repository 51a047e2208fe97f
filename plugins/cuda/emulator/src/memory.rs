//! The memory of all devices, and the order of its uses.
//!
//! Each stream and the host has a vector clock: how much of every stream's work is known to come before its own next. Two
//! uses of the same bytes, of which one writes, must be ordered by those.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use pelton_cuda_provider::driver::{Address, Space, Stream};
use pelton_ir::{Result, ensure, error};

/// No address of the host's is so high, so the host cannot use a device's by mistake.
const FIRST_ADDRESS: Address = 1 << 60;
const ALIGNMENT: usize = 256;

/// A stream of a device.
pub type Lane = (usize, Stream);

#[derive(Clone, Default)]
pub struct Clock(HashMap<Lane, u64>);

impl Clock {
    pub fn join(&mut self, other: &Self) {
        other
            .0
            .iter()
            .for_each(|(&lane, &time)| _ = self.0.entry(lane).and_modify(|own| *own = time.max(*own)).or_insert(time));
    }

    fn has_seen(&self, lane: Lane, time: u64) -> bool {
        self.0.get(&lane).is_some_and(|&seen| seen >= time)
    }
}

struct Use {
    lane: Lane,
    time: u64,
    bytes: Range<usize>,
    is_write: bool,
}

struct Allocation {
    device: usize,
    space: Space,
    words: Vec<u128>,
    bytes: usize,
    uses: Vec<Use>,
}

#[derive(Default)]
pub struct Memory {
    allocations: BTreeMap<Address, Allocation>,
    /// Addresses are never used again, so that one which has been freed stays invalid.
    used: Address,
    pub host: Clock,
    streams: HashMap<Lane, Clock>,
}

impl Memory {
    pub fn allocate(&mut self, device: usize, space: Space, bytes: usize, capacity: usize) -> Result<Address> {
        let is_own = |it: &&Allocation| it.device == device && it.space == Space::Device;
        let is_bounded = space == Space::Device && capacity < usize::MAX;
        let taken = if is_bounded { self.allocations.values().filter(is_own).map(|it| it.bytes).sum() } else { 0 };
        ensure!(!is_bounded || taken + bytes <= capacity, Memory, "the GPU is out of memory");
        ensure!(bytes > 0, Runtime, "CUDA allocates no empty memory");
        let address = FIRST_ADDRESS + self.used;
        self.used += (bytes.next_multiple_of(ALIGNMENT) + ALIGNMENT) as u64;
        // All ones are NaN in every float, so that a read of unwritten memory shows.
        self.allocations.insert(
            address,
            Allocation { device, space, words: vec![!0; bytes.div_ceil(16)], bytes, uses: Vec::new() },
        );
        Ok(address)
    }

    pub fn free(&mut self, space: Space, address: Address) -> Result<()> {
        let freed = self.allocations.remove(&address).filter(|it| it.space == space);
        let is_idle = freed
            .ok_or_else(|| error!(Runtime, "{address:#x} is no allocation"))?
            .uses
            .iter()
            .all(|it| self.host.has_seen(it.lane, it.time));
        ensure!(is_idle, Runtime, "memory was freed while a stream may be using it");
        Ok(())
    }

    /// The allocation that has a byte, and how far into it that is.
    fn find(&mut self, address: Address) -> Result<(&mut Allocation, usize)> {
        let found =
            self.allocations.range_mut(..=address).next_back().map(|(start, it)| (it, (address - start) as usize));
        found
            .filter(|(it, offset)| *offset < it.bytes)
            .ok_or_else(|| error!(Runtime, "{address:#x} is in no allocation"))
    }

    /// The device whose memory has the byte.
    pub fn device_of(&mut self, address: Address) -> Option<usize> {
        self.find(address).ok().filter(|(it, _)| it.space == Space::Device).map(|(it, _)| it.device)
    }

    /// Where the bytes from the address to the end of its allocation really are.
    pub fn rest(&mut self, address: Address) -> Result<*mut [u8]> {
        let (allocation, offset) = self.find(address)?;
        Ok(std::ptr::slice_from_raw_parts_mut(
            allocation.words.as_mut_ptr().cast::<u8>().wrapping_add(offset),
            allocation.bytes - offset,
        ))
    }

    /// What the lane's next work comes after. That includes all that the host has waited for.
    pub fn clock(&mut self, lane: Lane) -> &mut Clock {
        let clock = self.streams.entry(lane).or_default();
        clock.join(&self.host);
        clock
    }

    /// Begins one piece of the lane's work.
    pub fn tick(&mut self, lane: Lane) {
        *self.clock(lane).0.entry(lane).or_default() += 1;
    }

    /// Notes a use of some bytes by the lane's present work, or by the host, and gives them.
    pub fn access(&mut self, lane: Option<Lane>, address: Address, len: usize, is_write: bool) -> Result<&mut [u8]> {
        let (clock, host) = (lane.map_or(&self.host, |lane| &self.streams[&lane]).clone(), self.host.clone());
        let (allocation, offset) = self.find(address)?;
        let bytes = offset..offset + len;
        ensure!(bytes.end <= allocation.bytes, Runtime, "{len} bytes at {address:#x} reach past their allocation");
        ensure!(lane.is_some() || allocation.space == Space::Pinned, Runtime, "the host has touched a device's memory");
        for it in allocation.uses.iter().filter(|it| it.bytes.start < bytes.end && bytes.start < it.bytes.end) {
            let is_ordered = !(is_write || it.is_write) || clock.has_seen(it.lane, it.time);
            ensure!(is_ordered, Runtime, "{lane:?} uses {address:#x} without having waited for {:?}", it.lane);
        }
        let is_replaced = |it: &Use| Some(it.lane) == lane && it.bytes == bytes && it.is_write == is_write;
        allocation.uses.retain(|it| !host.has_seen(it.lane, it.time) && !is_replaced(it));
        allocation.uses.extend(lane.map(|lane| Use { lane, time: clock.0[&lane], bytes: bytes.clone(), is_write }));
        Ok(&mut bytemuck::cast_slice_mut(&mut allocation.words)[bytes])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COMPUTE: Lane = (0, Stream::Compute);
    const EXCHANGE: Lane = (0, Stream::Exchange);

    fn written(space: Space) -> (Memory, Address) {
        let mut memory = Memory::default();
        let address = memory.allocate(0, space, 64, usize::MAX).unwrap();
        [COMPUTE, EXCHANGE].into_iter().for_each(|lane| memory.tick(lane));
        memory.access(Some(COMPUTE), address, 32, true).unwrap();
        (memory, address)
    }

    #[test]
    fn another_stream_must_wait_for_a_write() {
        let (mut memory, address) = written(Space::Device);
        assert!(memory.access(Some(EXCHANGE), address + 31, 1, false).is_err());
        assert!(memory.access(Some(EXCHANGE), address + 32, 1, false).is_ok());
        let event = memory.clock(COMPUTE).clone();
        memory.clock(EXCHANGE).join(&event);
        assert!(memory.access(Some(EXCHANGE), address + 31, 1, false).is_ok());
    }

    #[test]
    fn the_host_must_wait_before_it_reads_or_frees() {
        let (mut memory, address) = written(Space::Pinned);
        assert!(memory.access(None, address, 1, false).is_err());
        assert!(written(Space::Pinned).0.free(Space::Pinned, address).is_err());
        let event = memory.clock(COMPUTE).clone();
        memory.host.join(&event);
        assert!(memory.access(None, address, 64, false).is_ok() && memory.access(None, address, 65, false).is_err());
        assert!(memory.free(Space::Pinned, address).is_ok() && memory.access(None, address, 1, false).is_err());
    }
}
