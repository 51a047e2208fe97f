//! Compiled graphs on the CPU. The interpreter in `pelton_exec` runs them, with the kernels that [`lower`] chooses and
//! [`launch`] starts. This file adds what a whole call needs: donation, the plan of memory and the limit on threads.

mod launch;
mod lower;

use std::sync::{Arc, Mutex, Weak};

use pelton_device::{BoundProgram, Buffer, Host, Program, Value};
use pelton_exec::order::{Task, updates_last};
use pelton_exec::{Binding, Schedule};
use pelton_ir::{Bindings, Graph, Outputs, Result};
use pelton_runtime::memory::Planner;
use pelton_runtime::pool;

use self::launch::{CpuRun, to_value};
use crate::known_weights;
use crate::view::View;

pub(crate) struct CpuProgram {
    graph: Graph,
    schedule: Arc<Schedule<CpuRun>>,
    latest: Mutex<Weak<Bound>>,
}

impl CpuProgram {
    pub fn new(graph: Graph) -> Result<Self> {
        Ok(Self { schedule: lower::schedule(&graph, &updates_last(&graph))?, graph, latest: Mutex::default() })
    }
}

impl Program for CpuProgram {
    fn text(&self) -> String {
        self.graph.to_string()
    }

    fn bind(&self, bindings: &Bindings) -> Result<Arc<dyn BoundProgram>> {
        // The lock is only tried, because after a fork a thread that no longer exists may hold it.
        let mut latest = self.latest.try_lock().ok();
        let earlier = latest.as_deref().and_then(Weak::upgrade);
        let binding = match &earlier {
            Some(earlier) => earlier.binding.rebound(bindings)?,
            None => Binding::new(&self.schedule, bindings)?,
        };
        let planner = match earlier.filter(|earlier| binding.has_results_of(&earlier.binding)) {
            Some(earlier) => earlier.planner.clone(),
            None => Arc::new(if self.schedule.measures() { Planner::wary() } else { Planner::default() }),
        };
        let bound = Arc::new(Bound { binding, planner });
        latest.iter_mut().for_each(|latest| **latest = Arc::downgrade(&bound));
        Ok(bound)
    }

    fn pack_weights(&self, weights: &[Option<Arc<dyn Buffer>>], bindings: &Bindings) {
        let views = weights.iter().map(|weight| weight.as_deref().map(View::of).cloned());
        known_weights::pack(&self.graph, bindings, views.collect());
    }
}

struct Bound {
    binding: Binding<CpuRun>,
    planner: Arc<Planner>,
}

impl BoundProgram for Bound {
    fn nanoseconds(&self) -> usize {
        self.binding.nanoseconds
    }

    /// The inputs stay in their slice, so each is a valid buffer whatever happens.
    fn run(&self, inputs: &mut [Arc<dyn Buffer>], host: &dyn Host) -> Result<Vec<Value>> {
        let given_up = |input: &mut Arc<dyn Buffer>| {
            let is_given_up = Arc::get_mut(input).is_some() || View::of(&**input).storage().is_donated();
            View::of(&**input).sole_memory().filter(|_| is_given_up)
        };
        let donated = inputs.iter_mut().filter_map(given_up).collect();
        let inputs = inputs.iter().map(|input| View::of(&**input));
        inputs.clone().for_each(View::expect_reuse);
        let run = || {
            self.planner.run(|| pelton_exec::run(CpuRun::new(donated), &self.binding, inputs.clone().cloned(), host))
        };
        pool::limited(host.most_threads(), run)?.into_iter().map(|output| Ok(to_value(output.detached()?))).collect()
    }
}

/// Runs a graph without symbols once, as it stands.
pub(crate) fn evaluate<'a>(graph: &Graph, inputs: impl ExactSizeIterator<Item = &'a View>) -> Result<Outputs<View>> {
    let binding = Binding::new(&lower::schedule(graph, &Task::all_of(graph))?, &Bindings::new())?;
    Ok(pelton_exec::run(CpuRun::new(Vec::new()), &binding, inputs.cloned(), &())?.into())
}
