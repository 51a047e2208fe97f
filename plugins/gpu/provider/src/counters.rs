//! What a device has done so far, for `stats`.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub fn subtract(&self, amount: u64) {
        self.0.fetch_sub(amount, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

#[derive(Default)]
pub struct Counters {
    pub submissions: Counter,
    pub dispatches: Counter,
    pub pipelines: Counter,
    pub uploads: Counter,
    pub downloads: Counter,
    pub live_bytes: Counter,
    pub pooled_bytes: Counter,
    pub pool_hits: Counter,
}
