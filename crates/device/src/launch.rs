//! Runs one operation: at once if it is cheap and its operands are ready, and otherwise on its device's stream.

use std::sync::{Arc, Mutex};

use pelton_ir::{Few, Op, Outputs, Result, Site, TensorType, few, map_outputs};
use pelton_runtime::memory::SMALLEST_LISTED;
use pelton_runtime::profile::{self, Category};
use pelton_runtime::site;
use pelton_runtime::sync::lock;

use crate::array::{Setback, Standing};
use crate::doubt::Doubts;
use crate::failure::{self, Failure, Round};
use crate::schedule::{
    INLINE_OPERATION_NANOSECONDS, LOCKED_NANOSECONDS, guarded, is_blocking, is_own_stream, runs_inline, submit,
};
use crate::{Array, BoundProgram, Buffer, DeviceHandle, Event, Host, Input, Load, Ticket, Value, Verdict, spans};

type Operands = Few<Arc<Array>>;

/// Runs an operation at once, if it is short, has one result, and its operands are ready. It only borrows them, whereas
/// counting references to them, as a [`Launch`] must, would cost more than such work.
#[inline]
pub fn run_short(device: &DeviceHandle, op: &Op, operands: &[&Arc<Array>]) -> Result<Option<Arc<Array>>> {
    if operands.iter().any(|operand| operand.buffer().is_none()) || !device.is_host() || profile::is_on() {
        return Ok(None);
    }
    few!(let lent = operands, |operand| Input::lent(operand.buffer().expect("a result stays")));
    few!(let types = operands, |operand| operand.ty());
    let mut results = Outputs::new();
    op.infer_into(types, &mut results)?;
    if results.len() != 1 || !is_short(load(op, operands.first().copied(), types, &results)) {
        return Ok(None);
    }
    let outcome = match compute(device, op, site(op, &results), || device.execute(op, lent, &[&results[0]])) {
        Ok(ref mut buffers) => Ok(buffers.pop().expect("a device gives a buffer for each result")),
        Err(failure) => Err(Setback::Failed(failure)),
    };
    let array = Array::new(results.pop().expect("there is one result"), device.clone(), Event::ready(outcome));
    settle(&array, None)?;
    Ok(Some(array))
}

/// An operation that has passed its shape rule, and holds its operands. A result may get the memory of one that nobody
/// else holds by the time it runs.
pub struct Launch<'a> {
    device: &'a DeviceHandle,
    op: &'a Op,
    operands: Operands,
    results: Outputs<TensorType>,
    program: Option<Arc<dyn BoundProgram>>,
}

impl<'a> Launch<'a> {
    #[inline]
    pub fn new(device: &'a DeviceHandle, op: &'a Op, operands: &[&Arc<Array>]) -> Result<Self> {
        few!(let types = operands, |operand| operand.ty());
        let (results, operands) = (op.infer(types)?, operands.iter().copied().cloned().collect());
        Ok(Self { device, op, results, operands, program: None })
    }

    /// Runs it as this program, which is how any device but the host gets an operation.
    #[must_use]
    pub fn through(self, program: Arc<dyn BoundProgram>) -> Self {
        Self { program: Some(program), ..self }
    }

    /// A failure while it runs goes into the results, wherever it runs, so that programs behave alike at any size.
    pub fn start(self) -> Result<Outputs<Arc<Array>>> {
        let (load, site) = (self.load(), site(self.op, &self.results));
        if !self.runs_inline(load)? || is_own_stream() {
            let ticket = self.device.stream().ticket()?;
            return self.start_with(ticket, load, site, 0, |_| {});
        }
        let Self { device, op, operands, results, program } = self;
        let outcomes = execute(device, op, program, operands, &results.iter().collect::<Outputs<_>>(), site, None);
        let array = |(ty, outcome)| Array::new(ty, device.clone(), Event::ready(outcome));
        let outputs: Outputs<_> = results.into_iter().zip(outcomes).map(array).collect();
        settle(&outputs[0], None).map(|()| outputs)
    }

