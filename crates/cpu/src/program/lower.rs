//! Turns a graph into a schedule of the CPU's kernels.

use std::sync::{Arc, OnceLock};

use pelton_exec::order::{Task, is_symbolic};
use pelton_exec::{Draft, Schedule, Variable, Work};
use pelton_ir::{Graph, Node, NodeKind, Op, Result, Shape};

use super::launch::{CpuRun, Kernel, Operation};
use crate::ops;

/// A filled tensor up to this size is made once, like a constant.
const LARGEST_KEPT_FILL_BYTES: usize = 256;

/// The tasks are the graph's, in the order in which they are to run.
pub(super) fn schedule(graph: &Graph, tasks: &[Task<'_>]) -> Result<Arc<Schedule<CpuRun>>> {
    let variables = |values| Variable::all_of(graph, values);
    let mut drafts = Vec::with_capacity(tasks.len());
    for &task in tasks {
        let work = match task {
            Task::Run(node) => work(node)?,
            Task::CheckIndices { node, axis } => {
                let (x, indices) = (graph.type_of(node.inputs[0]).tensor()?, graph.type_of(node.inputs[1]).tensor()?);
                let len = Shape::product(&x.shape[Op::indexed_axes(axis, x.rank(), indices.rank())]);
                Work::Kernel(Kernel::CheckIndices { name: node.kind.name(), len })
            }
            Task::Commit => Work::Kernel(Kernel::Commit),
        };
        let needs_binding = matches!(task, Task::Run(node) if is_symbolic(graph, node));
        let (reads, writes) = (variables(task.reads()), variables(task.writes()));
        drafts.push(Draft { work, place: (), reads, writes, needs_binding });
    }
    Ok(Schedule::new(graph.value_count(), &variables(graph.inputs()), drafts, &variables(graph.outputs())))
}

fn work(node: &Node) -> Result<Work<CpuRun>> {
    Ok(match &node.kind {
        NodeKind::Op(op) => Work::Kernel(kernel(op, node)?),
        NodeKind::Callback { function, .. } => Work::Kernel(Kernel::Callback(*function)),
        NodeKind::Cond { .. } | NodeKind::Loop { .. } | NodeKind::List(_) | NodeKind::Measure(_) => {
            Work::control(&node.kind, |region| schedule(region, &Task::all_of(region)))?
        }
    })
}

fn kernel(op: &Op, node: &Node) -> Result<Kernel> {
    let has_symbols = op.symbolic_size().is_some();
    let constant = |ty| {
        let view = ops::run(op, &[], &[ty])?.remove(0);
        view.mark_as_known_weight();
        Ok(Kernel::Constant(view))
    };
    if let Op::Constant(literal) = op {
        return constant(literal.ty());
    }
    if let Op::Full { ty, .. } = op
        && !has_symbols
        && ty.known_bytes() <= LARGEST_KEPT_FILL_BYTES
    {
        return constant(ty);
    }
    let (is_view, site) = (op.is_view(), node.site.clone());
    Ok(Kernel::Op(Operation { op: op.clone(), has_symbols, is_view, plan: OnceLock::new(), site }))
}
