//! Keeps a plan that fails from changing its inputs. Each step that writes over one comes after all that can fail, and
//! is guarded by the outcome of the checks, which stays on the device.

use std::collections::HashSet;

use pelton_ir::{Axes, CompareOp, Reduction, Result};

use crate::expr::Expr;
use crate::lower::Planner;
use crate::{Checks, Command, StorageId, Work};

/// The storages that some steps use.
#[derive(Default)]
struct Footprint {
    read: HashSet<StorageId>,
    written: HashSet<StorageId>,
}

impl Footprint {
    /// Adds the step if it is `wanted`, or must keep its order with these, and tells whether it has.
    fn take(&mut self, step: &Command, wanted: bool) -> bool {
        let (reads, writes) = (step.reads(), step.writes());
        let is_taken = wanted
            || reads.iter().chain(&writes).any(|view| self.written.contains(&view.storage))
            || writes.iter().any(|view| self.read.contains(&view.storage));
        if is_taken {
            self.read.extend(reads.iter().map(|view| view.storage));
            self.written.extend(writes.iter().map(|view| view.storage));
        }
        is_taken
    }
}

impl Planner<'_> {
    /// Gives the inputs that cannot be written over after all, because a step that can fail needs their new values.
    pub(crate) fn guard_overwrites(&mut self, inputs: usize) -> Result<Result<(), Vec<StorageId>>> {
        let overwrites = |step: &Command| step.writes().iter().any(|view| view.storage < inputs);
        let record = self.plan.checks.as_ref().map(|checks| checks.record.clone());
        let can_fail = |step: &Command| {
            let records =
                || step.writes().iter().any(|view| record.as_ref().is_some_and(|it| it.storage == view.storage));
            !matches!(step, Command::Launch(_)) || records()
        };
        let steps = &mut self.plan.steps;
        let Some(last) = steps.iter().rposition(can_fail).filter(|_| steps.iter().any(overwrites)) else {
            return Ok(Ok(()));
        };
        let mut needed = Footprint::default();
        steps[..=last].iter().rev().for_each(|step| _ = needed.take(step, can_fail(step)));
        let needed_early: Vec<_> = needed.written.into_iter().filter(|&storage| storage < inputs).collect();
        if !needed_early.is_empty() {
            return Ok(Err(needed_early));
        }

        let (rest, mut delayed) = (steps.split_off(last + 1), Footprint::default());
        let mut late: Vec<_> = steps.extract_if(.., |step| delayed.take(step, overwrites(step))).collect();
        late.extend(rest);
        if let Some(record) = record {
            let positions = record.select([0]);
            let first = self.reduction(positions.dims(), Axes::one(0), Reduction::Min, &Expr::load(&positions))?;
            let has_failed = Expr::load(&first.item(0)).is(CompareOp::Ne, Checks::PASSED);
            for step in late.iter_mut().filter(|step| overwrites(step)) {
                let Command::Launch(Work::Kernel { guard, .. }) = step else { unreachable!("only kernels overwrite") };
                *guard = Some(has_failed.clone());
            }
        }
        self.plan.steps.extend(late);
        Ok(Ok(()))
    }
}
