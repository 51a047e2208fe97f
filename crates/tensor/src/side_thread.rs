//! Side threads run the shards of a batch, or the stages of a pipeline, on behalf of one calling thread.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;

use pelton_device::{DeviceHandle, as_own_stream};
use pelton_ir::{DType, Distribution, Error, Result, Site, Size, Span, TensorType};
use pelton_runtime::caller::Caller;
use pelton_runtime::{defer, site};

use crate::collective::Communicator;
use crate::mode::Mode;
use crate::placement::{self, Fallback};
use crate::watch::Scope;
use crate::{Tensor, anywhere, dispatch, random, trace, watch};

/// So many copies from other devices are kept for their next use.
const MOST_COPIES: usize = 64;

/// The modes that a side thread takes over from its caller, and the settings of its own. It runs each operation at once.
#[derive(Clone)]
pub struct SideThread {
    caller: Caller,
    site: Option<Site>,
    mode: Mode,
    fallback: Option<Arc<Fallback>>,
    random: Option<Tensor>,
    /// An operation on tensors of several devices runs here, on copies.
    pub device: Option<DeviceHandle>,
    /// The thread's collectives use this in place of the process's communicator.
    pub communicator: Option<Arc<dyn Communicator>>,
    /// Whether its changes to older tensors are forgotten at its end.
    pub is_isolated: bool,
    /// The number of the stage, if the thread runs one of a pipeline.
    pub stage: Option<usize>,
}

/// A source, and its copy.
type Copied = (Tensor, Tensor);

struct Running {
    thread: SideThread,
    /// The copies of operands from other devices. The most recently used one comes first.
    copies: VecDeque<Copied>,
}

thread_local!(static RUNNING: RefCell<Option<Running>> = const { RefCell::new(None) });

impl SideThread {
    /// Makes a side thread that has the calling thread's modes.
    pub fn like_this_thread() -> Self {
        Self {
            caller: Caller::current(),
            site: site::current(),
            mode: Mode::current(),
            fallback: placement::fallback(),
            random: None,
            device: None,
            communicator: None,
            is_isolated: false,
            stage: None,
        }
    }

    /// Such side threads, each with a random stream that follows from this thread's, whatever order they draw in.
    pub fn several(count: usize) -> Result<Vec<Self>> {
        let (any, ty) = (Distribution::Integer { low: 0, high: i64::MAX }, TensorType::new(DType::I64, [2 * count]));
        let states = random::draw(any, ty, anywhere()?)?.astype(DType::U64)?;
        let state = |at: usize| states.narrow(0, Span::new(2 * at, Size::from(2usize)));
        (0..count).map(|at| Ok(Self { random: Some(state(at)?), ..Self::like_this_thread() })).collect()
    }

    pub fn run<R>(self, work: impl FnOnce() -> Result<R>) -> Result<R> {
        let stream = Arc::downgrade(&random::stream()?.slot());
        let readings = self.random.iter().map(|state| (stream.clone(), state.clone())).collect();
        let scope = if self.is_isolated { Scope::Replay } else { Scope::Private };
        let (_mode, fallback) = (self.mode.enter(), placement::set_fallback(self.fallback.clone()));
        let (caller, in_stage) = (self.caller.clone(), |site: &Site, stage| format!("{site} (stage {stage})").into());
        site::set_start(
            self.site.as_ref().map(|site| self.stage.map_or_else(|| site.clone(), |at| in_stage(site, at))),
        );
        let outer = RUNNING.replace(Some(Running { thread: self, copies: VecDeque::new() }));
        let _end = defer(|| {
            drop(RUNNING.replace(outer));
            placement::set_fallback(fallback);
        });
        caller.serve(|| as_own_stream(|| watch::run(scope, readings, work).0))
    }
}

pub fn device() -> Option<DeviceHandle> {
    RUNNING.with_borrow(|running| running.as_ref()?.thread.device.clone())
}

pub fn stage() -> Option<usize> {
    RUNNING.with_borrow(|running| running.as_ref()?.thread.stage)
}

pub(crate) fn is_isolated() -> bool {
    RUNNING.with_borrow(|running| running.as_ref().is_some_and(|running| running.thread.is_isolated))
}

/// Whether a trace or a checkpoint must see all that is done, so that shards and stages must run on this thread.
pub fn must_stay_here() -> bool {
    trace::is_active() || watch::is_watched()
}

pub(crate) fn communicator() -> Option<Arc<dyn Communicator>> {
    RUNNING.with_borrow(|running| running.as_ref()?.thread.communicator.clone())
}

/// The operands on the side thread's device. If it has none, the error about mixed devices stands.
#[cold]
pub(crate) fn brought(operands: &[&Tensor], mixed: Error) -> Result<Vec<Tensor>> {
    let device = device().ok_or(mixed)?;
    operands.iter().map(|operand| bring(operand, &device)).collect()
}

fn bring(source: &Tensor, device: &DeviceHandle) -> Result<Tensor> {
    let is_free = source.device() == device || (source.device().is_host() && device.is_host());
    if is_free || source.is_traced() || source.array()?.is_shared() {
        return source.to_device(device);
    }
    let with_copies = |work: &mut dyn FnMut(&mut VecDeque<Copied>) -> Option<Copied>| {
        RUNNING.with_borrow_mut(|running| work(&mut running.as_mut()?.copies))
    };
    let known = with_copies(&mut |copies| copies.remove(copies.iter().position(|(old, _)| old.data.is(&source.data))?));
    let mut copy = known.map_or_else(|| source.detach().to_device(device), |(_, copy)| Ok(copy))?;
    with_copies(&mut |copies| {
        copies.push_front((source.detach(), copy.clone()));
        if copies.len() > MOST_COPIES { copies.pop_back() } else { None }
    });
    if dispatch::is_recorded(&[source]) {
        crate::autograd::record_move(source, &mut copy);
    }
    Ok(copy)
}