    /// Starts an operation whose results take the place of its leading operands.
    ///
    /// `install` puts them there before it runs, so that the old buffers are free to be reused. If it fails, the first
    /// `kept` results are the old operands instead of poison, and the next sync raises the failure.
    pub fn start_update(self, ticket: Ticket, kept: usize, install: impl FnOnce(&[Arc<Array>])) -> Result<()> {
        let (load, site) = (self.load(), site(self.op, &self.results));
        self.start_with(ticket, load, site, kept, install).map(drop)
    }

    fn start_with(
        self,
        ticket: Ticket,
        load: Load,
        site: Option<Site>,
        kept: usize,
        install: impl FnOnce(&[Arc<Array>]),
    ) -> Result<Outputs<Arc<Array>>> {
        let inline = self.runs_inline(load)?;
        let Self { device, op, operands, results, program } = self;
        // Held here until the work is done, so that the owner of shared memory is released on this thread.
        let shared: Operands = operands.iter().filter(|operand| operand.is_shared()).cloned().collect();
        let outputs: Outputs<_> =
            results.into_iter().map(|ty| Array::new(ty, device.clone(), Event::pending())).collect();
        let (stream_of, device, op, targets) = (device, device.clone(), op.clone(), outputs.clone());
        let (update, reads_shared) = ((kept > 0).then(|| (kept, Round::present())), !shared.is_empty());
        let work = move || {
            let types: Outputs<_> = targets.iter().map(|target| target.ty()).collect();
            let outcomes = execute(&device, &op, program, operands, &types, site, update);
            // The other library may write its memory as soon as this call returns.
            if reads_shared && let Err(error) = device.finish() {
                device.stream().fail(error);
            }
            targets.iter().zip(outcomes).for_each(|(target, outcome)| target.outcome.complete(outcome));
        };
        submit(ticket, inline, load, || install(&outputs), work)?;
        if !shared.is_empty() {
            outputs[0].outcome.wait()?;
        }
        settle(&outputs[0], (kept > 0).then_some(stream_of)).map(|()| outputs)
    }

    fn runs_inline(&self, load: Load) -> Result<bool> {
        runs_inline(is_short(load) && self.program.is_none(), &self.operands)
    }

    fn load(&self) -> Load {
        few!(let types = self.operands, |operand| operand.ty());
        load(self.op, self.operands.first(), types, &self.results)
    }
}

#[inline]
fn load(op: &Op, first: Option<&Arc<Array>>, operands: &[&TensorType], results: &[TensorType]) -> Load {
    if matches!(op, Op::Reshape(_)) && first.and_then(|first| first.buffer()).is_some_and(|first| !first.is_row_major())
    {
        return Load::of_moving(results[0].known_bytes());
    }
    Load::of(op, operands, results)
}

#[inline]
fn is_short(load: Load) -> bool {
    load.nanoseconds <= LOCKED_NANOSECONDS || (load.nanoseconds <= INLINE_OPERATION_NANOSECONDS && !is_own_stream())
}

#[inline]
fn site(op: &Op, results: &[TensorType]) -> Option<Site> {
    let is_large = results[0].known_bytes() >= SMALLEST_LISTED;
    if is_large || op.can_fail_on_values(results[0].dtype) || profile::is_on() { site::current() } else { None }
}

/// In blocking mode, waits and raises. An update that keeps its state leaves its failure with the device's stream.
#[inline]
fn settle(output: &Array, kept_on: Option<&DeviceHandle>) -> Result<()> {
    if is_blocking() {
        output.wait()?;
        kept_on.map_or(Ok(()), |device| device.stream().sync())?;
    }
    Ok(())
}

#[inline(always)]
fn compute(
    device: &DeviceHandle,
    op: &Op,
    site: Option<Site>,
    work: impl FnOnce() -> Result<Outputs<Arc<dyn Buffer>>>,
) -> Result<Outputs<Arc<dyn Buffer>>, Arc<Failure>> {
    let _site = site.clone().map(site::enter);
    guarded(work).map_err(|error| device.stream().fail(error.once_within(op.name()).called_at(site)))
}

