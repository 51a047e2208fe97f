//! Which symbols a graph needs, and which it binds itself.

use std::collections::BTreeSet;

use super::{Graph, Node, NodeKind, ValueId};
use crate::{Result, Size, Symbol, Term, bail};

impl Graph {
    /// The symbols that whoever runs the graph must bind, those in the shapes of its inputs included: all that it
    /// uses, but for those that a `Measure` has bound by then. A region's `Measure` binds within that region.
    pub fn free_symbols(&self) -> BTreeSet<Symbol> {
        Scopes::of(self).free
    }

    /// Visits the sizes in a node's attributes and results, but not those in its regions.
    pub fn for_each_size(&self, node: &Node, visit: &mut dyn FnMut(&Size)) {
        if let NodeKind::Op(op) = &node.kind {
            op.for_each_size(visit);
        }
        self.sizes_of(&node.outputs).for_each(visit);
    }

    fn sizes_of(&self, values: &[ValueId]) -> impl Iterator<Item = &Size> {
        values.iter().flat_map(|&value| self.term(value).shape().iter())
    }

    /// Refuses a symbol that would have two values, since the shape rules take equal symbols for equal sizes.
    pub fn check_measures(&self) -> Result<()> {
        let scopes = Scopes::of(self);
        match scopes.measured_again.as_ref().or(scopes.measured.intersection(&scopes.free).next()) {
            Some(symbol) => bail!(Value, "the size {symbol} is measured twice, or used where it is not measured"),
            None => Ok(()),
        }
    }
}

#[derive(Default)]
struct Scopes {
    free: BTreeSet<Symbol>,
    /// By the graph that is being walked and those around it.
    bound: BTreeSet<Symbol>,
    measured: BTreeSet<Symbol>,
    measured_again: Option<Symbol>,
}

impl Scopes {
    fn of(graph: &Graph) -> Self {
        let mut scopes = Self::default();
        scopes.walk(graph);
        scopes
    }

    fn walk(&mut self, graph: &Graph) {
        let mut own = Vec::new();
        graph.sizes_of(&graph.inputs).for_each(|size| self.note(size));
        for node in &graph.nodes {
            match &node.kind {
                NodeKind::Measure(symbol) if self.bound.contains(symbol) => self.measured_again = Some(symbol.clone()),
                NodeKind::Measure(symbol) => {
                    self.bound.insert(symbol.clone());
                    own.push(symbol.clone());
                }
                kind => kind.regions().for_each(|region| self.walk(region)),
            }
            graph.for_each_size(node, &mut |size| self.note(size));
        }
        for symbol in own {
            self.bound.remove(&symbol);
            self.measured.insert(symbol);
        }
    }

    fn note(&mut self, size: &Size) {
        size.for_each_symbol(&mut |symbol| {
            if !self.bound.contains(symbol) {
                self.free.insert(symbol.clone());
            }
        });
    }
}
