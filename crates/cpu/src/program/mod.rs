//! Compiled graphs. A graph is put in [`order`] and made a [`schedule`] once, gets a [`binding`] for each set of sizes,
//! and is then [`run`] any number of times.

mod binding;
mod list;
mod order;
mod run;
mod schedule;

use std::sync::Arc;

use pelton_device::{BoundProgram, Buffer, Host, Program, Value};
use pelton_ir::{Bindings, Graph, Outputs, Result};
use pelton_runtime::memory::{Outcome, Planner};
use pelton_runtime::pool;

use self::binding::Binding;
use self::order::Task;
use self::run::Interpreter;
use self::schedule::Schedule;
use crate::view::View;

pub(crate) struct CpuProgram {
    graph: Graph,
    schedule: Arc<Schedule>,
}

impl CpuProgram {
    pub fn new(graph: Graph) -> Result<Self> {
        Ok(Self { schedule: Schedule::new(&graph, &order::updates_last(&graph))?, graph })
    }
}

impl Program for CpuProgram {
    fn text(&self) -> String {
        self.graph.to_string()
    }

    fn bind(&self, bindings: &Bindings) -> Result<Arc<dyn BoundProgram>> {
        let planner = if self.schedule.stages.len() > 1 { Planner::wary() } else { Planner::default() };
        Ok(Arc::new(Bound { binding: Binding::new(&self.schedule, bindings)?, planner }))
    }
}

struct Bound {
    binding: Binding,
    planner: Planner,
}

impl BoundProgram for Bound {
    fn nanoseconds(&self) -> usize {
        self.binding.nanoseconds
    }

    /// The inputs stay in their slice, so each is a valid buffer whatever happens.
    fn run(&self, inputs: &mut [Arc<dyn Buffer>], host: &dyn Host) -> Result<Vec<Value>> {
        let donated = inputs.iter_mut().filter_map(|input| View::of(Arc::get_mut(input)?).sole_memory()).collect();
        let inputs = inputs.iter().map(|input| View::of(&**input));
        inputs.clone().for_each(View::expect_reuse);
        let run = || self.planner.run(|| Interpreter::new(host, donated).program(&self.binding, inputs.clone()));
        let Outcome { result, has_strays } = pool::limited(host.most_threads(), run);
        if has_strays {
            // A packed weight has taken the place of one that was not kept.
            inputs.for_each(View::forget_planned);
            self.binding.schedule.for_each_constant(&View::forget_planned);
        }
        result?.into_iter().map(|output| Ok(run::to_value(output.detached()?))).collect()
    }
}

/// Runs a graph without symbols once, as it stands.
pub(crate) fn evaluate<'a>(graph: &Graph, inputs: impl ExactSizeIterator<Item = &'a View>) -> Result<Outputs<View>> {
    let binding = Binding::new(&Schedule::new(graph, &Task::all_of(graph))?, &Bindings::new())?;
    Ok(Interpreter::new(&(), Vec::new()).program(&binding, inputs)?.into())
}