/// The host of an operation whose checks can wait.
#[derive(Default)]
struct Deferring(Mutex<Vec<Box<dyn Verdict>>>);

impl Host for Deferring {
    fn call(&self, function: usize, arguments: Vec<Value>, results: &[TensorType]) -> Result<Vec<Value>> {
        ().call(function, arguments, results)
    }

    fn hear(&self, verdict: Box<dyn Verdict>) -> Result<()> {
        lock(&self.0).push(verdict);
        Ok(())
    }
}

/// With `doubts`, it adds the operation's checks to those, and does not wait for them.
fn run_as(
    program: &dyn BoundProgram,
    inputs: &mut [Arc<dyn Buffer>],
    doubts: Option<&mut Doubts>,
    (device, op, site): (&DeviceHandle, &Op, Option<&Site>),
) -> Result<Outputs<Arc<dyn Buffer>>> {
    let host = Deferring::default();
    let outputs = program.run(inputs, if doubts.is_some() { &host } else { &() });
    if let Some(doubts) = doubts {
        for verdict in lock(&host.0).drain(..) {
            let (fail, name, site) = (failure::later_on(device.stream()), op.name(), site.cloned());
            doubts.add(verdict, move |error| fail(error.once_within(name).called_at(site)));
        }
    }
    let outputs = outputs?;
    if is_blocking() {
        program.finish()?;
    }
    Ok(outputs.into_iter().map(|output| output.buffer).collect())
}

/// An `update` of state gives the number of operands that stand in for the results of a failure, and its round.
fn execute(
    device: &DeviceHandle,
    op: &Op,
    program: Option<Arc<dyn BoundProgram>>,
    operands: Operands,
    results: &[&TensorType],
    site: Option<Site>,
    update: Option<(usize, Round)>,
) -> Outputs<Standing> {
    // A program times itself.
    let types = (profile::is_on() && program.is_none()).then(|| operands.iter().map(|it| it.ty().clone()).collect());
    let mut buffers = Few::new();
    let mut poison = None;
    // State must not take on a doubt, since it could then not go back to its old value.
    let mut doubts = (!device.is_host() && update.is_none() && !is_blocking()).then(Doubts::default);
    for operand in operands {
        match operand.into_outcome(doubts.as_mut()) {
            Ok(buffer) if poison.is_none() => buffers.push(buffer),
            Ok(_) => {}
            Err(failure) => poison = poison.into_iter().chain([failure]).reduce(Failure::joined),
        }
    }
    let span = types.and_then(|types: Vec<_>| {
        profile::span(Category::Kernel, || spans::of_kernel(op, &Vec::from_iter(&types), results, site.as_ref()))
    });
    let outcome = match poison {
        Some(inherited) => Err(inherited),
        None => compute(device, op, site.clone(), || match program {
            Some(program) => run_as(&*program, &mut buffers, doubts.as_mut(), (device, op, site.as_ref())),
            None => device.execute(op, &Input::offered(&mut buffers), results),
        }),
    };
    drop(span);
    let failure = match (outcome, doubts.filter(|doubts| !doubts.is_empty())) {
        (Ok(outputs), None) => return map_outputs(outputs, Ok),
        (Ok(outputs), Some(doubts)) => {
            return map_outputs(outputs, |buffer| Err(Setback::InDoubt(Arc::new((buffer, doubts.clone())))));
        }
        (Err(failure), doubts) => {
            doubts.and_then(|doubts| doubts.settle().err()).into_iter().fold(failure, Failure::joined)
        }
    };
    if let Some((_, round)) = update {
        failure.cancels(round, device.stream());
    }
    let mut old = buffers.into_iter().take(update.map_or(0, |(kept, _)| kept));
    results.iter().map(|_| old.next().ok_or_else(|| Setback::Failed(failure.clone()))).collect()
}
