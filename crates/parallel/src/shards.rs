//! One function on several devices at once, each call on a thread of its own.

use std::sync::{Arc, Condvar, Mutex};

use pelton_device::{DeviceHandle, guarded};
use pelton_ir::{Error, Result, ensure, error};
use pelton_runtime::profile;
use pelton_runtime::sync::{lock, wait_until, without_host};
use pelton_tensor::Tensor;
use pelton_tensor::autograd::{self, Recorded, Runner};
use pelton_tensor::side_thread::{self, SideThread};

use crate::group::{Group, InTurn};

/// Calls `work` with each shard's number. The results carry gradients, also through collectives. If `first_changes_alone`,
/// what the other shards do to older tensors is forgotten.
pub fn map_shards(
    devices: &[DeviceHandle],
    first_changes_alone: bool,
    work: &(dyn Fn(usize) -> Result<Vec<Tensor>> + Sync),
) -> Result<Vec<Vec<Tensor>>> {
    ensure!(!devices.is_empty(), Value, "there must be at least one device");
    let (size, mut threads) = (devices.len(), SideThread::several(devices.len())?);
    for (rank, (thread, device)) in threads.iter_mut().zip(devices).enumerate() {
        (thread.device, thread.is_isolated) = (Some(device.clone()), first_changes_alone && rank > 0);
    }
    if side_thread::must_stay_here() {
        let in_turn = |(rank, mut thread): (usize, SideThread)| {
            thread.communicator = Some(Arc::new(InTurn { rank, size }));
            thread.run(|| work(rank))
        };
        return threads.into_iter().enumerate().map(in_turn).collect();
    }
    let (group, devices) = (Group::new(size, false), devices.to_vec());
    let shards = together(&group, threads, &|rank| Recorded::of(|| Ok(work(rank)?.into_iter().map(Some).collect())))?;
    // A compiled call keeps its member for its backward pass, so that pass must have the same group.
    let runner: Runner = Arc::new(move |work| {
        let thread = |device: &DeviceHandle| {
            let mut thread = SideThread::like_this_thread();
            thread.device = Some(device.clone());
            thread
        };
        group.reopen(size);
        together(&group, devices.iter().map(thread).collect(), work)
    });
    Ok(autograd::join(shards, runner).into_iter().map(|results| results.into_iter().flatten().collect()).collect())
}

/// The first failure wakes the other shards, and is the one that is given.
fn together<T: Send>(
    group: &Arc<Group>,
    threads: Vec<SideThread>,
    work: &(dyn Fn(usize) -> Result<T> + Sync),
) -> Result<Vec<T>> {
    let mut outcomes = on_threads(group, threads, &|rank| {
        let outcome = work(rank);
        group.leave(rank, outcome.as_ref().err());
        outcome
    })?;
    if let Some(rank) = group.first_failed().filter(|&rank| outcomes[rank].is_err()) {
        return outcomes.swap_remove(rank).map(|_| Vec::new());
    }
    outcomes.into_iter().collect()
}

/// Runs each side thread as a member of the group. It returns only when all have ended, even if it is interrupted.
pub(crate) fn on_threads<T: Send>(
    group: &Arc<Group>,
    threads: Vec<SideThread>,
    work: &(dyn Fn(usize) -> Result<T> + Sync),
) -> Result<Vec<Result<T>>> {
    let (outcomes, ended) = (Mutex::new(threads.iter().map(|_| None).collect::<Vec<_>>()), Condvar::new());
    let end = |rank: usize, outcome: Result<T>| {
        if let Err(error) = &outcome {
            group.leave(rank, Some(error));
        }
        lock(&outcomes)[rank] = Some(outcome);
        ended.notify_one();
    };
    without_host(|| {
        std::thread::scope(|scope| {
            for (rank, mut thread) in threads.into_iter().enumerate() {
                thread.communicator = Some(group.member(rank));
                let end = &end;
                let shard = move || {
                    profile::name_row(&format!("shard {rank}"));
                    end(rank, guarded(|| thread.run(|| work(rank))));
                };
                if let Err(reason) = std::thread::Builder::new()
                    .name("pelton-shard".into())
                    .stack_size(8 << 20)
                    .spawn_scoped(scope, shard)
                {
                    end(rank, Err(error!(Runtime, "cannot start a thread: {reason}")));
                }
            }
            wait_until(&outcomes, &ended, |outcomes| outcomes.iter().all(Option::is_some))
                .inspect_err(|_| group.interrupt())
        })
    })
    .map_err(Error::from)?;
    Ok(std::mem::take(&mut *lock(&outcomes)).into_iter().flatten().collect())
}
