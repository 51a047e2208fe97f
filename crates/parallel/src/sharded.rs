//! One executable on several devices at once.

use std::sync::{Condvar, Mutex};

use pelton_device::{DeviceHandle, Token, on_device_streams};
use pelton_ir::{Error, Result, ensure};
use pelton_jit::{Call, Executable, Mismatch};
use pelton_runtime::fork::ProcessLocal;
use pelton_runtime::sync::{lock, wait_until};
use pelton_tensor::Tensor;
use pelton_tensor::mode::Mode;
use pelton_tensor::side_thread::SideThread;

use crate::group::Group;
use crate::shards::on_threads;

/// Each shard's results, and the end of each shard's run.
type Started = (Vec<Vec<Tensor>>, Vec<Token>);

/// Queues a call on each device's stream. If any shard's tensors do not suit, none starts.
pub fn execute_sharded<'a>(
    executable: &Executable,
    devices: &'a [DeviceHandle],
    call: &(dyn Fn(usize) -> Call<'a> + Sync),
) -> Result<Result<Started, (usize, Mismatch)>> {
    ensure!(
        !executable.boundary.changes_state(),
        Value,
        "it changes state, such as weights or the random stream, so its shards would race"
    );
    let is_distinct = |at: usize| !devices[..at].iter().any(|other| std::ptr::eq(other.stream(), devices[at].stream()));
    ensure!(!devices.is_empty() && (0..devices.len()).all(is_distinct), Value, "needs one or more distinct devices");
    let call = |shard: usize| Call { device: Some(&devices[shard]), ..call(shard) };
    for shard in 0..devices.len() {
        if let Err(mismatch) = executable.fits(&call(shard))? {
            return Ok(Err((shard, mismatch)));
        }
    }
    let start = |shard: usize| {
        on_device_streams(|| executable.call(call(shard)))?
            .map_err(|mismatch| Error::new(mismatch.kind, mismatch.reason))
    };
    // A call may wait for its run, which may wait for the other shards. So each is made on a thread of its own.
    let started: Vec<_> = if executable.may_wait() || pelton_device::is_blocking() {
        // Nothing would run the shards' backward passes together.
        let _mode = executable.has_collectives().then(|| Mode { grad: false, autocast: None }.enter());
        let _turn = take_turn()?;
        on_threads(&Group::new(devices.len(), true), vec![SideThread::like_this_thread(); devices.len()], &start)?
    } else {
        (0..devices.len()).map(start).collect()
    };
    started.into_iter().collect::<Result<Started>>().map(Ok)
}

/// Keeps other threads from starting a group until the guard is dropped. Two groups must be queued in the same order on
/// every stream, or each would wait for the other.
fn take_turn() -> Result<impl Drop> {
    static TURN: ProcessLocal<(Mutex<bool>, Condvar)> = ProcessLocal::new();
    let (is_taken, freed) = TURN.get();
    while std::mem::replace(&mut *lock(is_taken), true) {
        wait_until(is_taken, freed, |is_taken| !*is_taken)?;
    }
    Ok(pelton_runtime::defer(|| {
        let (is_taken, freed) = TURN.get();
        *lock(is_taken) = false;
        freed.notify_all();
    }))
}
