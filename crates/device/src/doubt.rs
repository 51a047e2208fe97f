//! Checks of values that a device makes in the background, such as that of an index.
//!
//! Waiting for each would idle a GPU. So its results stay *in doubt*: eager operations on the device go on with them,
//! and pass the doubt on. Whatever else uses such a result first settles the doubt, and gets the buffer or the failure.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock};

use pelton_ir::{Error, Result};
use pelton_runtime::fork::ProcessLocal;
use pelton_runtime::sync::{lock, without_host};

use crate::failure::Failure;

/// Beyond so many, the oldest is settled, which bounds the doubts that one result carries.
const MOST_OPEN: usize = 64;

static OPEN: ProcessLocal<Mutex<VecDeque<Arc<Doubt>>>> = ProcessLocal::new();

/// The outcome of a run's checks.
pub trait Verdict: Send + Sync {
    /// Whether `wait` would return at once.
    fn is_known(&self) -> bool;

    fn wait(&self) -> Result<()>;
}

struct Doubt {
    open: Mutex<Option<Question>>,
    failure: OnceLock<Option<Arc<Failure>>>,
}

struct Question {
    verdict: Box<dyn Verdict>,
    /// Those of the operands. If one of them fails, the check has seen meaningless values.
    premises: Doubts,
    blame: Box<dyn FnOnce(Error) -> Arc<Failure> + Send>,
}

impl Doubt {
    fn settle(&self) -> Option<Arc<Failure>> {
        let judge = || {
            let Question { verdict, premises, blame } = lock(&self.open).take()?;
            premises.settle().err().or_else(|| verdict.wait().err().map(blame))
        };
        self.failure.get().unwrap_or_else(|| without_host(|| self.failure.get_or_init(judge))).clone()
    }
}

/// All that a result depends on, the oldest first.
#[derive(Clone, Default)]
pub(crate) struct Doubts(Vec<Arc<Doubt>>);

impl Doubts {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds the check of an operation whose operands have these doubts. `blame` words and lists its failure.
    pub fn add(&mut self, verdict: Box<dyn Verdict>, blame: impl FnOnce(Error) -> Arc<Failure> + Send + 'static) {
        let question = Question { verdict, premises: self.clone(), blame: Box::new(blame) };
        let doubt = Arc::new(Doubt { open: Mutex::new(Some(question)), failure: OnceLock::new() });
        self.0.push(doubt.clone());
        let mut open = lock(OPEN.get());
        open.retain(|doubt| doubt.failure.get().is_none());
        open.push_back(doubt);
        let oldest = (open.len() > MOST_OPEN).then(|| open[0].clone());
        drop(open);
        oldest.inspect(|oldest| drop(oldest.settle()));
    }

    /// Adds those of the others that are still open, without waiting. It fails if one is known to have failed.
    pub fn include(&mut self, others: &Self) -> Result<(), Arc<Failure>> {
        for doubt in &others.0 {
            match doubt.failure.get() {
                Some(Some(_)) => return others.settle(),
                None if !self.0.iter().any(|own| Arc::ptr_eq(own, doubt)) => self.0.push(doubt.clone()),
                _ => {}
            }
        }
        Ok(())
    }

    pub fn are_known(&self) -> bool {
        self.0.iter().all(|doubt| lock(&doubt.open).as_ref().is_none_or(|question| question.verdict.is_known()))
    }

    pub fn have_passed(&self) -> bool {
        self.0.iter().all(|doubt| matches!(doubt.failure.get(), Some(None)))
    }

    pub fn settle(&self) -> Result<(), Arc<Failure>> {
        self.0.iter().filter_map(|doubt| doubt.settle()).reduce(Failure::joined).map_or(Ok(()), Err)
    }
}

/// Settles every open doubt, so that the failures among them are listed.
pub(crate) fn settle_all() {
    let open = lock(OPEN.get()).clone();
    open.iter().for_each(|doubt| drop(doubt.settle()));
    lock(OPEN.get()).retain(|doubt| doubt.failure.get().is_none());
}
