//! The order in which a program's nodes run. Everything that can fail comes before any input is overwritten, so that a
//! failed training step leaves the model as it was.

use pelton_ir::{Graph, ListOp, Node, NodeKind, Op, Term, ValueId};

/// One thing that a program does.
#[derive(Clone, Copy)]
pub enum Task<'a> {
    Run(&'a Node),
    /// Checks the indices of a gather or scatter ahead of it, after which it cannot fail.
    CheckIndices {
        node: &'a Node,
        axis: usize,
    },
    /// Marks the point from which donated inputs may be overwritten.
    Commit,
}

impl<'a> Task<'a> {
    /// The graph's nodes in their own order. Without a commit, no input is ever overwritten.
    pub fn all_of(graph: &'a Graph) -> Vec<Self> {
        graph.nodes().iter().map(Self::Run).collect()
    }

    pub fn reads(self) -> &'a [ValueId] {
        match self {
            Self::Run(node) => &node.inputs,
            Self::CheckIndices { node, .. } => &node.inputs[1..2],
            Self::Commit => &[],
        }
    }

    pub fn writes(self) -> &'a [ValueId] {
        if let Self::Run(node) = self { &node.outputs } else { &[] }
    }
}

struct Entry<'a> {
    task: Task<'a>,
    can_fail: bool,
    /// Whether the task could overwrite an input, or depends on a task that could.
    follows_update: bool,
}

/// The graph's own order, except that an update of an input waits for the last node that can fail, unless that node
/// needs the update.
///
/// Nothing else moves, since a node that waits keeps its operands alive.
pub fn updates_last(graph: &Graph) -> Vec<Task<'_>> {
    let entries = entries(graph);
    let guarded = entries.iter().rposition(|entry| entry.can_fail).map_or(0, |last| last + 1);
    let (guarded, free) = entries.split_at(guarded);

    let mut is_needed = vec![false; graph.value_count()];
    let (mut early, mut late) = (Vec::new(), Vec::new());
    for &Entry { task, can_fail, follows_update } in guarded.iter().rev() {
        if can_fail || !follows_update || task.writes().iter().any(|value| is_needed[value.index()]) {
            task.reads().iter().for_each(|value| is_needed[value.index()] = true);
            early.push(task);
        } else {
            late.push(task);
        }
    }
    // An operation that fails leaves its operands as they were, so the last one that can may already be given inputs.
    let is_atomic = matches!(early.first(), Some(Task::Run(Node { kind: NodeKind::Op(_), .. })));
    early.insert(usize::from(is_atomic), Task::Commit);
    early.into_iter().rev().chain(late.into_iter().rev()).chain(free.iter().map(|entry| entry.task)).collect()
}

fn entries(graph: &Graph) -> Vec<Entry<'_>> {
    let mut follows = vec![false; graph.value_count()];
    let mut entries = Vec::with_capacity(graph.nodes().len());
    for (node, is_update) in graph.nodes().iter().zip(updates(graph)) {
        let follows_update = is_update || node.inputs.iter().any(|value| follows[value.index()]);
        node.outputs.iter().for_each(|value| follows[value.index()] = follows_update);
        let mut can_fail = can_fail(graph, node);
        if let NodeKind::Op(Op::Gather { axis } | Op::Scatter { axis, .. }) = node.kind
            && follows_update
            && !follows[node.inputs[1].index()]
        {
            entries.push(Entry { task: Task::CheckIndices { node, axis }, can_fail, follows_update: false });
            can_fail = false;
        }
        entries.push(Entry { task: Task::Run(node), can_fail, follows_update });
    }
    entries
}

/// For each node, whether it is the last to read an input, and could put an output in that input's memory.
fn updates(graph: &Graph) -> Vec<bool> {
    let is_view = |node: &Node| matches!(&node.kind, NodeKind::Op(op) if op.is_view());
    let mut becomes_output = vec![false; graph.value_count()];
    graph.outputs().iter().for_each(|value| becomes_output[value.index()] = true);
    let can_replace = |node: &Node, operand: ValueId, becomes_output: &[bool]| {
        let fits = |result: ValueId| is_view(node) || graph.type_of(result) == graph.type_of(operand);
        node.outputs.iter().any(|&result| becomes_output[result.index()] && fits(result))
    };
    for node in graph.nodes().iter().rev() {
        for &operand in &node.inputs {
            becomes_output[operand.index()] |= can_replace(node, operand, &becomes_output);
        }
    }

    let mut viewed_input = vec![None; graph.value_count()];
    graph.inputs().iter().enumerate().for_each(|(input, value)| viewed_input[value.index()] = Some(input));
    let mut updaters = vec![None; graph.inputs().len()];
    for (position, node) in graph.nodes().iter().enumerate() {
        if is_view(node) {
            viewed_input[node.outputs[0].index()] = viewed_input[node.inputs[0].index()];
            continue;
        }
        for &operand in &node.inputs {
            if let Some(input) = viewed_input[operand.index()] {
                updaters[input] = can_replace(node, operand, &becomes_output).then_some(position);
            }
        }
    }
    let mut is_update = vec![false; graph.nodes().len()];
    updaters.into_iter().flatten().for_each(|position| is_update[position] = true);
    is_update
}

/// Whether the node can fail, other than for memory, in a program that has been bound.
fn can_fail(graph: &Graph, node: &Node) -> bool {
    match &node.kind {
        NodeKind::Op(op) => graph.type_of(node.outputs[0]).tensor().is_ok_and(|ty| op.can_fail_on_values(ty.dtype)),
        NodeKind::Cond { .. } => node
            .kind
            .regions()
            .any(|region| region.nodes().iter().any(|node| can_fail(region, node) || is_symbolic(region, node))),
        NodeKind::List(op) => matches!(op, ListOp::Get | ListOp::Stack(_)),
        // A loop counts as able to fail, since the user can interrupt it.
        NodeKind::Loop { .. } | NodeKind::Measure(_) | NodeKind::Callback { .. } => true,
    }
}

/// Whether the node has a symbolic size, and so must be checked again when sizes are bound.
pub fn is_symbolic(graph: &Graph, node: &Node) -> bool {
    let has_symbols = |&value: &ValueId| graph.term(value).shape().iter().any(|size| size.constant().is_none());
    node.inputs.iter().chain(&node.outputs).any(has_symbols)
        || matches!(&node.kind, NodeKind::Op(op) if op.symbolic_size().is_some())
}
