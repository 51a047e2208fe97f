//! The steps that compute a graph from inputs with given layouts.

use pelton_ir::{Error, Graph, Result};

use crate::kernel::Kernel;
use crate::lower::lower;
use crate::{Layout, StorageId, View};

pub struct KernelPlan {
    /// The size of each storage, which is 0 for those of the inputs. Nothing writes to them.
    pub storage_bytes: Vec<usize>,
    pub steps: Vec<Command>,
    pub outputs: Vec<View>,
}

pub enum Command<Launch = Kernel> {
    Launch(Launch),
    /// Downloads the record, which has a row of two int64 for each check, and stops at the first that has failed.
    /// Until then kernels go on with harmless values.
    Verify {
        record: View,
        checks: Vec<Check>,
    },
    /// Calls the host. All views are row-major, and each result has a storage to itself.
    Callback {
        function: usize,
        arguments: Vec<View>,
        results: Vec<View>,
    },
}

/// A condition on the elements of a tensor, as the function that words its failure.
pub struct Check(pub(crate) Box<dyn Fn(i64, i64) -> Error + Send + Sync>);

impl Check {
    /// The position that is recorded if no element is at fault.
    pub(crate) const PASSED: i64 = i64::MAX;

    /// Takes its row of the record: the position of the first element at fault, and that element.
    pub fn judge(&self, [position, element]: [i64; 2]) -> Result<()> {
        if position == Self::PASSED { Ok(()) } else { Err(self.0(position, element)) }
    }
}

impl KernelPlan {
    /// The graph must have been through [`optimize`](crate::optimize). Input `i` lies in storage `i`.
    pub fn new(graph: &Graph, inputs: &[Layout]) -> Result<Self> {
        let mut plan = lower(graph, inputs)?;
        plan.remove_unread_launches();
        Ok(plan)
    }

    /// For each step, the storages that nothing needs after it.
    pub fn releases(&self) -> Vec<Vec<StorageId>> {
        let mut is_needed = self.output_storages();
        let last_uses = |step: &Command| {
            let storages = step.views().into_iter().map(|view| view.storage);
            storages.filter(|&storage| !std::mem::replace(&mut is_needed[storage], true)).collect()
        };
        let mut releases: Vec<_> = self.steps.iter().rev().map(last_uses).collect();
        releases.reverse();
        releases
    }

    /// An operation may have results that nobody wants, such as the positions of a pooling's maxima.
    fn remove_unread_launches(&mut self) {
        let mut is_read = self.output_storages();
        self.steps.reverse();
        self.steps.retain(|step| {
            let reads = match step {
                Command::Launch(kernel) if !kernel.writes().iter().any(|view| is_read[view.storage]) => return false,
                Command::Launch(kernel) => kernel.reads(),
                _ => step.views(),
            };
            reads.iter().for_each(|view| is_read[view.storage] = true);
            true
        });
        self.steps.reverse();
    }

    fn output_storages(&self) -> Vec<bool> {
        let mut is_output = vec![false; self.storage_bytes.len()];
        self.outputs.iter().for_each(|output| is_output[output.storage] = true);
        is_output
    }
}

impl Command {
    /// The same step, with its kernel in the form in which a device runs it.
    pub fn compile<Launch>(self, compile: impl FnOnce(&Kernel) -> Result<Launch>) -> Result<Command<Launch>> {
        Ok(match self {
            Self::Launch(kernel) => Command::Launch(compile(&kernel)?),
            Self::Verify { record, checks } => Command::Verify { record, checks },
            Self::Callback { function, arguments, results } => Command::Callback { function, arguments, results },
        })
    }

    fn views(&self) -> Vec<&View> {
        match self {
            Self::Launch(kernel) => [kernel.reads(), kernel.writes()].concat(),
            Self::Verify { record, .. } => vec![record],
            Self::Callback { arguments, results, .. } => arguments.iter().chain(results).collect(),
        }
    }
}
