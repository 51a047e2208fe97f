//! Runs one operation: at once if it is cheap and its operands are ready, and otherwise on its device's stream.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use pelton_ir::{CallSite, Error, Op, Outputs, Result, TensorType, error};
use pelton_runtime::fork::ProcessLocal;
use pelton_runtime::sync::lock;
use smallvec::SmallVec;

use crate::array::Outcome;
use crate::{Array, Buffer, DeviceHandle, Event, Load, Ticket};

/// Waking the stream's thread and being woken by it costs tens of microseconds, so shorter work is done inline.
const LONGEST_INLINE_NANOSECONDS: usize = 250_000;
/// From here on, running out of memory is likely enough to be worth a call site.
const LARGE_RESULT_BYTES: usize = 64 << 20;

static BLOCKING: AtomicBool = AtomicBool::new(false);
static CALL_SITE_HOOK: OnceLock<fn() -> Option<CallSite>> = OnceLock::new();

/// In blocking mode every operation finishes, or raises, before its call returns.
pub fn set_blocking(blocking: bool) {
    BLOCKING.store(blocking, Relaxed);
}

#[inline]
pub fn is_blocking() -> bool {
    BLOCKING.load(Relaxed)
}

/// `hook` finds the user's line. It is asked only for operations that can fail late.
pub fn set_call_site_hook(hook: fn() -> Option<CallSite>) {
    let _ = CALL_SITE_HOOK.set(hook);
}

pub type Operands = SmallVec<[Arc<Array>; 4]>;

/// An operation that has passed its shape rule.
pub struct Launch<'a> {
    pub device: &'a DeviceHandle,
    pub op: &'a Op,
    pub operands: Operands,
    pub results: Outputs<TensorType>,
}

impl Launch<'_> {
    /// A failure while it runs goes into the results, wherever it runs, so that programs behave alike at any size.
    #[inline]
    pub fn start(self) -> Result<Outputs<Arc<Array>>> {
        let (load, site) = (self.load(), self.site());
        if !self.runs_inline(load) {
            let ticket = self.device.stream().ticket()?;
            return self.start_with(ticket, load, site, 0, |_| {});
        }
        let Self { device, op, operands, results } = self;
        let outcomes = execute(device, op, operands, &results.iter().collect::<Outputs<_>>(), site, 0);
        let array = |(ty, outcome)| Array::new(ty, device.clone(), Event::ready(outcome));
        settle(results.into_iter().zip(outcomes).map(array).collect(), None)
    }

    /// Starts an operation whose results take the place of its leading operands.
    ///
    /// `install` puts them there before it runs, so that the old buffers are free to be reused. If it fails, the first
    /// `kept` results are the old operands instead of poison, and the next sync raises the failure.
    pub fn start_update(self, ticket: Ticket, kept: usize, install: impl FnOnce(&[Arc<Array>])) -> Result<()> {
        let (load, site) = (self.load(), self.site());
        self.start_with(ticket, load, site, kept, install).map(drop)
    }

    fn start_with(
        self,
        ticket: Ticket,
        load: Load,
        site: Option<CallSite>,
        kept: usize,
        install: impl FnOnce(&[Arc<Array>]),
    ) -> Result<Outputs<Arc<Array>>> {
        /// Once installed, results can become another thread's operands, so they must be queued first.
        static ORDER: ProcessLocal<Mutex<()>> = ProcessLocal::new();

        let ticket = if self.runs_inline(load) { None } else { Some(ticket.started()?) };
        let Self { device, op, operands, results } = self;
        // Held here until the work is done, so that the owner of shared memory is released on this thread.
        let shared: Operands = operands.iter().filter(|operand| operand.is_shared()).cloned().collect();
        let outputs: Outputs<_> =
            results.into_iter().map(|ty| Array::new(ty, device.clone(), Event::pending())).collect();
        let (stream_of, device, op, targets) = (device, device.clone(), op.clone(), outputs.clone());
        let work = move || {
            let types: Outputs<_> = targets.iter().map(|target| target.ty()).collect();
            let outcomes = execute(&device, &op, operands, &types, site, kept);
            targets.iter().zip(outcomes).for_each(|(target, outcome)| target.outcome.complete(outcome));
        };
        let in_order = lock(ORDER.get());
        install(&outputs);
        match ticket {
            Some(ticket) => ticket.submit(load, work),
            None => work(),
        }
        drop(in_order);
        if !shared.is_empty() {
            outputs[0].outcome.wait()?;
        }
        settle(outputs, (kept > 0).then_some(stream_of))
    }

    #[inline]
    fn load(&self) -> Load {
        if matches!(self.op, Op::Reshape(_)) && self.operands[0].buffer().is_some_and(|buffer| !buffer.is_row_major()) {
            return Load::of_moving(self.results[0].known_bytes());
        }
        let types: SmallVec<[_; 4]> = self.operands.iter().map(|operand| operand.ty()).collect();
        Load::of(self.op, &types, &self.results)
    }

    #[inline]
    fn runs_inline(&self, load: Load) -> bool {
        load.nanoseconds <= LONGEST_INLINE_NANOSECONDS && self.operands.iter().all(|operand| operand.is_ready())
    }

    #[inline]
    fn site(&self) -> Option<CallSite> {
        let result = &self.results[0];
        let can_fail = self.op.can_fail_on_values(result.dtype) || result.known_bytes() >= LARGE_RESULT_BYTES;
        if can_fail { CALL_SITE_HOOK.get()?() } else { None }
    }
}

/// In blocking mode, waits and raises. An update that keeps its state leaves its failure with the device's stream.
#[inline]
fn settle(outputs: Outputs<Arc<Array>>, kept_on: Option<&DeviceHandle>) -> Result<Outputs<Arc<Array>>> {
    if is_blocking() {
        outputs[0].wait()?;
        kept_on.map_or(Ok(()), |device| device.stream().sync())?;
    }
    Ok(outputs)
}

#[inline]
fn execute(
    device: &DeviceHandle,
    op: &Op,
    operands: Operands,
    results: &[&TensorType],
    site: Option<CallSite>,
    kept: usize,
) -> Outputs<Outcome> {
    let mut buffers = SmallVec::<[Arc<dyn Buffer>; 4]>::new();
    let mut poison = None;
    for operand in operands {
        match operand.into_outcome() {
            Ok(buffer) if poison.is_none() => buffers.push(buffer),
            Ok(_) => {}
            Err(failure) => _ = poison.get_or_insert(failure),
        }
    }
    let outcome = match poison {
        Some(inherited) => Err(inherited),
        None => catch_unwind(AssertUnwindSafe(|| device.execute(op, &mut buffers, results)))
            .unwrap_or_else(|panic| Err(from_panic(&*panic)))
            .map_err(|error| device.stream().fail(error.within(op.name()).called_at(site))),
    };
    let failure = match outcome {
        Ok(outputs) => return outputs.into_iter().map(Ok).collect(),
        Err(failure) => failure,
    };
    let mut old = buffers.into_iter().take(kept);
    results.iter().map(|_| old.next().ok_or_else(|| failure.clone())).collect()
}

fn from_panic(panic: &(dyn Any + Send)) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    error!(Runtime, "internal error, please report it: {}", text.unwrap_or("a kernel panicked"))
}
