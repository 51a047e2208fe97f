//! Which nodes a graph's outputs need, and when each value can go.

use super::{Body, Id};

impl Body {
    /// Drops the nodes that nothing needs, and tells the others what they can release. Marks in `is_read` what is left
    /// to be read, and gives those of the values that it was the first to mark.
    pub(super) fn settle(&mut self, is_read: &mut [bool]) -> Vec<Id> {
        let mut marked = mark(self.outputs.iter().copied(), is_read);
        let mut own: std::collections::HashSet<_> = self.inputs.iter().copied().collect();
        own.extend(self.nodes.iter().flat_map(|node| node.outputs.iter().flatten()));
        for mut node in std::mem::take(&mut self.nodes).into_iter().rev() {
            node.outputs.iter_mut().for_each(|output| _ = output.take_if(|id| !is_read[*id]));
            if node.outputs.iter().all(Option::is_none) {
                continue;
            }
            let mut last_read = mark(node.inputs.iter().flatten().copied(), is_read);
            node.bodies.iter_mut().for_each(|body| last_read.extend(body.settle(is_read)));
            // A body may run again, so it releases only what it makes.
            node.releases = last_read.iter().copied().filter(|id| own.contains(id)).collect();
            marked.extend(last_read);
            self.nodes.push(node);
        }
        self.nodes.reverse();
        marked
    }
}

fn mark(values: impl Iterator<Item = Id>, is_read: &mut [bool]) -> Vec<Id> {
    values.filter(|&id| !std::mem::replace(&mut is_read[id], true)).collect()
}
