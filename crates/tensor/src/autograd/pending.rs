//! The nodes that wait for their turn in a backward pass, with their gradients so far.

use std::collections::BTreeMap;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::node::Node;
use crate::Tensor;

/// One for each result of a node.
pub(super) type Grads = SmallVec<[Option<Tensor>; 1]>;

type Entry = (Arc<Node>, Grads);

/// The newest node has had all its contributions, since only newer ones can use it.
#[derive(Default)]
pub(super) struct Pending {
    /// If it is there, it is newer than all the others. A chain of operations then never touches the tree.
    newest: Option<Entry>,
    others: BTreeMap<u64, Entry>,
}

impl Pending {
    /// Enters the node if it is not there yet.
    #[inline]
    pub fn grads_of(&mut self, node: &Arc<Node>) -> &mut Grads {
        let entry = || (node.clone(), smallvec![None]);
        if self.newest_order() < Some(node.order) {
            if let Some(older) = self.newest.take() {
                self.others.insert(older.0.order, older);
            }
            return &mut self.newest.insert(entry()).1;
        }
        match &mut self.newest {
            Some((newest, grads)) if newest.order == node.order => grads,
            _ => &mut self.others.entry(node.order).or_insert_with(entry).1,
        }
    }

    #[inline]
    pub fn pop(&mut self) -> Option<Entry> {
        self.newest.take().or_else(|| Some(self.others.pop_last()?.1))
    }

    pub fn remove(&mut self, order: u64) -> Option<Entry> {
        self.newest.take_if(|(node, _)| node.order == order).or_else(|| self.others.remove(&order))
    }

    #[inline]
    pub fn newest_order(&self) -> Option<u64> {
        self.newest.as_ref().map(|(node, _)| node.order).or_else(|| Some(*self.others.last_key_value()?.0))
    }

    pub fn contains(&self, order: u64) -> bool {
        self.newest_order() == Some(order) || self.others.contains_key(&order)
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.others.values().chain(&self.newest).map(|(node, _)| &**node)
    }
}
