//! The part of the tape that a branch or a loop's body has recorded, which the rest sees as one step.

use std::collections::HashSet;
use std::ops::Range;

use pelton_ir::Result;

use super::engine::gradients_at;
use super::node::{Edge, Node, Role};
use super::{Options, Root};
use crate::Tensor;

/// The orders of its nodes.
#[derive(Default)]
pub(crate) struct TapePart(Vec<Range<u64>>);

impl TapePart {
    /// What `work` records.
    pub fn of<R>(work: impl FnOnce() -> R) -> (R, Self) {
        let first = Node::next_order();
        let result = work();
        (result, Self(std::iter::once(first..Node::next_order()).collect()))
    }

    pub fn include(&mut self, other: &Self) {
        self.0.extend(other.0.iter().cloned());
    }

    /// A trace makes the leaf of a weight when that is first used, which may be anywhere.
    pub(super) fn contains(&self, node: &Node) -> bool {
        !matches!(node.role, Role::Leaf | Role::Boundary) && self.0.iter().any(|orders| orders.contains(&node.order))
    }

    /// Adds to `entries` the edges by which what `outputs` depend on enters the part.
    pub fn find_entries(&self, outputs: &[Tensor], entries: &mut Vec<Edge>) {
        let mut seen: HashSet<_> = entries.iter().map(|edge| (edge.node.order, edge.output)).collect();
        let mut edges: Vec<&Edge> = outputs.iter().flat_map(|output| &output.edge).collect();
        while let Some(edge) = edges.pop() {
            match self.contains(&edge.node) {
                true if seen.insert((edge.node.order, 0)) => edges.extend(edge.node.inputs.iter().flatten()),
                false if seen.insert((edge.node.order, edge.output)) => entries.push(edge.clone()),
                _ => {}
            }
        }
    }

    /// The gradient at each entry that is wanted, from the outputs that have one.
    pub fn pull<'a>(
        &self,
        outputs: impl Iterator<Item = (&'a Tensor, Option<&'a Tensor>)>,
        entries: impl Iterator<Item = Option<&'a Edge>>,
        create_graph: bool,
    ) -> Result<Vec<Option<Tensor>>> {
        let seeded = outputs.filter(|(output, grad)| output.requires_grad() && grad.is_some());
        let roots: Vec<Root> = seeded.map(|(output, grad)| (output.clone(), grad.cloned())).collect();
        let entries: Vec<_> = entries.collect();
        let wanted: Vec<_> = entries.iter().flatten().copied().collect();
        let mut grads =
            gradients_at(&roots, &wanted, Options { retain_graph: true, create_graph }, Some(self))?.into_iter();
        Ok(entries.iter().map(|entry| entry.and_then(|_| grads.next()?)).collect())
    }
}
