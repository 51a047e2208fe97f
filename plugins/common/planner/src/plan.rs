//! The steps that compute a graph from inputs with given layouts.

use std::sync::Arc;

use pelton_ir::{Error, Graph, Result};

use crate::expr::Expr;
use crate::kernel::{Gemm, Kernel, sources};
use crate::lower::lower;
use crate::{Layout, View};

/// What the planner needs to know of a device.
#[derive(Clone, Copy)]
pub struct Target {
    /// Of one kernel.
    pub most_buffers: usize,
    /// Whether the driver may cut a thread's loops short.
    pub bounds_loops: bool,
    /// If there is a library for matrix products, the multiply-adds of the smallest in float32 that it gets.
    pub least_gemm: Option<usize>,
}

#[derive(Clone)]
pub struct Input {
    pub layout: Layout,
    pub access: Access,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Kept,
    /// The plan may write over it, unless it fails.
    Donated,
    /// No output may be a view of it.
    Shared,
}

pub struct Plan {
    /// The size of each storage, which is 0 for those of the inputs.
    pub storage_bytes: Vec<usize>,
    pub steps: Vec<Command>,
    pub outputs: Vec<View>,
    /// Those that nothing in the plan waits for. If one fails, the outputs mean nothing and the inputs are unchanged.
    pub checks: Option<Checks>,
}

#[expect(clippy::large_enum_variant, reason = "nearly all are launches")]
pub enum Command {
    Launch(Work),
    /// Waits for the checks, and stops if one has failed.
    Verify(Checks),
    /// Calls the host. All views are row-major, and each result has a storage to itself.
    Callback {
        function: usize,
        arguments: Vec<View>,
        results: Vec<View>,
    },
}

pub enum Work {
    /// It does nothing if the guard, which is one bool, is true.
    Kernel {
        kernel: Kernel,
        guard: Option<Expr>,
    },
    Gemm(Gemm),
}

/// Words a failure, from the position of the first element at fault and that element.
pub(crate) type Wording = Box<dyn Fn(i64, i64) -> Error + Send + Sync>;

/// Conditions on the elements of tensors. Where one fails, kernels go on with harmless values.
#[derive(Clone)]
pub struct Checks {
    /// It has a row of two int64 for each.
    pub record: View,
    pub(crate) wordings: Arc<[Wording]>,
}

impl Checks {
    /// The position that is recorded if no element is at fault.
    pub(crate) const PASSED: i64 = i64::MAX;

    /// Takes the rows of the record, and gives the first failure.
    pub fn judge(&self, rows: &[[i64; 2]]) -> Result<()> {
        let failed = rows.iter().zip(&*self.wordings).find(|([position, _], _)| *position != Self::PASSED);
        failed.map_or(Ok(()), |(&[position, element], wording)| Err(wording(position, element)))
    }
}

impl Plan {
    /// The graph must have been through [`optimize`](crate::optimize), and have known sizes. Input `i` lies in storage `i`.
    pub fn new(graph: &Graph, inputs: &[Input], target: &Target) -> Result<Self> {
        let mut inputs = inputs.to_vec();
        loop {
            let mut planner = lower(graph, &inputs, target)?;
            planner.plan.remove_unread_launches();
            match planner.guard_overwrites(inputs.len())? {
                Ok(()) => return Ok(planner.plan),
                Err(needed_early) => needed_early.into_iter().for_each(|input| inputs[input].access = Access::Kept),
            }
        }
    }

    /// An operation may have results that nobody wants, such as the positions of a pooling's maxima.
    fn remove_unread_launches(&mut self) {
        let mut is_read = self.lasting_storages();
        self.steps.reverse();
        self.steps.retain(|step| {
            let is_needed =
                !matches!(step, Command::Launch(_)) || step.writes().iter().any(|view| is_read[view.storage]);
            step.reads().iter().for_each(|view| is_read[view.storage] |= is_needed);
            is_needed
        });
        self.steps.reverse();
    }

    /// For each storage, whether it is needed after the last step.
    pub(crate) fn lasting_storages(&self) -> Vec<bool> {
        let mut lasts = vec![false; self.storage_bytes.len()];
        self.outputs
            .iter()
            .chain(self.checks.as_ref().map(|it| &it.record))
            .for_each(|view| lasts[view.storage] = true);
        lasts
    }
}

impl Command {
    pub(crate) fn reads(&self) -> Vec<&View> {
        match self {
            Self::Launch(work) => work.reads(),
            Self::Verify(checks) => vec![&checks.record],
            Self::Callback { arguments, .. } => arguments.iter().collect(),
        }
    }

    pub(crate) fn writes(&self) -> Vec<&View> {
        match self {
            Self::Launch(work) => work.writes(),
            Self::Verify(_) => Vec::new(),
            Self::Callback { results, .. } => results.iter().collect(),
        }
    }
}

impl Work {
    pub fn reads(&self) -> Vec<&View> {
        match self {
            Self::Kernel { kernel, guard } => [kernel.reads(), sources(guard)].concat(),
            Self::Gemm(gemm) => gemm.operands.iter().chain(&gemm.bias).collect(),
        }
    }

    pub fn writes(&self) -> Vec<&View> {
        match self {
            Self::Kernel { kernel, .. } => kernel.writes(),
            Self::Gemm(gemm) => vec![&gemm.target],
        }
    }

    pub fn written_bytes(&self) -> usize {
        match self {
            Self::Kernel { kernel, .. } => kernel.written_bytes(),
            Self::Gemm(gemm) => gemm.target.bytes().len(),
        }
    }
}
