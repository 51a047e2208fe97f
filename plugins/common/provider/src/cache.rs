//! A bounded map that forgets what was used longest ago.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex};

use pelton_ir::Result;

use crate::lock;

pub struct Cache<K, V> {
    capacity: usize,
    entries: Mutex<Entries<K, V>>,
}

struct Entries<K, V> {
    /// Each with the time of its last use.
    values: HashMap<K, (Arc<V>, u64)>,
    clock: u64,
}

impl<K: Eq + Hash, V> Cache<K, V> {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, entries: Mutex::new(Entries { values: HashMap::new(), clock: 0 }) }
    }

    /// `make` runs without the lock, as it may take long. Threads that race for a key each make a value.
    pub fn get_or_make(&self, key: K, make: impl FnOnce(&K) -> Result<V>) -> Result<Arc<V>> {
        let mut entries = lock(&self.entries);
        entries.clock += 1;
        let now = entries.clock;
        if let Some((value, used)) = entries.values.get_mut(&key) {
            *used = now;
            return Ok(Arc::clone(value));
        }
        drop(entries);
        let value = Arc::new(make(&key)?);
        let values = &mut lock(&self.entries).values;
        if values.len() >= self.capacity {
            let oldest = values.values().map(|&(_, used)| used).min();
            values.retain(|_, &mut (_, used)| Some(used) != oldest);
        }
        values.insert(key, (Arc::clone(&value), now));
        Ok(value)
    }
}
