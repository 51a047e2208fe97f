//! Running tensor operations without values, to get their graph.
//!
//! A trace changes nothing outside itself. Each older slot that it touches gets a stand-in, whose value is an input
//! of the graph, and what the stand-ins hold at the end are the hidden outputs.

mod aliases;
pub(crate) mod constants;
mod copy;
mod finish;
mod recorder;
mod region;
mod sizes;
mod stand_in;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::sync::Arc;

use pelton_device::DeviceHandle;
use pelton_ir::{Bindings, Graph, Result, Symbol, ensure};
use pelton_runtime::profile::{self, Category, Details};
use pelton_runtime::{defer, scoped, site};

pub use self::aliases::share_bases;
pub(crate) use self::aliases::{note_contiguous, note_new_data};
pub use self::constants::folding;
pub(crate) use self::constants::folds;
pub use self::copy::extract;
pub use self::recorder::callback;
pub(crate) use self::recorder::{Traced, push, with_origins};
pub(crate) use self::region::Region;
pub use self::sizes::{Guard, Relation, are_equal, decide, holds, integer, specialize};
pub(crate) use self::sizes::{is_negative, is_one, smaller};
pub use self::stand_in::{argument, declare, position};
pub(crate) use self::stand_in::{stand_in, touch_grad};
use self::{recorder::Recorder, stand_in::StandIn};
use crate::boundary::{Aliases, Boundary, Source};
use crate::slot::Slot;
use crate::{Handle, Tensor, observe, watch};

#[derive(Default)]
struct Session {
    began: u64,
    /// The graph, and then the regions that are open inside it.
    recorders: Vec<Recorder>,
    stand_ins: Vec<StandIn>,
    /// This maps each older slot, and also its stand-in, to a position in `stand_ins`.
    positions: HashMap<*const Slot, usize>,
    /// This does the same for the older slots whose views are views in the trace too.
    shared_bases: HashMap<*const Slot, usize>,
    aliases: Aliases,
    /// Where each input of the graph comes from; none for the gradient of an output.
    sources: Vec<Option<Source>>,
    /// The example's value of each symbol that does not depend on data.
    hints: Bindings,
    guards: Vec<Guard>,
    /// The first device that a node has been given, and one that is not the host if there is any.
    main: Option<DeviceHandle>,
    /// The pipeline stage that new nodes are marked with.
    stage: Option<usize>,
    collectives: usize,
    measured: usize,
    folding: constants::Folding,
    keeps_attention_as_written: bool,
}

thread_local! {
    static ACTIVE: Cell<bool> = const { Cell::new(false) };
    static SESSION: RefCell<Option<Session>> = const { RefCell::new(None) };
}

#[inline]
pub fn is_active() -> bool {
    ACTIVE.get()
}

/// Whether it is worth finding out where each operation comes from.
#[inline]
pub fn wants_sites() -> bool {
    is_active() || profile::is_on() || observe::is_on()
}

/// `work` must use no handle, and run no operation.
fn with_session<R>(work: impl FnOnce(&mut Session) -> R) -> R {
    SESSION.with_borrow_mut(|session| work(session.as_mut().expect("called only during a trace")))
}

/// An older slot's value. Reading a view may run operations, so this must not be called within [`with_session`].
fn value_before_trace(slot: &Arc<Slot>) -> Tensor {
    slot.read(with_session(|session| session.began))
}

/// Refuses the use of `what` outside a trace.
pub fn check_active(what: &str) -> Result<()> {
    ensure!(is_active(), Runtime, "{what} has no use outside its trace; return it from the compiled function instead");
    Ok(())
}

/// For a graph that will go where attention has no kernel, and the written form is the faster one.
pub fn keep_attention_as_written() -> Result<()> {
    check_active("keeping attention as written")?;
    with_session(|session| session.keeps_attention_as_written = true);
    Ok(())
}

pub(crate) fn recognizes_attention() -> bool {
    with_session(|session| !session.keeps_attention_as_written)
}

/// Marks the nodes from now on as a stage of a pipeline, if this is a trace. Returns the former mark.
pub fn set_stage(stage: Option<usize>) -> Option<usize> {
    is_active().then(|| with_session(|session| std::mem::replace(&mut session.stage, stage)))?
}

pub(crate) fn next_collective() -> usize {
    with_session(|session| {
        session.collectives += 1;
        session.collectives
    })
}

/// One result of a traced function.
pub struct Output {
    pub value: Tensor,
    /// The position of the handle whose old value stands in for the result if a call fails.
    pub fallback: Option<usize>,
    /// The handle that held it, which may be a view.
    pub handle: Option<Handle>,
}

impl From<Tensor> for Output {
    fn from(value: Tensor) -> Self {
        Self { value, fallback: None, handle: None }
    }
}

/// All that a trace has found out about a function. The crate `pelton-jit` makes an executable of it.
pub struct Recording {
    pub boundary: Boundary,
    pub forward: TracedGraph,
    /// This is `None` if no output is differentiable, and an error if the backward pass could not be traced.
    pub backward: Option<Result<TracedBackward>>,
    /// For each node of the forward graph, the stage of a pipeline that it was marked with.
    pub stages: Vec<Option<usize>>,
}

/// A graph, with the device that runs its control flow and the device of each node.
pub struct TracedGraph {
    pub graph: Graph,
    pub main: DeviceHandle,
    pub node_devices: Vec<DeviceHandle>,
}

/// A backward pass. Its graph takes the forward graph's residuals, and then a gradient for each differentiable output.
pub struct TracedBackward {
    pub graph: TracedGraph,
    /// The sizes that the forward pass measured from data. Their values are the first residuals.
    pub measured: Vec<Symbol>,
    /// For each port that requires a gradient, whether the graph gives one.
    pub gives: Vec<bool>,
}

/// Traces `function`, which declares its own [`argument`]s. Gives the handles that it used, by position.
pub fn trace(function: impl FnOnce() -> Result<Vec<Output>>) -> Result<(Recording, Vec<Handle>)> {
    ensure!(!is_active(), Unsupported, "this thread is tracing already");
    let _span = profile::span(Category::Compile, || Details { site: site::current(), ..Details::named("trace") });
    let session = Session { began: watch::tick(), recorders: vec![Recorder::new()], ..Session::default() };
    // A trace can begin within `outside`, while another one is paused.
    let paused = SESSION.replace(Some(session));
    let _end = defer(|| drop(SESSION.replace(paused)));
    watch::with_timeless(false, || scoped(&ACTIVE, true, || finish::finish(function()?)))
}

/// Runs `work` eagerly in the middle of a trace, which then sees what it made as state that was there before.
pub fn outside<R>(work: impl FnOnce() -> R) -> R {
    if is_active() { watch::with_timeless(true, || scoped(&ACTIVE, false, work)) } else { work() }
}
