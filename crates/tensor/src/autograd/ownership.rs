//! Which of the host's objects the tape keeps alive, so that the host can collect the cycles that go through it.

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, Weak};

use super::node::{Edge, Listener, Node};
use crate::Tensor;

/// The host asks often, and a long tape must not make that slow.
const MOST_NODES: usize = 4096;

/// An object of the host's that a hook or a rule has the only strong reference to, while it is not running.
pub type Held = Weak<dyn Any + Send + Sync>;

impl Tensor {
    /// Notes that the step that made it, or one of its hooks, holds the object.
    pub fn note_held(&self, object: Held) {
        self.edge.iter().for_each(|edge| edge.node.listen(edge.output, Listener::Holds(object.clone())));
    }
}

/// A node is owned if every reference to it is one of `roots`, or comes from an owned node.
pub(crate) fn visit_owned<'a, E>(
    roots: impl Iterator<Item = &'a Edge>,
    visit: &mut dyn FnMut(&dyn Any) -> Result<(), E>,
) -> Result<(), E> {
    let (mut edges, mut seen): (Vec<_>, _) = (roots.collect(), HashMap::<*const Node, usize>::new());
    while let Some(Edge { node, .. }) = edges.pop().filter(|_| seen.len() < MOST_NODES) {
        let references = seen.entry(Arc::as_ptr(node)).or_default();
        *references += 1;
        if *references == Arc::strong_count(node) {
            edges.extend(node.all_edges());
            node.held().iter().filter_map(Weak::upgrade).try_for_each(|object| visit(&*object))?;
        }
    }
    Ok(())
}
