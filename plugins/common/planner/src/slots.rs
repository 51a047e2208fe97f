//! The blocks of memory that a plan runs in. A run gets them all before its first step, so that running out of memory
//! cannot stop it halfway through an update.

use std::collections::{BTreeSet, VecDeque};

use crate::Plan;

/// A small block rests for so many steps before it is used again. Steps that share a block cannot run side by side.
const REST: usize = 32;
const SMALL_BYTES: usize = 4 << 20;

pub struct Slots {
    /// The size of each slot. Those of the inputs come first, and have none.
    pub bytes: Vec<usize>,
    /// The slot of each storage that the plan uses.
    pub of_storage: Vec<usize>,
}

impl Slots {
    pub fn new(plan: &Plan, inputs: usize) -> Self {
        let uses: Vec<Vec<_>> = plan
            .steps
            .iter()
            .map(|step| step.reads().iter().chain(&step.writes()).map(|it| it.storage).collect())
            .collect();
        let (lasts, mut last_use) = (plan.lasting_storages(), vec![None; plan.storage_bytes.len()]);
        uses.iter()
            .enumerate()
            .for_each(|(time, used)| used.iter().for_each(|&storage| last_use[storage] = Some(time)));

        let mut bytes = vec![0; inputs];
        let mut slot_of: Vec<_> = (0..lasts.len()).map(|storage| (storage < inputs).then_some(storage)).collect();
        let add = |bytes: &mut Vec<usize>, storage: usize| {
            bytes.push(plan.storage_bytes[storage]);
            bytes.len() - 1
        };
        for storage in (inputs..lasts.len()).filter(|&storage| lasts[storage]) {
            slot_of[storage] = Some(add(&mut bytes, storage));
        }
        // The free slots by their size and by when they were freed, and those that rest.
        let (mut free, mut resting) = (BTreeSet::new(), VecDeque::<(usize, usize, usize)>::new());
        for (time, used) in uses.iter().enumerate() {
            while let Some(rested) = resting.pop_front_if(|&mut (_, freed, _)| freed + REST < time) {
                free.insert(rested);
            }
            for &storage in used {
                slot_of[storage].get_or_insert_with(|| {
                    let needed = plan.storage_bytes[storage];
                    let fitting = free.range((needed, 0, 0)..(2 * needed + 1, 0, 0)).next().copied();
                    fitting.and_then(|it| free.take(&it)).map_or_else(|| add(&mut bytes, storage), |(_, _, slot)| slot)
                });
            }
            for &storage in used.iter().filter(|&&storage| storage >= inputs && !lasts[storage]) {
                if let Some(slot) = last_use[storage].take_if(|last| *last == time).and(slot_of[storage]) {
                    let freed = (bytes[slot], time, slot);
                    if bytes[slot] < SMALL_BYTES { resting.push_back(freed) } else { _ = free.insert(freed) }
                }
            }
        }
        Self { bytes, of_storage: slot_of.into_iter().map(|slot| slot.unwrap_or(usize::MAX)).collect() }
    }
}
