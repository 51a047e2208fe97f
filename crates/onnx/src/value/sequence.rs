//! An immutable list that a loop can append to in constant time.

use std::sync::{Arc, OnceLock};

use super::Value;

/// A sequence shares its slots with the longer ones that were made from it.
#[derive(Clone)]
pub struct Sequence {
    slots: Arc<[OnceLock<Value>]>,
    len: usize,
}

impl Sequence {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn get(&self, position: usize) -> Option<&Value> {
        self.slots[..self.len].get(position)?.get()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Value> {
        self.slots[..self.len].iter().filter_map(OnceLock::get)
    }

    pub fn to_vec(&self) -> Vec<Value> {
        self.iter().cloned().collect()
    }

    /// The items are copied only if the next slot is missing, or another sequence has taken it.
    pub(crate) fn appended(&self, item: &Value) -> Self {
        let len = self.len + 1;
        if self.slots.get(self.len).is_some_and(|slot| slot.set(item.clone()).is_ok()) {
            return Self { slots: self.slots.clone(), len };
        }
        let filled = self.iter().chain([item]).cloned().map(OnceLock::from);
        Self { slots: filled.chain(std::iter::repeat_with(OnceLock::new).take(self.len)).collect(), len }
    }
}

impl FromIterator<Value> for Sequence {
    fn from_iter<I: IntoIterator<Item = Value>>(items: I) -> Self {
        let slots: Arc<[_]> = items.into_iter().map(OnceLock::from).collect();
        Self { len: slots.len(), slots }
    }
}
