//! Showing the values of every operation to an observer: eager ones as they are dispatched, and compiled ones by probes.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use pelton_compiler::{Probe, alone};
use pelton_device::{BoundProgram, Buffer, Host, Value};
use pelton_ir::{Bindings, Error, Graph, NodeKind, Op, Outputs, Result, Site, TensorType, ensure};
use pelton_runtime::site;
use pelton_runtime::sync::lock;

use crate::{Tensor, dispatch, trace};

/// The number of the first probe's callback: above the user's, and below the collectives'.
pub const FIRST_PROBE: usize = 1 << 61;

pub struct Observation<'a> {
    pub op: &'a Op,
    pub site: Option<Site>,
    pub operands: &'a [Tensor],
    pub outcome: Result<&'a [Tensor], &'a Error>,
}

impl Observation<'_> {
    /// The operation as a graph, which [`replay`] runs.
    pub fn graph(&self) -> Result<Graph> {
        alone(NodeKind::Op(self.op.clone()), self.operands.iter().map(|operand| operand.ty().clone().into()))
    }
}

/// An error fails the operation.
pub type Observer = Arc<dyn Fn(&Observation<'_>) -> Result<()> + Send + Sync>;

static OBSERVER: Mutex<Option<Observer>> = Mutex::new(None);
static HAS_OBSERVER: AtomicBool = AtomicBool::new(false);

thread_local!(static IS_OBSERVING: Cell<bool> = const { Cell::new(false) });

/// For all threads. Only in blocking mode does it see each failure.
pub fn set_observer(observer: Option<Observer>) {
    HAS_OBSERVER.store(observer.is_some(), Relaxed);
    let former = std::mem::replace(&mut *lock(&OBSERVER), observer);
    drop(former);
}

/// The observer's own operations are not shown.
#[inline]
pub fn is_on() -> bool {
    HAS_OBSERVER.load(Relaxed) && !IS_OBSERVING.get()
}

fn unobserved<R>(work: impl FnOnce() -> R) -> R {
    pelton_runtime::scoped(&IS_OBSERVING, true, work)
}

fn show(observation: &Observation<'_>) -> Result<()> {
    let observer = lock(&OBSERVER).clone();
    observer.map_or(Ok(()), |observer| unobserved(|| observer(observation)))
}

#[cold]
pub(crate) fn operation(op: &Op, inputs: &[&Tensor], outcome: &Result<Outputs<Tensor>>) -> Result<()> {
    let operands: Vec<_> = inputs.iter().map(|input| input.detach()).collect();
    let is_interruption = outcome.as_ref().is_err_and(|error| error.host().is_some());
    // One that inherits a failure has not run.
    if trace::is_active() || is_interruption || operands.iter().any(|operand| operand.wait().is_err()) {
        return Ok(());
    }
    show(&Observation { op, site: site::current(), operands: &operands, outcome: outcome.as_deref() })
}

/// Runs a graph of plain operations eagerly.
pub fn replay(graph: &Graph, inputs: &[&Tensor]) -> Result<Outputs<Tensor>> {
    let declared = graph.inputs().iter().map(|&input| graph.type_of(input).tensor()).collect::<Result<Vec<_>>>()?;
    ensure!(inputs.iter().map(|input| input.ty()).eq(declared), Value, "the operation was made for other operands");
    ensure!(graph.free_symbols().is_empty(), Unsupported, "the operation has a size that was found by an earlier one");
    dispatch::replay(graph, inputs)
}

/// A program whose graph has probes.
pub struct Probing {
    pub program: Arc<dyn BoundProgram>,
    pub probes: Arc<[Probe]>,
    pub bindings: Bindings,
}

impl Probing {
    fn show(&self, probe: usize, operands: &[Tensor], outcome: Result<&[Tensor], &Error>) -> Result<()> {
        let Probe { op, site, .. } = &self.probes[probe];
        show(&Observation { op: &op.bind(&self.bindings), site: site.clone(), operands, outcome })
    }
}

impl BoundProgram for Probing {
    fn nanoseconds(&self) -> usize {
        usize::MAX
    }

    fn finish(&self) -> Result<()> {
        self.program.finish()
    }

    fn run(&self, inputs: &mut [Arc<dyn Buffer>], host: &dyn Host) -> Result<Vec<Value>> {
        let answering = Answering { probing: self, host, running: Mutex::default() };
        let outcome = self.program.run(inputs, &answering);
        let running = lock(&answering.running).take();
        if let (Err(error), Some((probe, operands))) = (&outcome, running) {
            pelton_device::as_callback(|| self.show(probe, &operands, Err(error)))?;
        }
        outcome
    }
}

struct Answering<'a> {
    probing: &'a Probing,
    host: &'a dyn Host,
    /// The probe and the operands of an operation that has begun and not ended.
    running: Mutex<Option<(usize, Vec<Tensor>)>>,
}

impl Host for Answering<'_> {
    fn call(&self, function: usize, arguments: Vec<Value>, results: &[TensorType]) -> Result<Vec<Value>> {
        let Some(at) = function.checked_sub(FIRST_PROBE).filter(|&at| at < self.probing.probes.len()) else {
            return self.host.call(function, arguments, results);
        };
        let probe = &self.probing.probes[at];
        let values: Vec<_> = arguments.into_iter().map(Tensor::from_value).collect::<Result<_>>()?;
        pelton_device::as_callback(|| {
            if probe.has_run {
                let (operands, results) = values.split_at(probe.operand_count);
                *lock(&self.running) = None;
                self.probing.show(at, operands, Ok(results))?;
            } else {
                let copies = unobserved(|| values.iter().map(|value| value.then(&Op::Copy)).collect::<Result<_>>())?;
                *lock(&self.running) = Some((at, copies));
            }
            Ok(Vec::new())
        })
    }

    fn inner(&self) -> Option<&dyn Host> {
        Some(self.host)
    }
}
