//! What a device has done so far, for `stats`.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: usize) {
        self.0.fetch_add(amount as u64, Relaxed);
    }

    pub fn subtract(&self, amount: usize) {
        self.0.fetch_sub(amount as u64, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)+) => {
        #[derive(Default)]
        pub struct Counters {
            $($(#[$doc])* pub $name: Counter,)+
        }

        impl Counters {
            pub(crate) fn all(&self) -> Vec<(&'static str, u64)> {
                vec![$((stringify!($name), self.$name.get()),)+]
            }
        }
    };
}

counters! {
    /// Of work to the driver: a batch of commands, a graph of kernels, or a single launch.
    submissions,
    /// The kernels and the library's products that have been run.
    dispatches,
    /// The kernels that have been compiled, or loaded as they were compiled before.
    pipelines,
    /// The plans that have been made, each for a program's sizes and layouts.
    plans,
    /// What dispatches have stored.
    written_bytes,
    /// How often the host has had to wait for the device.
    waits,
    uploads,
    downloads,
    live_bytes,
    pooled_bytes,
    pool_hits,
}
