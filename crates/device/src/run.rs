//! Runs one program, as `launch` runs one operation.

use std::sync::Arc;
use std::time::Instant;

use pelton_ir::{Result, TensorType};
use pelton_runtime::caller::Caller;
use pelton_runtime::profile::{self, Category, Details};
use pelton_runtime::site;

use crate::array::Outcome;
use crate::callback::Marked;
use crate::failure::{Failure, Round};
use crate::schedule::{INLINE_PROGRAM_NANOSECONDS, guarded, is_blocking, runs_inline, submit};
use crate::{Array, BoundProgram, DeviceHandle, Event, Host, Load, Ticket, Value};

pub struct ProgramLaunch<'a> {
    pub device: &'a DeviceHandle,
    pub program: Arc<dyn BoundProgram>,
    /// Kept until the run has ended.
    pub host: Arc<dyn Host + Send>,
    pub operands: Vec<Arc<Array>>,
    /// None for a result whose size depends on data. The call waits for such a one.
    pub results: &'a [Option<TensorType>],
    /// For each result, the device that the program leaves it on.
    pub places: &'a [DeviceHandle],
    /// For each result, the operand of the same type that stands in for it if the run fails.
    pub fallbacks: Vec<Option<usize>>,
}

/// The end of a run, and its failure if it had one.
#[derive(Clone)]
pub struct Token(Arc<Event<Result<(), Arc<Failure>>>>);

impl Token {
    pub fn is_ready(&self) -> bool {
        self.0.get().is_some()
    }

    /// Waits, and leaves a failure to be raised elsewhere.
    pub fn wait_quietly(&self) -> Result<()> {
        self.0.wait().map(drop)
    }

    pub fn wait(&self) -> Result<()> {
        self.0.wait()?.clone().map_err(|failure| failure.report())
    }
}

impl ProgramLaunch<'_> {
    /// `install` sees the pending results before anything runs, so that state can let go of its old buffers.
    pub fn start(
        self,
        ticket: Ticket,
        install: impl FnOnce(&[Option<Arc<Array>>]),
    ) -> Result<(Vec<Arc<Array>>, Token)> {
        let Self { device, program, host, operands, results, places, fallbacks } = self;
        let bytes = operands.iter().map(|operand| operand.ty()).chain(results.iter().flatten());
        let bytes = bytes.fold(0usize, |sum, ty| sum.saturating_add(ty.known_bytes()));
        // A program of unknown length must not fill the queue by itself: its caller may be what it waits for.
        let (nanoseconds, site, caller) = (program.nanoseconds(), site::current(), Caller::current());
        let inline = runs_inline(nanoseconds <= INLINE_PROGRAM_NANOSECONDS, &operands)?;
        let load = Load { nanoseconds: if nanoseconds == usize::MAX { 0 } else { nanoseconds }, bytes };
        let shared: Vec<_> = operands.iter().filter(|operand| operand.is_shared()).cloned().collect();
        let pending = |(ty, place): (&Option<TensorType>, &DeviceHandle)| {
            Some(Array::new(ty.clone()?, place.clone(), Event::pending()))
        };
        let outputs: Vec<_> = results.iter().zip(places).map(pending).collect();
        let (token, measured) = (Token(Arc::new(Event::pending())), Arc::new(Event::pending()));

        let (on, targets, end, late) = (device.clone(), outputs.clone(), token.clone(), measured.clone());
        let work = move || {
            let mut inputs: Vec<Outcome> = operands.into_iter().map(|operand| operand.into_outcome(None)).collect();
            let _site = site.clone().map(site::enter);
            let marked = Marked { host: &*host, caller: &caller, began: Instant::now() };
            let span = profile::span(Category::Program, || Details { site: site.clone(), ..Details::named("run") });
            let outcome = execute(&*program, &marked, &mut inputs, |error| on.stream().fail(error.called_at(site)));
            drop(span);
            let status = outcome.as_ref().map(drop).map_err(Arc::clone);
            // A caller that has stopped the run needs no later sync to tell it so.
            if let (Err(failure), Err(_)) = (&status, marked.may_go_on().and_then(|()| marked.may_repeat())) {
                failure.report();
            }
            if let Err(failure) = &status
                && fallbacks.iter().any(Option::is_some)
            {
                failure.cancels(Round::begin(), on.stream());
            }
            host.ended(status.as_ref().err().map(|failure| failure.peek()).as_ref());
            drop(host);
            let mut values = outcome.unwrap_or_default().into_iter();
            let mut sized_by_data = Vec::new();
            for (target, fallback) in targets.into_iter().zip(fallbacks) {
                match (target, values.next(), &status) {
                    (Some(target), Some(value), _) => target.complete(Ok(value.buffer)),
                    (Some(target), None, Err(failure)) => {
                        target.complete(fallback.map_or_else(|| Err(failure.clone()), |at| inputs[at].clone()));
                    }
                    (_, value, _) => sized_by_data.extend(value),
                }
            }
            drop(inputs);
            late.complete(sized_by_data);
            let finished = || guarded(|| program.finish()).map_err(|error| on.stream().fail(error));
            let status = status.and_then(|()| finished());
            // Whoever has waited for the token may count on the run holding nothing.
            drop((program, on, late));
            end.0.complete(status);
        };
        submit(ticket, inline, load, || install(&outputs), work)?;

        if is_blocking() || outputs.iter().any(Option::is_none) {
            token.wait()?;
        } else if !shared.is_empty() {
            token.wait_quietly()?;
        }
        let mut late = measured.get().into_iter().flatten().cloned();
        let or_late = |(output, place): (Option<_>, &DeviceHandle)| {
            output.or_else(|| late.next().map(|Value { ty, buffer }| Array::ready(ty, place.clone(), buffer)))
        };
        Ok((outputs.into_iter().zip(places).filter_map(or_late).collect(), token))
    }
}

/// The inputs stay in place, for the fallbacks.
fn execute(
    program: &dyn BoundProgram,
    host: &dyn Host,
    inputs: &mut Vec<Outcome>,
    fail: impl FnOnce(pelton_ir::Error) -> Arc<Failure>,
) -> Result<Vec<Value>, Arc<Failure>> {
    if let Some(inherited) = inputs.iter().filter_map(|input| input.as_ref().err().cloned()).reduce(Failure::joined) {
        return Err(inherited);
    }
    let mut buffers: Vec<_> = inputs.drain(..).flatten().collect();
    let outcome = guarded(|| program.run(&mut buffers, host));
    inputs.extend(buffers.into_iter().map(Ok));
    outcome.map_err(fail)
}
