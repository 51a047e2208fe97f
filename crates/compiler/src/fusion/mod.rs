//! Gathers elementwise nodes, and the reductions and concatenations of their results, into fused loops.
//!
//! All nodes of a group have one shape, so nothing is computed again for each broadcast element. A group stays open,
//! and its nodes wait, until another node needs one of its results. No open group therefore depends on another, and
//! merging them never forms a cycle.

mod group;

use pelton_ir::{DType, Graph, NodeKind, Op, Reduction, Result};

use self::group::{Group, Source, is_ending};
use crate::{Rewriter, Uses};

/// What a provider's loops can do.
#[derive(Clone, Copy)]
pub struct LoopRules {
    /// Takes the dtype of the last operand.
    pub is_elementwise: fn(&Op, DType) -> bool,
    pub can_reduce: fn(Reduction, DType) -> bool,
    /// The operands that a loop reads, and the results or parts of results that it writes.
    pub most_streams: usize,
    pub most_nodes: usize,
}

/// A group waits past no more than so many other computations, since it keeps its operands alive and they grow cold.
const PATIENCE: usize = 2;
/// Bounds the search for a group to join.
const MOST_OPEN: usize = 16;

pub fn fuse_loops(graph: &Graph, rules: LoopRules) -> Result<Graph> {
    let source = Source { graph, uses: Uses::of(graph), rules };
    let mut fuser = Fuser { source: &source, rewriter: Rewriter::new(graph), open: Vec::new(), clock: 0 };
    for (position, node) in graph.nodes().iter().enumerate() {
        if fuser.join(position)? {
            continue;
        }
        let NodeKind::Op(op) = &node.kind else {
            fuser.close(|_| true)?;
            fuser.rewriter.copy(node)?;
            continue;
        };
        fuser.clock += usize::from(!op.is_view() && !node.inputs.is_empty());
        let clock = fuser.clock;
        fuser.close(|group| clock - group.opened > PATIENCE || source.feeds(group, position))?;
        fuser.rewriter.copy(node)?;
    }
    fuser.close(|_| true)?;
    Ok(fuser.rewriter.finish())
}

struct Fuser<'a> {
    source: &'a Source<'a>,
    rewriter: Rewriter<'a>,
    open: Vec<Group<'a>>,
    /// Counts the computations that are in no group.
    clock: usize,
}

impl<'a> Fuser<'a> {
    /// Puts the node into a group with the open groups that suit it, and tells whether it has.
    fn join(&mut self, position: usize) -> Result<bool> {
        let Some(mut joined) = self.source.alone(position, self.clock) else { return Ok(false) };
        let (source, is_elementwise) = (self.source, !is_ending(&self.source.graph.nodes()[position]));
        let mut others = Vec::with_capacity(self.open.len() + 1);
        for group in std::mem::take(&mut self.open) {
            let is_producer = source.feeds(&group, position);
            let may_share = is_elementwise || (group.reduces() && joined.reduces());
            let is_related = is_producer || (may_share && source.shares_operand(&group, position));
            match is_related.then(|| source.merged(&group, &joined)).flatten() {
                Some(merged) => joined = merged,
                None if is_producer => source.emit(&group, &mut self.rewriter)?,
                None => others.push(group),
            }
        }
        self.open = others;
        if joined.is_single() && !is_elementwise && !source.has_twin(position) {
            return Ok(false);
        }
        if self.open.len() == MOST_OPEN {
            source.emit(&self.open.remove(0), &mut self.rewriter)?;
        }
        self.open.push(joined);
        Ok(true)
    }

    fn close(&mut self, is_due: impl Fn(&Group<'_>) -> bool) -> Result<()> {
        self.open
            .extract_if(.., |group| is_due(group))
            .try_for_each(|group| self.source.emit(&group, &mut self.rewriter))
    }
}
