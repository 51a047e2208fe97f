//! One value with two ways back to the same leaves: through a composite, and through its written-out form.

use std::collections::BTreeMap;

use super::node::{Edge, Node, Role};
use crate::Tensor;

impl Edge {
    /// None unless both forms are on the tape, and the written one ends at all the leaves that are.
    pub fn either(fused: &Tensor, written: &Tensor, leaves: &[Tensor]) -> Option<Self> {
        let mut leaves: Vec<_> = leaves.iter().flat_map(|leaf| &leaf.edge).map(|edge| (edge, false)).collect();
        let (mut edges, mut interior) = (vec![written.edge.as_ref()?], BTreeMap::new());
        while let Some(edge) = edges.pop() {
            let reached = leaves.iter_mut().filter(|(leaf, _)| leaf.is(edge)).map(|(_, seen)| *seen = true).count();
            if reached == 0 && interior.insert(edge.order(), edge.node.clone()).is_none() {
                edges.extend(edge.node.inputs.iter().flatten());
            }
        }
        let ways = [Some(fused.edge.clone()?), written.edge.clone()].into_iter().collect();
        let role = Role::Either { interior: interior.into_values().collect() };
        leaves.iter().all(|(_, seen)| *seen).then(|| Self { node: Node::new(ways, role), output: 0 })
    }

    /// Tells its node from all others.
    pub fn order(&self) -> u64 {
        self.node.order
    }

    /// Whether this is the node of that order, or hands gradients on to it as they are.
    pub fn passes_on_to(&self, order: u64) -> bool {
        let behind = |edge: &&Self| matches!(edge.node.role, Role::Variable { .. } | Role::Either { .. });
        std::iter::successors(Some(self), |edge| Some(*edge).filter(behind)?.node.inputs[0].as_ref())
            .any(|edge| edge.order() == order)
    }
}
