//! Runs one operation: at once if it is cheap and its operands are ready, and otherwise on its device's stream.

use std::sync::Arc;

use pelton_ir::{CallSite, Op, Outputs, Result, TensorType};
use smallvec::SmallVec;

use crate::array::Outcome;
use crate::schedule::{INLINE_OPERATION_NANOSECONDS, call_site, guarded, is_blocking, runs_inline, submit};
use crate::{Array, Buffer, DeviceHandle, Event, Load, Ticket};

/// From here on, running out of memory is likely enough to be worth a call site.
const LARGE_RESULT_BYTES: usize = 64 << 20;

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
        if !runs_inline(load.nanoseconds <= INLINE_OPERATION_NANOSECONDS, &self.operands)? {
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
        let inline = runs_inline(load.nanoseconds <= INLINE_OPERATION_NANOSECONDS, &self.operands)?;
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
        submit(ticket, inline, load, || install(&outputs), work)?;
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
    fn site(&self) -> Option<CallSite> {
        let result = &self.results[0];
        let can_fail = self.op.can_fail_on_values(result.dtype) || result.known_bytes() >= LARGE_RESULT_BYTES;
        if can_fail { call_site() } else { None }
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
        None => guarded(|| device.execute(op, &mut buffers, results))
            .map_err(|error| device.stream().fail(error.within(op.name()).called_at(site))),
    };
    let failure = match outcome {
        Ok(outputs) => return outputs.into_iter().map(Ok).collect(),
        Err(failure) => failure,
    };
    let mut old = buffers.into_iter().take(kept);
    results.iter().map(|_| old.next().ok_or_else(|| failure.clone())).collect()
}
